"""Finish a run's folder, and describe it in a manifest."""

from collections.abc import Sequence
from typing import Any

from receipt_audit.core import instants
from receipt_audit.engine import parts
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.schemas.manifest import Manifest
from receipt_audit.schemas.tables import ARCHIVES, TABLES
from receipt_audit.storage import files, runs, trust_snapshot
from receipt_audit.storage.trust_files import Trust


def manifest(job: Job, layout: Layout, tally: Tally, trust: Trust, **request: Any) -> Manifest:
    for name, schema in TABLES.items():
        if not tally.counts["rows"][name]:
            parts.store(
                job, tally, f"{name}/part-00000.parquet", parts.to_parquet(schema.empty_table())
            )
    parts.store(job, tally, trust_snapshot.FILE, trust_snapshot.encode(trust.policy))
    return Manifest(
        time=instants.to_datetime(layout.clock.now),
        first_run_time=instants.to_datetime(layout.clock.first_run or layout.clock.now),
        policy_sha256=trust.sha256,
        trust_files=trust.digests,
        witness_sha256=[trust.digests[name] for name in trust.witness_files],
        keys=trust_snapshot.key_entries(trust.policy, instants.to_datetime(layout.clock.now)),
        counts=tally.totals(),
        parts=dict(sorted(tally.parts.items())),
        facts=layout.facts,
        previous=runs.predecessor(job.previous),
        **request,
    )


def why_empty(job: Job, tally: Tally, paths: Sequence[str]) -> str:
    """Say why a run found no record, by the first archive that has a reason."""
    message = f"no records found in {', '.join(paths[:3])}{' …' if len(paths) > 3 else ''}"
    if job.previous is not None:
        message += f" (the last run saw {job.previous.manifest.counts['rows'].get('receipts', 0):,} receipts)"
    for path, digest in tally.parts.items():
        if path.startswith("archives/"):
            rows = parts.read_earlier(files.join(job.run_dir, path), digest, ARCHIVES).to_pylist()
            if reasons := [row for row in rows if row["detail"]]:
                row = min(reasons, key=lambda row: row["status"] == "skipped")
                return f"{message}: {row['archive']} is {row['status']}: {row['detail']}"
    return message
