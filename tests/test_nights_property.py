"""Random sequences of nights: reuse and backfill must give what recomputing everything gives."""

import json
import random
import shutil
from collections import Counter
from datetime import UTC, datetime

import pytest

import receipt_audit
from receipt_audit.core import instants
from receipt_audit.core.audit import audit
from receipt_audit.core.examine import examine
from receipt_audit.core.judge import Clock
from receipt_audit.verification import read_records

import issuer as make
from issuer import Stratalize, edited
from support import GATEWAY, VERDICT, comparable, table

KEYS = [Stratalize(f"key {number}") for number in range(3)]


class World:
    def __init__(self, store, seed):
        self.store, self.random = store, random.Random(seed)
        self.files = {"0.jsonl": [KEYS[0].gsr("stays"), GATEWAY.mandate(limits={"max_calls": 2})]}
        self.trusted = [KEYS[0]]
        self.history = {}
        self.witnesses = []
        self.awaited = []
        self.serial = 0

    def pick(self):
        places = [
            (records, i)
            for name, records in self.files.items()
            if name != "0.jsonl"
            for i in range(len(records))
        ]
        return self.random.choice(places) if places else ([{}], 0)

    def file(self):
        return self.files.setdefault(f"{self.random.randint(1, 4)}.jsonl", [])

    def add(self):
        self.serial += 1
        name = f"r{self.serial}"
        key = self.random.choice(KEYS)
        at = f"2026-08-{self.random.randint(1, 28):02}T00:00:00Z"
        steps = make.leaves(name, [f"r{self.serial - 1}"])
        record, evidence = self.random.choice(
            [
                (key.gsr(name, at), [make.output_evidence(name)]),
                (key.gsr(name, at), [make.output_evidence("wrong") | {"receipt_id": name}]),
                (key.acr(name, steps, at=at), [steps]),
                (key.attest({"n": name}, at), []),
                (GATEWAY.receipt(name, at), GATEWAY.sources(name, at)),
            ]
        )
        self.file().append(record)
        self.awaited += evidence
        if "anchor" in record and self.random.random() < 0.3:
            self.witnesses.append(make.anchor_witness(record, at))

    def delete(self):
        records, index = self.pick()
        del records[index]

    def rewrite(self):
        records, index = self.pick()
        changes = [("/note", 1)]
        if "signature" in records[index]:
            changes += [
                ("/signature/signed_at", "2026-07-01T00:00:00Z"),
                ("/signature/value", "A" * 4412),
            ]
        records[index] = edited(records[index], *self.random.choice(changes))

    def move(self):
        if (name := self.random.choice(list(self.files))) != "0.jsonl":
            self.files[f"moved-{name}"] = self.files.pop(name)

    def copy(self):
        self.files["copy.jsonl"] = list(self.file())

    def late_evidence(self):
        self.file().extend(self.awaited)
        self.awaited = []

    def rotate(self):
        self.history.setdefault(self.trusted[-1].id, {})["retired_at"] = "2026-08-20T00:00:00Z"
        self.trusted = KEYS[: len(self.trusted) + 1]

    def withdraw(self):
        self.trusted = self.trusted[:1]

    def compromise(self):
        at = self.random.choice(["2026-08-15T00:00:00Z", datetime.now(UTC).isoformat()])
        self.history.setdefault(self.random.choice(self.trusted).id, {})["compromised_at"] = at

    def night(self):
        """Change the store or the policy, and audit it as an operator would."""
        backfill = self.store.out.exists() and self.random.random() < 0.4
        of_policy = [self.rotate, self.rotate, self.compromise, self.withdraw]
        of_store = [self.add] * 5 + [
            self.delete,
            self.rewrite,
            self.move,
            self.copy,
            self.late_evidence,
            self.late_evidence,
        ]
        for step in (
            self.random.choices(of_policy, k=1)
            if backfill
            else self.random.choices(of_store * 3 + of_policy, k=6)
        ):
            step()
        history = [{"key_id": key.id, **self.history.get(key.id, {})} for key in self.trusted]
        self.store.trusting(
            self.trusted[0].keys(*self.trusted[1:]),
            key_history=history,
            witnesses=self.witnesses,
            output_hash="jcs",
        )
        if backfill:
            return self.store.backfill()
        shutil.rmtree(self.store.archive)
        for name, records in self.files.items():
            self.store.put(name, *records)
        return self.store.run()


def recomputed(store, summary):
    """The plain loop over the archives, given only the run's first-seen times."""
    seen = {
        row["signed_sha256"]: row["first_seen_at"]
        for row in store.table("history")
        if row["first_seen_at"]
    }
    trust = store.trust
    facts = examine(read_records([str(store.archive)]), trust.policy)
    manifest = json.loads((store.out / "runs" / summary.run_id / "manifest.json").read_text())
    clock = Clock(instants.parse(manifest["time"]), instants.parse(manifest["first_run_time"]))
    verdicts = audit(
        facts,
        trust.policy,
        trust.witnesses,
        clock,
        lambda f: f.case.verified_by and instants.from_datetime(seen[f.signed_sha256]),
    )
    pairs = (
        (fact, verdict)
        for fact, verdict in zip(facts, verdicts, strict=True)
        if verdict.status is None
    )
    return Counter(
        (fact.id, *(getattr(verdict, name) for name in VERDICT[1:])) for fact, verdict in pairs
    )


@pytest.mark.parametrize("seed", range(8))
def test_incremental_runs_and_backfills_equal_a_full_recomputation(store, seed):
    world, twin, dates, closing = World(store, seed), store.folder / "twin", {}, 0
    for _ in range(8):
        shutil.rmtree(twin, ignore_errors=True)
        if store.out.exists():
            shutil.copytree(store.out, twin)
        summary = world.night()
        rows = store.table("receipts")
        assert Counter(tuple(row[name] for name in VERDICT) for row in rows) == recomputed(
            store, summary
        )
        full = receipt_audit.run(store.archive, store.trust, twin, full=True)
        assert comparable(summary.run_dir) == comparable(full.run_dir)
        changes = (
            Counter((r["receipt_id"], r["change"]) for r in table(s.run_dir, "changes"))
            for s in (summary, full)
        )
        assert next(changes) == next(changes)
        for row in (row for row in rows if row["first_seen_at"]):
            assert (
                dates.setdefault(row["signed_sha256"], row["first_seen_at"]) == row["first_seen_at"]
            )
        counts = Counter(summary.counts["completeness"])
        opening, added, now = (counts.pop(name, 0) for name in ("opening", "added", "closing"))
        assert (opening, opening + added - counts.total()) == (closing, now)
        closing = now
