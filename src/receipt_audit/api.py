"""Audit a whole store from Python. Beam and Arrow load only when one of these is called."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from receipt_audit.errors import UsageError
from receipt_audit.schemas.manifest import Counts
from receipt_audit.storage import files
from receipt_audit.storage.trust_files import Trust

if TYPE_CHECKING:
    from receipt_audit.storage.runs import Run

FailOn = Literal["unknown", "fail", "new", "never"]
Address = str | os.PathLike[str]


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

    @classmethod
    def of(cls, run: "Run", *, published: bool = True) -> "Summary":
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
        )

    def count(self, subject: str, value: str) -> int:
        return self.counts.get(subject, {}).get(value, 0)

    def exit_code(self, fail_on: FailOn = "unknown") -> int:
        """Return the exit code that the command line gives for this run."""
        if self.count("archives", "unreadable"):
            return 1
        subject = "new_exceptions" if fail_on == "new" else "exceptions"
        return exit_code(
            fail_on,
            failed=self.count(subject, "fail") > 0,
            undecided=self.count(subject, "unknown") > 0,
        )


def exit_code(fail_on: FailOn, *, failed: bool, undecided: bool) -> int:
    if failed and fail_on != "never":
        return 3
    return 4 if undecided and fail_on in ("unknown", "new") else 0


def run(
    paths: Address | Sequence[Address],
    trust: Trust,
    out: Address,
    *,
    receipt_at: str | None = None,
    full: bool = False,
    workers: int | None = None,
    beam_options: Sequence[str] = (),
    progress: Callable[[str, int, int], None] | None = None,
) -> Summary:
    """Audit the archives under `paths` into a new run in `out`, as `receipt-audit run` does."""
    from receipt_audit.pipelines.audit import Request, audit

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
        receipt_at,
        full,
        False,
        workers,
        beam_options,
        progress,
    )
    with audit(request) as result:
        return Summary.of(result)


def backfill(
    trust: Trust,
    out: Address,
    *,
    dry_run: bool = False,
    workers: int | None = None,
    beam_options: Sequence[str] = (),
) -> Summary:
    """Judge the store of the newest run in `out` again, as `receipt-audit backfill` does."""
    from receipt_audit.pipelines.audit import Request, audit

    request = Request(
        "backfill",
        files.absolute(out),
        trust,
        dry_run=dry_run,
        workers=workers,
        beam_options=beam_options,
    )
    with audit(request) as result:
        return Summary.of(result, published=not dry_run)
