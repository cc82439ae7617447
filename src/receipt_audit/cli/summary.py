"""What `run` and `backfill` print when they are done."""

from typing import Any

import pyarrow as pa

from receipt_audit.api import FailOn, Summary
from receipt_audit.cli.terminal import heading, plural, print_json, print_table, say, warn
from receipt_audit.core.profiles import PROFILES
from receipt_audit.engine import parts
from receipt_audit.engine.surveying import OUT_OF_SCOPE, TRUST_FILE
from receipt_audit.schemas.codes import ROUTINE, Code
from receipt_audit.schemas.findings import EVIDENCE_CLAIMS, SEVERITY
from receipt_audit.schemas.tables import TEXT, layout
from receipt_audit.storage.runs import Run

_MOST_SHOWN = 8
_JSON_FIELDS = ("run_id", "run_dir", "receipts", "valid", "invalid", "unknown", "reused")


def finish(run: Run, summary: Summary, fail_on: FailOn, *, as_json: bool, **more: Any) -> int:
    """Print the summary, and return the exit code."""
    _warn_of_archives(run, summary)
    if as_json:
        print_json({name: getattr(summary, name) for name in _JSON_FIELDS} | more)
    else:
        _print(summary)
    return summary.exit_code(fail_on)


def _listed(summary: Summary, subject: str) -> str:
    return ", ".join(
        f"{count:,} {value}" for value, count in summary.counts.get(subject, {}).items()
    )


def _print(summary: Summary) -> None:
    reused = f", {summary.reused:,} reused" if summary.reused else ""
    say(
        f"{plural(summary.receipts, 'receipt')}{reused}: {_listed(summary, 'profiles') or 'evidence only'}"
    )
    for subject in ("archives", "evidence", "changes"):
        if text := _listed(summary, subject):
            say(f"{subject.capitalize()}: {text}")
    say()
    rows = [("integrity", summary.valid, summary.invalid, summary.unknown)]
    rows += [
        (
            claim,
            summary.count(claim, "pass"),
            summary.count(claim, "fail"),
            summary.count(claim, "unknown"),
        )
        for claim in EVIDENCE_CLAIMS
        if claim in summary.counts
    ]
    print_table(("claim", "valid / pass", "invalid / fail", "unknown"), rows)
    _print_problems(summary)
    if candidates := summary.counts.get("candidates"):
        heading(
            "Matched without a pin. To decide mismatches too, add the line to the issuer in your policy:"
        )
        print_table(("line", "matches"), sorted(candidates.items(), key=lambda item: -item[1]))
    heading("What a valid result does not establish")
    for name in summary.counts.get("profiles", {}):
        if name in PROFILES:
            say(f"  {PROFILES[name].caveat}")
    say(
        "  A signature shows who wrote a receipt, not that the event happened or that the store is complete."
    )
    say()
    say(f"Tables: {summary.run_dir}" if summary.run_dir else "A dry run: nothing was written.")


def _print_problems(summary: Summary) -> None:
    counts = {Code[name]: count for name, count in summary.counts.get("codes", {}).items()} | {
        Code.RECEIPT_MISSING: summary.count("changes", "missing"),
        Code.RECEIPT_REWRITTEN: summary.count("changes", "rewritten"),
        Code.ARCHIVE_DAMAGED: summary.count("archives", "damaged"),
    }
    codes = [code for code, count in counts.items() if count and code.name not in ROUTINE]
    codes.sort(
        key=lambda code: (-SEVERITY[code.value.result], code.value.quiet, -counts[code], code.name)
    )
    if not codes:
        return
    heading("Commonest problems (`receipt-audit explain CODE` says what to do)")
    shown = [
        (counts[code], code.value.result, code.name, code.value.explanation)
        for code in codes[:_MOST_SHOWN]
    ]
    print_table(("", "", "", ""), shown)
    if len(codes) > _MOST_SHOWN:
        say(f"  and {plural(len(codes) - _MOST_SHOWN, 'more code')}")
    open_, new, waived = (
        sum(summary.counts.get(f"{p}exceptions", {}).values()) for p in ("", "new_", "waived_")
    )
    say(f"  Exceptions: {open_:,} open, of which {new:,} new; {waived:,} waived.")


def _warn_of_archives(run: Run, summary: Summary) -> None:
    if not any(
        summary.count("archives", status) for status in ("unreadable", "damaged", "skipped")
    ):
        return
    schema = layout(archive=TEXT, status=TEXT, detail=TEXT)
    table = pa.concat_tables(
        parts.read_earlier(*part, schema) for part in run.parts("archives").items()
    )
    rows = [row for row in table.drop_null().to_pylist() if row["detail"] != TRUST_FILE]
    rows.sort(key=lambda row: (row["status"] == "skipped", row["detail"] != OUT_OF_SCOPE))
    for row in rows[:_MOST_SHOWN]:
        archive, status, detail = row.values()
        warn(f"{status}: {archive}: {detail.removeprefix(f'cannot read {archive}: ')}")
    if len(rows) > _MOST_SHOWN:
        warn(f"and {len(rows) - _MOST_SHOWN:,} more: see the archives table")
    if unread := summary.count("receipts", "unread"):
        warn(
            f"{plural(unread, 'receipt')} of earlier runs went unread, and will count as missing only once their archive is gone"
        )
