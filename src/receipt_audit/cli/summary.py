"""What `run` and `backfill` print when they are done."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa

from receipt_audit.api import Summary
from receipt_audit.cli.terminal import heading, plural, print_json, print_table, say, warn
from receipt_audit.pipelines.policy_check import KEY_IS_KEPT
from receipt_audit.schemas.codes import meaning
from receipt_audit.schemas.findings import EVIDENCE_CLAIMS, SEVERITY
from receipt_audit.schemas.tables import TEXT, layout
from receipt_audit.storage import parts
from receipt_audit.storage.catalogue import OUT_OF_SCOPE, TRUST_FILE
from receipt_audit.storage.runs import Run
from receipt_audit.trust.policy import Policy

_MOST_SHOWN = 8
_CAVEAT = "A signature shows who wrote a receipt, not that the event happened or that the store is complete."
_JSON_FIELDS = ("run_id", "run_dir", "receipts", "valid", "invalid", "unknown", "reused")


class Addition(NamedTuple):
    """What a command has to say beyond the totals: as members of the JSON, and as text."""

    fields: dict[str, Any]
    print: Callable[[], None]


def show(
    run: Run,
    summary: Summary,
    policy: Policy,
    status: int,
    why: list[str],
    added: Addition | None,
    *,
    as_json: bool,
) -> None:
    _warn_of_archives(run, summary)
    for reason in run.manifest.unused_waivers[:_MOST_SHOWN]:
        warn(f"a waiver matches no exception: {reason}")
    gone = [change.key_id for change in run.manifest.policy_changes if change.change == "vanished"]
    if gone and summary.counts.get("new_exceptions"):
        warn(f"the policy has lost {', '.join(gone[:_MOST_SHOWN])}. {KEY_IS_KEPT}")
    caveats = [*policy.formats.caveats(summary.counts.get("profiles", {})), _CAVEAT]
    newest = dict.fromkeys(sorted(policy.issuers)) | summary.newest
    if not as_json:
        _print(run, summary, newest, caveats)
        if added is not None:
            added.print()
        return
    print_json(
        {name: getattr(summary, name) for name in _JSON_FIELDS}
        | {"exit_code": status, "why": why, "head": run.sha256 or None}
        | summary.exceptions
        | {name: summary.count("changes", name) for name in ("missing", "rewritten")}
        | {"unaudited": summary.unaudited, "codes": summary.counts.get("open_codes", {})}
        | {"new_codes": summary.counts.get("new_codes", {}), "newest": newest}
        | {"unused_waivers": run.manifest.unused_waivers, "caveats": caveats}
        | (added.fields if added else {})
    )


def _listed(summary: Summary, subject: str) -> str:
    return ", ".join(
        f"{count:,} {value}" for value, count in summary.counts.get(subject, {}).items()
    )


def _print(
    run: Run, summary: Summary, newest: dict[str, datetime | None], caveats: list[str]
) -> None:
    for key in run.manifest.keys:
        if key.compromised_at is not None:
            signed = plural(summary.count("keys", f"{key.issuer}/{key.key_id}"), "receipt")
            say(
                f"The key {key.key_id} of {key.issuer} is compromised since {key.compromised_at:%Y-%m-%d}: {signed} under it."
            )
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
    say()
    print_table(
        ("issuer", "newest valid receipt (UTC)"), ((n, at or "none") for n, at in newest.items())
    )
    _print_problems(summary)
    if candidates := summary.counts.get("candidates"):
        heading(
            "Matched without a pin. To decide mismatches too, add the line to the issuer in your policy:"
        )
        print_table(
            ("issuer: line", "matches"), sorted(candidates.items(), key=lambda item: -item[1])
        )
    heading("What a valid result does not establish")
    for caveat in caveats:
        say(f"  {caveat}")
    say()
    say(f"Tables: {summary.run_dir}" if summary.run_dir else "A dry run: nothing was written.")


def _print_problems(summary: Summary) -> None:
    counts = summary.counts.get("open_codes", {}) | summary.counts.get("codes", {})
    codes = [code for code in counts if not meaning(code).routine]
    codes.sort(key=lambda c: (-SEVERITY[meaning(c).result], meaning(c).quiet, -counts[c], c))
    open_, new, waived = summary.exceptions.values()
    if not codes:
        return
    heading("Commonest problems (`receipt-audit explain CODE` says what to do)")
    shown = [
        (counts[code], meaning(code).result, code, meaning(code).explanation)
        for code in codes[:_MOST_SHOWN]
    ]
    print_table(("", "", "", ""), shown)
    if len(codes) > _MOST_SHOWN:
        say(f"  and {plural(len(codes) - _MOST_SHOWN, 'more code')}")
    say(f"  Exceptions: {open_:,} open, of which {new:,} new; {waived:,} waived.")
    if 0 < new < open_:  # Tonight's news may be none of the commonest.
        say(f"  New: {_listed(summary, 'new_codes')}")


def _warn_of_archives(run: Run, summary: Summary) -> None:
    if not any(
        summary.count("archives", status)
        for status in ("unreadable", "damaged", "skipped", "unfinished")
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
        status = "unfinished" if status in ("read", "reused") else status
        warn(f"{status}: {archive}: {detail.removeprefix(f'cannot read {archive}: ')}")
    if len(rows) > _MOST_SHOWN:
        warn(f"and {len(rows) - _MOST_SHOWN:,} more: see the archives table")
    if unread := summary.count("receipts", "unread"):
        warn(f"{plural(unread, 'record')} of earlier runs went unread")
