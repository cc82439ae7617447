"""Time every feature, beside the bare signature calls and the peer. `docs/performance.md` has the method.

    bench.py [SECTION ...] [--scale 0.1] [--dir FOLDER] [--node PROGRAM] [--anvil PROGRAM] [--against PROGRAM]

Each line of output is one measurement. A result that is not the expected one stops the benchmark.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import anchoring
import stores
from measuring import CORES, floor, show, stored_bytes, timed, warm
from running import CLI, Runner
from stores import HERE, archives, converted, make

import receipt_audit

USERS_PIPELINE = """
import sys, apache_beam as beam, receipt_audit
from receipt_audit.transforms import ReadRecords, VerifyRecords
with beam.Pipeline("FnApiRunner") as pipeline:
    (
        pipeline
        | beam.Create(sys.argv[2:])
        | ReadRecords()
        | VerifyRecords(receipt_audit.load_trust(sys.argv[1]))
        | beam.Filter(lambda report: report.integrity != "valid")
        | beam.combiners.Count.Globally()
        | beam.Map(print)
    )
"""


class Bench(Runner):
    def small(self):
        """One receipt and a hundred, through the command line and from Python."""
        one, hundred = self.store("gsr", 1), self.store("gsr", 100)
        verify = (CLI, "verify", archives(one)[0], "--trust", one / "policy.toml")
        show(
            "verify, 1 receipt (median of 9)",
            statistics.median(timed(*verify).seconds for _ in range(9)),
        )
        show(
            "run, 100 receipts (median of 5)",
            statistics.median(self.run(hundred, valid=100).seconds for _ in range(5)),
        )
        folder = self.store("gsr", 10_000)
        show(
            f"verify, {self.count:,} receipts",
            timed(CLI, "verify", archives(folder)[0], "--trust", folder / "policy.toml", "--json"),
        )
        trust = receipt_audit.load_trust(folder / "policy.toml")
        lines = archives(folder)[0].read_bytes().splitlines()
        start = time.perf_counter()
        assert (
            sum(receipt_audit.verify(line, trust)[0].integrity == "invalid" for line in lines)
            == self.count // 1000
        )
        show(f"Python verify(), {self.count:,} calls", time.perf_counter() - start)
        for name, source in (("100", hundred), ("200,000", self.store("gsr", 200_000))):
            shutil.rmtree(self.out)
            script = "import sys, receipt_audit as r; r.run(sys.argv[1], r.load_trust(sys.argv[2]), sys.argv[3])"
            warm(source)
            show(
                f"Python run(), {name} receipts, with imports",
                timed(
                    sys.executable,
                    "-c",
                    script,
                    source / "archive",
                    source / "policy.toml",
                    self.out,
                ),
            )

    def main(self):
        """The main job against the native peer, then a report, a night and a backfill on its result."""
        night = self.store("gsr", 10_000, first=10**6)
        folder = self.store("gsr", 10**6)
        count, bare, peer = self.count, floor(folder, self.count), self.peer(folder, "--native")
        full = self.run(folder, receipts=count, invalid=count // 1000, unknown=0)
        tampered = {f"gsr_{make.sha(f'id {number}')[:24]}" for number in range(999, count, 1000)}
        assert {
            row["receipt_id"]
            for row in self.query("SELECT receipt_id FROM receipts WHERE integrity <> 'valid'")
        } == tampered
        show(f"GSR {count:,}: signatures alone", bare)
        show(f"GSR {count:,}: peer --native", peer)
        show(
            f"GSR {count:,}: run",
            full,
            faster_than_peer=peer.seconds / full.seconds,
            over_floor=full.seconds / bare,
        )
        sizes = {
            name: sum(p.stat().st_size for p in (self.out / name).rglob("*")) / count
            for name in ("runs", "facts")
        }
        print(f"  bytes a receipt: {sizes['runs']:.0f} in a run, {sizes['facts']:.0f} in facts")

        report = timed(
            CLI,
            "report",
            self.out,
            "--to",
            self.root / "report",
            "--suite",
            HERE.parent / "configs" / "gate.suite.json",
        )
        show(
            "report",
            report,
            page_megabytes=(self.root / "report" / "index.html").stat().st_size / 1e6,
        )
        show("explain", timed(CLI, "explain", self.out, min(tampered)))
        show(
            "query, grouping findings",
            timed(CLI, "query", self.out, "SELECT code, count(*) FROM findings GROUP BY code"),
        )
        show("check --chain-only", timed(CLI, "check", self.out, "--chain-only"))
        show(
            "export, a sample of 25",
            timed(
                CLI,
                "export",
                self.out,
                "--sample",
                25,
                "--seed",
                "s",
                "--to",
                self.root / "sample.zip",
            ),
        )
        show("reperform", timed(CLI, "reperform", self.root / "sample.zip"))

        self.night(folder, full, ("archive", night / "archive"), count)
        backfill = self.backfill(folder, night)
        show(
            "backfill, half the verdicts move",
            backfill,
            faster_than_full=full.seconds / backfill.seconds,
        )
        show("prune", timed(CLI, "prune", self.out, "--keep", 1))

    def night(self, folder, full, paths, reused):
        before = stored_bytes(self.out)
        timing = self.run(folder, paths=paths, fresh=False, reused=reused)
        added = 100 * (stored_bytes(self.out) / before - 1)
        faster = full.seconds / timing.seconds
        show("a night with 1% new", timing, faster_than_full=faster, percent_added=added)

    def backfill(self, *folders):
        """Retire the key of the first store half way through it, with the archives away."""
        folder, half = folders[0], self.count // 2
        retirement = f'[[issuers.key_history]]\nkey_id = "{stores.key_id(folder)}"\nretired_at = "{stores.at(half)}"\n'
        (policy := folder / "retired.toml").write_text(
            (folder / "policy.toml").read_text() + retirement
        )
        try:
            for source in folders:
                (source / "archive").rename(source / "away")
            timing = timed(self.cli, "backfill", "--trust", policy, "--out", self.out, "--json")
        finally:
            for source in folders:
                (source / "away").rename(source / "archive")
        assert json.loads(timing.output)["valid"] == half - half // 1000
        return timing

    def release(self):
        """The main job and its backfill, in turns with the release that `--against` names."""
        if self.options.against is None:
            return
        folder, times = self.store("gsr", 10**6), defaultdict(list)
        for cli in (self.options.against, CLI) * 2:
            self.cli = cli
            times["run", self.cli].append(self.run(folder, invalid=self.count // 1000).seconds)
            times["backfill", self.cli].append(self.backfill(folder).seconds)
        for command in ("run", "backfill"):
            theirs, ours = (min(times[command, cli]) for cli in (self.options.against, CLI))
            show(f"{command} (best of 2)", ours, release=theirs, over_release=ours / theirs)

    def nights(self):
        """A store that grew by a file on each of 300 nights, and the same store on its third night."""
        source, folder = self.store("gsr", 30_000), self.root / "nights"
        lines = [line for path in archives(source) for line in path.read_bytes().splitlines()]
        trust, each, times = receipt_audit.load_trust(source / "policy.toml"), len(lines) // 300, {}
        for nights in (3, 300):
            for old in (folder, self.out):
                shutil.rmtree(old, ignore_errors=True)
            times[nights] = []
            for day in range(302):  # The last three are timed.
                own = lines[day * each : (day + 1) * each] or [lines[day]]
                make.write_lines(folder / "archive" / f"{day:03}.jsonl", own)
                if day >= 299:
                    timing = self.run(folder, policy=source / "policy.toml", fresh=False)
                    times[nights].append(timing.seconds)
                elif day >= 300 - nights:
                    receipt_audit.run(folder / "archive", trust, self.out, workers=1)
        third, last = map(statistics.median, times.values())
        show("night 300 (median of 3)", last, night_3=third, over_night_3=last / third)

    def variations(self):
        """GSR stores that are unlike the ordinary one, one worker, and the issuer's own libraries."""
        folder = self.store("gsr", 10**6)
        count = self.count
        show(f"GSR {count:,}: run", ordinary := self.run(folder, invalid=count // 1000))
        show(
            "peer, published libraries",
            peer := self.peer(folder),
            we_are_faster=peer.seconds / ordinary.seconds,
        )
        show(
            "one worker",
            one := self.run(folder, "--workers", 1),
            two_are_faster=one.seconds / ordinary.seconds,
        )
        strange = self.store("awkward", 10**6)
        for name, timing in {
            "all invalid": self.run(converted(folder, "invalid"), invalid=count),
            "all unknown": self.run(folder, policy=strange / "policy.toml", valid=0),
            "awkward text and numbers": self.run(strange, valid=count),
        }.items():
            show(name, timing, over_ordinary=timing.seconds / ordinary.seconds)

    def formats(self):
        """Each other format, against its floor."""
        folder = self.store("scorecompute", 10**6)
        ours = self.run(folder, invalid=self.count // 1000)
        peer = self.peer(folder)
        bare = floor(folder, self.count)
        show(
            f"ScoreCompute {self.count:,}",
            ours,
            floor=bare,
            over_floor=ours.seconds / bare,
            peer=peer.seconds,
            faster_than_peer=peer.seconds / ours.seconds,
        )
        sizes = {
            "oati-ed25519": 10**6,
            "oati-es256": 10**6,
            "acr": 10**6,
            "attestation": 10**6,
            "mixed": 10**6,
            "attestation-40k": 20_000,
            "acr-1000": 2000,
        }
        for kind, size in sizes.items():
            folder = self.store(kind, size)
            ours, bare = self.run(folder, valid=self.count), floor(folder, self.count)
            show(f"{kind} {self.count:,}", ours, floor=bare, over_floor=ours.seconds / bare)
        folder = self.store("proofs", 200_000)
        show(f"proofs {self.count:,}", self.run(folder, unknown=self.count))

    def crowds(self):
        """Much under one name, or many names to try, against the same work spread as usual."""
        for crowded, usual in (
            ("one-mandate", "many-mandates"),
            ("attestation-keys", "attestation"),
        ):
            base, ours = (
                self.run(self.store(kind, 200_000), valid=self.count, open=0)
                for kind in (usual, crowded)
            )
            show(f"{usual} {self.count:,}", base)
            show(f"{crowded} {self.count:,}", ours, over_usual=ours.seconds / base.seconds)

    def steps(self):
        """ACRs of 1,000 steps with their leaves, and a night on which nothing has changed."""
        folder = self.store("acr-1000", 4000)
        for name, fresh in (("ACRs of 1,000 steps", True), ("an unchanged night", False)):
            timing = self.run(folder, fresh=fresh, valid=self.count)
            show(
                f"{name}: {self.count:,}",
                timing,
                microseconds_a_step=timing.seconds / self.count * 1e3,
            )

    def transform(self):
        """`ReadRecords` and `VerifyRecords` in a user's pipeline, which has one process, against `run` with one."""
        for kind in ("gsr", "scorecompute"):
            folder = self.store(kind, 100_000)
            run = self.run(folder, "--workers", 1, invalid=self.count // 1000)
            own = timed(
                sys.executable, "-c", USERS_PIPELINE, folder / "policy.toml", *archives(folder)
            )
            assert int(own.output) == self.count // 1000
            show(
                f"VerifyRecords, {kind} {self.count:,}",
                own,
                run=run.seconds,
                over_run=own.seconds / run.seconds,
            )

    def evidence(self):
        """Receipts alone, then with their evidence in other files."""
        folder = self.store("evidence", 500_000)
        show(f"GSR and ACR {self.count:,} alone", alone := self.run(folder, valid=self.count))
        both = self.run(folder, paths=("archive", "evidence"), valid=self.count)
        assert self.query("SELECT count(*) AS n FROM receipts WHERE binding = 'pass'") == [
            {"n": self.count}
        ]
        show("with their evidence", both, over_alone=both.seconds / alone.seconds)

    def forms(self):
        """The same GSRs in other archive forms. A codec's cost is one decompression, over all cores."""
        folder = self.store("gsr", 200_000)
        show(f"JSON Lines {self.count:,}", plain := self.run(folder, receipts=self.count))
        sample = archives(converted(folder, "gzip"))[0].read_bytes()
        start = time.perf_counter()
        gzip.decompress(sample)
        codec = (time.perf_counter() - start) * len(archives(folder)) / CORES
        for form in ("gzip", "one-gzip", "tar", "parquet", "array", "files"):
            timing = self.run(
                converted(folder, form),
                *(("--receipt-at", "/receipt") if form == "parquet" else ()),
                invalid=self.count // 1000,
            )
            own = codec if "gzip" in form else 0
            show(form, timing, codec=own, over_plain=(timing.seconds - own) / plain.seconds)
        show("one-gzip, one worker", self.run(converted(folder, "one-gzip"), "--workers", 1))

    def million_files(self):
        """A folder of one-receipt files, and a second night over it."""
        folder = converted(self.store("scorecompute", 10**6), "files")
        show(f"ScoreCompute {self.count:,} files", self.run(folder, receipts=self.count))
        show("the next night", self.run(folder, fresh=False, reused=self.count))

    def scale(self):
        """Ten times the receipts: ScoreCompute in zstd, 100,000 to a file."""
        large = self.store("compressed", 10**7)
        every = [path.relative_to(large) for path in archives(large)]
        count, tenth, most = self.count, every[: len(every) // 10], every[: -len(every) // 100]
        small = self.run(large, paths=tenth, valid=count // 10)
        show(f"ScoreCompute {count // 10:,}, zstd", small)
        first = self.run(large, paths=most, unknown=0)
        reused = json.loads(first.output)["receipts"]
        ratio = first.seconds * count / reused / small.seconds
        show(f"ScoreCompute {reused:,}, zstd", first, ten_million_over_a_tenth=ratio)
        self.night(large, first, ("archive",), reused)

    witness = anchoring.collect


SECTIONS = (
    "small",
    "main",
    "release",
    "nights",
    "variations",
    "formats",
    "crowds",
    "steps",
    "transform",
    "evidence",
    "forms",
    "million_files",
    "scale",
    "witness",
)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument(
        "--scale", type=float, default=1.0, help="multiplies the size of every large store"
    )
    parser.add_argument(
        "--dir",
        type=Path,
        default=Path(tempfile.gettempdir(), "receipt-audit-bench"),
        help="keeps the stores: 65 GB",
    )
    parser.add_argument("--node", default="node", help="Node 25 or later")
    parser.add_argument("--anvil", default=os.environ.get("RECEIPT_AUDIT_ANVIL", "anvil"))
    parser.add_argument("--against", help="the receipt-audit of an earlier release")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    options.dir = options.dir.resolve()
    options.dir.mkdir(parents=True, exist_ok=True)
    for section in options.sections or SECTIONS:
        print(f"# {section}", flush=True)
        getattr(Bench(options), section)()


if __name__ == "__main__":
    main()
