"""Drive one run or backfill: list the store, execute the graph, and publish the result."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Literal

from receipt_audit.archives.selection import Selection
from receipt_audit.core import instants
from receipt_audit.core.alerts import decisions, is_in_force, waiver_id
from receipt_audit.core.limits import MIB
from receipt_audit.errors import AuditError, StorageError, UsageError
from receipt_audit.pipelines import policy_check
from receipt_audit.pipelines.job import Job, Part, Tally
from receipt_audit.pipelines.progress import Progress, watched
from receipt_audit.pipelines.runners.spill import spilling
from receipt_audit.pipelines.runners.worker_pool import WorkerPool
from receipt_audit.pipelines.survey import survey
from receipt_audit.schemas.manifest import Manifest, PolicyChange
from receipt_audit.schemas.tables import ARCHIVES, TABLES
from receipt_audit.storage import (
    current,
    files,
    job_state,
    parts,
    pieces,
    runs,
    signing,
    tables,
    trust_snapshot,
    witnesses,
)
from receipt_audit.storage.paging import Pages
from receipt_audit.storage.runs import Run
from receipt_audit.storage.trust_files import Trust
from receipt_audit.verification import pointer_path

#: Below these, starting worker processes takes longer than it saves.
_POOL_FROM_COST = 12 * MIB
_POOL_FROM_ROWS = 100_000
_CLUSTER_WORKERS = 16


@dataclass(frozen=True)
class Request:
    command: Literal["run", "backfill"]
    out: str
    trust: Trust
    paths: Sequence[str] = ()
    receipt_at: str | None = None
    exclude: Sequence[str] = ()
    logs: Sequence[str] = ()
    accept_policy: str | None = None
    #: The reason stands in a job file, so it serves for one loosening and not for all to come.
    standing_reason: bool = False
    #: The files of the key that signs the run, and of the job's last head.
    sign_key: str | None = None
    sign_from: str | None = None
    state: str | None = None
    #: The job's own files, which are no archives even where they lie in the store.
    own_files: Sequence[str] = ()
    full: bool = False
    dry_run: bool = False
    workers: int | None = None
    beam_options: Sequence[str] = ()
    progress: Progress | None = None

    @property
    def on_cluster(self) -> bool:
        return any(option.partition("=")[0] == "--runner" for option in self.beam_options)

    @property
    def selection(self) -> Selection:
        return Selection(map(files.absolute, self.paths), self.exclude, self.logs)


@contextmanager
def audit(request: Request) -> Iterator[Run]:
    """Yield the new run. The tables of a dry run last only as long as the `with` block."""
    key = None if request.sign_key is None else signing.private_key(request.sign_key)
    out, found = request.out, _found(request)
    with ExitStack() as stack:
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="receipt-audit-")
            if request.dry_run
            else _output_folder(out)
        )
        previous = runs.head(out)
        if request.state is not None:
            job_state.require_history(request.state, out, previous)
        if key is not None or not request.dry_run:
            signing.require_predecessor(previous, key, request.sign_from)
        if not request.dry_run:
            current.require_ours(out, TABLES)
            if request.state is not None:
                job_state.require_writable(request.state)
        if request.command == "backfill" and previous is not None:
            last = previous.manifest
            request = replace(
                request,
                paths=last.inputs,
                receipt_at=last.receipt_at,
                exclude=last.exclude,
                logs=last.logs,
            )
        # A dry run is how one finds out what a looser policy would do.
        changes = policy_check.compare(
            previous, request.trust, accepted=request.dry_run or bool(request.accept_policy)
        )
        if request.standing_reason and not request.dry_run:
            reason = policy_check.standing(request.accept_policy, previous, changes)
            request = replace(request, accept_policy=reason)
        run_id, workers = runs.next_run_id(previous), _workers(request, previous, found)
        job = Job(
            request.trust,
            request.selection,
            out,
            runs.run_folder(scratch, run_id),
            scratch,
            pointer_path(request.receipt_at),
            workers,
            previous,
            backfill=request.command == "backfill",
            full=request.full,
            mark_key=signing.mark_key(key),
            accepted=any(change.loosens for change in changes),
            delivered=previous is not None and signing.is_delivered(previous),
            waivers_seen=policy_check.waivers_seen(previous),
        )
        try:
            tally = _execute(request, job, found)
            manifest = _manifest(request, job, run_id, tally, changes, signing.signer(key))
            if request.dry_run:
                run = Run(scratch, manifest, "")
            else:
                _phase(request, "Publishing")
                run = runs.publish(out, manifest, partial(signing.sign_manifest, key=key))
                run = replace(run, delivery=signing.delivery(run, key))
        except BaseException as error:
            # Marks and facts stay for the next run to resume from, unless nothing was to be done.
            with suppress(StorageError):
                if runs.load(scratch, run_id) is None:
                    files.remove(job.run_dir)
                if isinstance(error, UsageError):
                    files.remove(job.marks)
            if isinstance(error, StorageError):  # A rival that published has tidied our files away.
                with suppress(StorageError):
                    runs.refuse_rivals(out, run_id)
            raise
        if not request.dry_run:
            if request.state is not None:
                job_state.remember(request.state, run)
            with suppress(StorageError):
                _tidy(job, run)
        yield run


def _found(request: Request) -> Pages:
    """Refuse what cannot work before anything is written, and list the store."""
    pointer_path(request.receipt_at)
    given = (*request.exclude, *request.logs, request.accept_policy or "", request.receipt_at or "")
    for text in (request.out, *request.selection.inputs, *request.trust.digests, *given):
        if text != text.encode(errors="replace").decode():
            raise UsageError(
                f"{text} is not UTF-8, and a manifest must name it; choose another name"
            )
    if request.accept_policy is not None and not request.accept_policy.strip():
        raise UsageError("--accept-policy takes the reason for the looser policy")
    if (request.state or "").startswith(f"{request.out}/"):
        raise UsageError(f"{request.state} would vanish with the output folder; keep it elsewhere")
    if request.command == "run":
        _phase(request, "Listing")
        return survey(request.selection, request.out, request.trust, request.own_files)
    if request.state is not None:
        job_state.require_history(request.state, request.out, runs.head(request.out))
    runs.open_run(request.out)
    return []


def _phase(request: Request, name: str) -> None:
    if request.progress is not None:
        request.progress(name, 0, 0)


def _workers(request: Request, previous: Run | None, found: Pages) -> int:
    if request.workers or request.on_cluster:
        return request.workers or _CLUSTER_WORKERS
    rows = sum(part.rows for part in previous.manifest.facts.values()) if previous else 0
    if pieces.cost_of(found) < _POOL_FROM_COST and rows < _POOL_FROM_ROWS:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _execute(request: Request, job: Job, found: Pages) -> Tally:
    with ExitStack() as stack:
        pool = None
        if not request.on_cluster:
            job = replace(
                job,
                spill=stack.enter_context(
                    spilling(None if files.is_remote(job.scratch) else job.scratch)
                ),
            )
            if job.workers > 1:  # They load Beam while this process does.
                pool = WorkerPool(job.workers, job.spill)
                stack.callback(pool.close)
        stack.enter_context(watched(job, request.progress))

        from receipt_audit.pipelines.audit import audit as graph
        from receipt_audit.pipelines.runners.execution import execute

        execute(lambda pipeline: graph(pipeline, job, found), pool, request.beam_options)
    if (tally := job.mark("totals", Tally)) is None or tally.layout is None:
        raise AuditError(
            "the runner did not finish the work, or its workers do not share the output folder; nothing was published"
        )
    if not tally.layout.shards:
        raise UsageError(_why_empty(job, tally, request.paths))
    return tally


def _manifest(
    request: Request,
    job: Job,
    run_id: str,
    tally: Tally,
    changes: list[PolicyChange],
    signed_by: str | None,
) -> Manifest:
    assert tally.layout is not None
    trust, clock, last = job.trust, tally.layout.clock, job.previous
    facts = (runs.facts_address(job.out, digest) for digest in tally.facts)
    snapshot = trust_snapshot.encode(trust.policy, facts, last)
    tables.store(job, tally, trust_snapshot.FILE, Part(sha256(snapshot).hexdigest()), snapshot)
    now, settled, previous, looked = (
        None if at is None else instants.to_datetime(at) for at in clock
    )
    assert now is not None
    waivers = [w for w in decisions(trust.policy.rules) if is_in_force(w, clock.now)]
    seen = {waiver_id(waiver): clock.now for waiver in waivers} | job.waivers_seen
    matched, listed = tally.numbers.pop("waivers", {}), sorted(tally.parts.items())
    addresses = (*job.selection.inputs, job.out, *trust.digests)
    return Manifest(
        run_id=run_id,
        command=request.command,
        time=now,
        first_run_time=min(last.manifest.first_run_time, now) if last else now,
        settled_time=settled,
        previous_time=previous,
        looked_time=looked,
        network_mode="given-addresses"
        if request.on_cluster or any(map(files.is_remote, addresses))
        else "offline",
        inputs=list(job.selection.inputs),
        receipt_at=request.receipt_at,
        exclude=list(request.exclude),
        logs=list(request.logs),
        policy_sha256=trust.sha256,
        policy_changes=changes,
        accepted_policy=request.accept_policy,
        waivers={name: instants.to_datetime(min(at, clock.now)) for name, at in seen.items()},
        unused_waivers=[waiver.reason for waiver in waivers if waiver_id(waiver) not in matched],
        trust_files=trust.digests,
        witness_sha256=witnesses.digests(trust),
        keys=trust_snapshot.key_entries(trust.policy, now),
        counts=tally.totals(),
        parts={path: part.sha256 for path, part in listed},
        rows={path: part.rows for path, part in listed if "/" in path},
        made_from={path: part.made_from for path, part in listed if part.made_from},
        facts=tally.facts,
        previous=runs.predecessor(last),
        signed_by=signed_by,
    )


def _why_empty(job: Job, tally: Tally, paths: Sequence[str]) -> str:
    """Say why a run found no record, by the first archive that has a reason."""
    message = f"no records found in {', '.join(paths[:3])}{' …' if len(paths) > 3 else ''}"
    if job.previous is not None:
        message += f" (the last run saw {job.previous.manifest.counts['rows'].get('receipts', 0):,} receipts)"
    for path, part in tally.parts.items():
        if path.startswith("archives/"):
            rows = parts.read_earlier(
                files.join(job.run_dir, path), part.sha256, ARCHIVES
            ).to_pylist()
            if reasons := [row for row in rows if row["detail"]]:
                row = min(reasons, key=lambda row: row["status"] == "skipped")
                return f"{message}: {row['archive']} is {row['status']}: {row['detail']}"
    return message


@contextmanager
def _output_folder(out: str) -> Iterator[str]:
    """Lock the folder, and leave no empty folders behind where nothing came of the run."""
    existed = files.is_remote(out) or os.path.exists(out)
    with runs.locked(out):
        try:
            yield out
        finally:
            if not files.is_remote(out):
                for folder in (
                    files.join(out, "work"),
                    files.join(out, "runs"),
                    *([] if existed else [out]),
                ):
                    with suppress(OSError):
                        os.rmdir(folder)


def _tidy(job: Job, run: Run) -> None:
    """Remove what this run and killed ones left. No run over the same predecessor can still publish."""
    if left := {digest for mark in pieces.left_marks(job) for digest in mark.parts}:
        for digest in left.difference(*(earlier.manifest.facts for earlier in runs.chain(run))):
            files.remove(runs.facts_address(job.out, digest))
    files.remove(job.marks)
    for name in runs.run_ids(job.out):
        if runs.sequence(name) == runs.sequence(run.id) and runs.load(job.out, name) is None:
            files.remove(runs.run_folder(job.out, name))
