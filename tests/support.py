"""What the tests share: the real command line, and a store that can be audited night after night."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import receipt_audit

import command
from issuer import Oati, ScoreCompute, Stratalize, line, write_lines, write_policy

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "fixtures" / "demo"
CLI = command.CLI
KEY, CALCULATOR, GATEWAY = Stratalize(), ScoreCompute(), Oati()
VERDICT = (
    "receipt_id",
    "profile",
    "integrity",
    "reason",
    "native_verdict",
    "binding",
    "authority",
    "anchor",
    "outcome",
)


def cli(*arguments, expect=None, **options):
    done = command.run(*arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert expect is None or done.returncode == expect, (
        done.returncode,
        done.stdout[-2000:],
        done.stderr,
    )
    return done


def hearing_ctrl_c():
    """For `preexec_fn`. A shell's background job, as CI may be, passes on an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def refused(*arguments, saying, status=2):
    done = cli(*arguments, expect=status)
    assert saying in done.stderr
    assert len(done.stderr.splitlines()) == 1


def service(variable):
    """Return the address of a server that `.ci/run` starts. In CI its absence is a failure."""
    if variable not in os.environ:
        assert not os.environ.get("RECEIPT_AUDIT_ALL_TESTS"), f"{variable} is not set"
        pytest.skip(f"{variable} is not set; .ci/run starts that server")
    return os.environ[variable]


def table(run_dir, name):
    return pq.read_table(Path(run_dir, name)).to_pylist()


def codes(report, result=None):
    return {
        f.code
        for f in report.findings
        if f.result == result or (result is None and f.result != "pass")
    }


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def comparable(run_dir):
    """A run's receipts and findings, less what depends on the clock."""
    receipts = [
        {k: v for k, v in row.items() if k != "first_seen_at"} for row in table(run_dir, "receipts")
    ]
    rows = (*receipts, *table(run_dir, "findings"))
    return Counter(json.dumps(row, default=str) for row in rows)


class Store:
    """An archive folder with its policy and its output folder."""

    def __init__(self, folder):
        self.folder, self.archive, self.out = folder, folder / "archive", folder / "out"
        self.archive.mkdir(parents=True)
        self.trusting()

    def trusting(
        self, keys=None, *, keyset=None, bundle=None, top=(), witnesses=(), oati=(), **stratalize
    ):
        issuers = {
            "stratalize": (keys or KEY.keys(), stratalize),
            "scorecompute": (keyset or CALCULATOR.keys(), {}),
            "oati": (bundle or GATEWAY.bundle(), dict(oati)),
        }
        self.policy = write_policy(self.folder / "trust", issuers, witnesses=witnesses, **dict(top))
        return self

    @property
    def trust(self):
        return receipt_audit.load_trust(self.policy)

    def put(self, name, *records):
        return write_lines(self.archive / name, records)

    def verify(self, record, *evidence):
        """Return the report of a record that holds one receipt."""
        (report,) = receipt_audit.verify(line(record), self.trust, map(line, evidence))
        return report

    def run(self, paths=None, **options):
        """Run as a nightly job does, whose alert reaches someone."""
        self.last = receipt_audit.run(paths or self.archive, self.trust, self.out, **options)
        self.last.mark_delivered()
        return self.last

    def backfill(self, **options):
        self.last = receipt_audit.backfill(self.trust, self.out, **options)
        return self.last

    def command(self, *more):
        return ["run", self.archive, "--trust", self.policy, "--out", self.out, "--json", *more]

    def cli_run(self, *more, expect):
        return json.loads(cli(*self.command(*more), expect=expect).stdout)

    def table(self, name):
        return table(self.out / "runs" / (self.out / "latest").read_text().strip(), name)

    def column(self, name):
        """One column of `receipts`, by receipt id."""
        return {row["receipt_id"]: row[name] for row in self.table("receipts")}

    def changes(self):
        return sorted((row["receipt_id"], row["change"]) for row in self.table("changes"))

    def exceptions(self):
        """The receipt id and code of each exception that no waiver covers."""
        rows = (row for row in self.table("exceptions") if not row["waiver"])
        return sorted((row["receipt_id"] or "", row["code"]) for row in rows)

    def found(self, code):
        """The ids of the receipts that have a finding."""
        return sorted(
            row["receipt_id"] or "" for row in self.table("findings") if row["code"] == code
        )
