"""Audit a whole store from Python. Beam and Arrow load only when one of these is called."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from receipt_audit.core import instants
from receipt_audit.errors import UsageError
from receipt_audit.schemas.codes import Code, meaning
from receipt_audit.schemas.manifest import Counts
from receipt_audit.storage import files, runs
from receipt_audit.storage.trust_files import Trust

FailOn = Literal["unknown", "fail", "new", "never"]
Address = str | os.PathLike[str]

_UNAUDITED = (Code.ARCHIVE_NOT_AUDITED, Code.ARCHIVE_UNREADABLE, Code.ARCHIVE_UNFINISHED)


@dataclass(frozen=True)
class Summary:
    """The totals of a run. `run_id` and `run_dir` are None for a dry run."""

    run_id: str | None
    run_dir: str | None
    receipts: int
    valid: int
    invalid: int
    unknown: int
    #: Rows whose signatures were not verified again.
    reused: int
    #: Verdicts that moved since the run before.
    changed: int
    #: Every count of the manifest.
    counts: Counts
    _delivery: bytes = field(default=b"", repr=False, compare=False)

    @classmethod
    def of(cls, run: runs.Run, *, published: bool = True) -> "Summary":
        counts = run.manifest.counts
        valid, invalid, unknown = (
            counts.get("integrity", {}).get(n, 0) for n in ("valid", "invalid", "unknown")
        )
        return cls(
            run.id if published else None,
            run.folder if published else None,
            valid + invalid + unknown,
            valid,
            invalid,
            unknown,
            counts.get("receipts", {}).get("reused", 0),
            counts.get("changes", {}).get("verdict", 0),
            counts,
            run.delivery,
        )

    def count(self, subject: str, value: str) -> int:
        return self.counts.get(subject, {}).get(value, 0)

    @property
    def unaudited(self) -> int:
        """The files in scope, and the members of archives, that were not audited and are not waived."""
        return sum(self.count("open_codes", code.name) for code in _UNAUDITED)

    @property
    def exceptions(self) -> dict[str, int]:
        """How many are `open`, how many of those are `new`, and how many are `waived`."""
        subjects = {"open": "exceptions", "new": "new_exceptions", "waived": "waived_exceptions"}
        return {name: sum(self.counts.get(own, {}).values()) for name, own in subjects.items()}

    @property
    def newest(self) -> dict[str, datetime]:
        """The time of each issuer's newest valid receipt."""
        times = self.counts.get("newest", {})
        return {issuer: instants.to_datetime(time) for issuer, time in times.items()}

    def exit_code(self, fail_on: FailOn = "unknown") -> int:
        """Return the exit code that the command line gives for this run.

        What a retry may mend gives 1, unless something else gives 3 or 4.
        """
        new = "new_" if fail_on == "new" else ""
        failed, undecided = (
            self.count(f"{new}exceptions", result) > self.count(f"{new}retry_exceptions", result)
            for result in ("fail", "unknown")
        )
        unread = self.unaudited + self.count("open_codes", Code.RECEIPT_UNREAD.name)
        # Unknowns are no failures, but what was not audited may hold any number of those.
        retry = self.count("retry_exceptions", "unknown") or (fail_on == "fail" and unread)
        return exit_code(fail_on, failed=failed, undecided=undecided) or int(bool(retry))

    def reasons(self, fail_on: FailOn = "unknown") -> list[str]:
        """Name the exceptions behind `exit_code`, the failures first."""
        if not (status := self.exit_code(fail_on)):
            return []
        state = "new" if fail_on == "new" and status != 1 else "open"
        counts = self.counts.get(f"{state}_codes", {})
        if status == 1:
            retried = (
                (*_UNAUDITED, Code.RECEIPT_UNREAD)
                if fail_on == "fail"
                else (Code.ARCHIVE_UNREADABLE,)
            )
            counts = {c.name: counts[c.name] for c in retried if c.name in counts} or counts
        elif fail_on == "fail":
            counts = {code: n for code, n in counts.items() if meaning(code).result == "fail"}
        codes = sorted(counts, key=lambda code: (meaning(code).result, -counts[code], code))
        return [f"{counts[code]:,} {state} {code}: {meaning(code).explanation}" for code in codes]

    def mark_delivered(self) -> None:
        """Say that this run's new exceptions have reached someone. Until then they stay new."""
        if self.run_dir is not None:
            files.write(files.join(self.run_dir, runs.DELIVERED), self._delivery, durable=True)


def exit_code(fail_on: FailOn, *, failed: bool, undecided: bool) -> int:
    if failed and fail_on != "never":
        return 3
    return 4 if undecided and fail_on in ("unknown", "new") else 0


def _absolute(address: Address | None) -> str | None:
    return None if address is None else files.absolute(address)


def run(
    paths: Address | Sequence[Address],
    trust: Trust,
    out: Address,
    *,
    receipt_at: str | None = None,
    exclude: Sequence[str] = (),
    logs: Sequence[str] = (),
    accept_policy: str | None = None,
    sign_key: Address | None = None,
    sign_from: str | None = None,
    state: Address | None = None,
    full: bool = False,
    workers: int | None = None,
    beam_options: Sequence[str] = (),
    progress: Callable[[str, int, int], None] | None = None,
) -> Summary:
    """Audit the archives under `paths` into a new run in `out`, as `receipt-audit run` does."""
    from receipt_audit.pipelines.driver import Request, audit

    given = [
        os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]
    if not given:
        raise UsageError("give at least one path to audit")
    request = Request(
        "run",
        files.absolute(out),
        trust,
        given,
        receipt_at=receipt_at,
        exclude=exclude,
        logs=logs,
        accept_policy=accept_policy,
        sign_key=_absolute(sign_key),
        sign_from=sign_from,
        state=_absolute(state),
        full=full,
        workers=workers,
        beam_options=beam_options,
        progress=progress,
    )
    with audit(request) as result:
        return Summary.of(result)


def backfill(
    trust: Trust,
    out: Address,
    *,
    accept_policy: str | None = None,
    sign_key: Address | None = None,
    sign_from: str | None = None,
    state: Address | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    beam_options: Sequence[str] = (),
) -> Summary:
    """Judge the store of the newest run in `out` again, as `receipt-audit backfill` does."""
    from receipt_audit.pipelines.driver import Request, audit

    request = Request(
        "backfill",
        files.absolute(out),
        trust,
        accept_policy=accept_policy,
        sign_key=_absolute(sign_key),
        sign_from=sign_from,
        state=_absolute(state),
        dry_run=dry_run,
        workers=workers,
        beam_options=beam_options,
    )
    with audit(request) as result:
        return Summary.of(result, published=not dry_run)
