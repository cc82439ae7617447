"""`receipt-audit verify`."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click
from msgspec.structs import replace

from receipt_audit.api import FailOn, exit_code
from receipt_audit.archives.reader import Problem
from receipt_audit.archives.selection import Selection
from receipt_audit.archives.streams import CHUNK, on_disk
from receipt_audit.cli import options
from receipt_audit.cli.terminal import coloured, print_json, say, warn
from receipt_audit.core.examine import examine
from receipt_audit.core.record import CHATTER
from receipt_audit.core.text import visible
from receipt_audit.errors import StorageError, UsageError
from receipt_audit.schemas.codes import alerts, meaning
from receipt_audit.schemas.findings import EVIDENCE_CLAIMS
from receipt_audit.schemas.report import VerificationReport
from receipt_audit.storage import files
from receipt_audit.storage.trust_files import load_trust
from receipt_audit.verification import pointer_path, read_records, reports


@click.command("verify")
@click.argument("file", metavar="FILE")
@options.trust()
@click.option(
    "--evidence",
    metavar="PATH",
    multiple=True,
    help="A file, folder or glob of evidence. May be repeated.",
)
@options.as_json
@options.receipt_at
@options.exclude
@options.logs
@click.option(
    "--fail-on",
    type=click.Choice(["unknown", "fail", "never"]),
    default="unknown",
    show_default=True,
    help="What gives exit 3 or 4.",
)
def command(
    file: str,
    trust_files: tuple[str, ...],
    evidence: tuple[str, ...],
    as_json: bool,
    receipt_at: str | None,
    exclude: tuple[str, ...],
    logs: tuple[str, ...],
    fail_on: FailOn,
) -> int:
    """Check the receipts in one file, and print their findings. FILE may be - for standard input.

    It writes nothing and holds the file's facts in memory. For a large store, use `run`.
    """
    trust, at = load_trust(*trust_files), pointer_path(receipt_at)
    problems: list[tuple[str, Problem | StorageError]] = []
    selection = Selection(map(files.absolute, (file, *evidence)), exclude, logs)
    seen = set(trust.digests)

    def passes_over(address: str) -> bool:
        if address in seen:
            return True
        seen.add(address)
        if excluded := selection.excludes(address):
            warn(f"excluded: {address}")
        return excluded

    with _piped(file) as copy:
        if copy is None:
            records = read_records(
                [file], at, problems, passes_over, selection.is_log, selection.excludes
            )
        else:
            log = selection.is_log(files.absolute(file))
            records = read_records([copy], at, problems, is_log=lambda _: log)
            records = (replace(record, archive=file) for record in records)
        facts = examine(records, trust.policy)
    if copy is not None:
        problems[:] = [(name.replace(copy, file, 1), problem) for name, problem in problems]
    chatter = sum(fact.case.kind == CHATTER for fact in facts)
    if len(facts) == chatter:
        if failure := next((p for _, p in problems if isinstance(p, StorageError)), None):
            raise failure
        reasons = [f": {p.detail}" for _, p in problems if isinstance(p, Problem)]
        raise UsageError(
            f"no {'receipts' if chatter else 'records'} found in {file}{''.join(reasons[:1])}"
        )
    records = read_records(
        evidence, at, problems, passes_over, selection.is_log, selection.excludes
    )
    receipts, others = reports(facts, examine(records, trust.policy), trust)
    if not receipts:
        raise UsageError(
            f"{file} holds only evidence; give it with --evidence, and the receipt as FILE"
        )

    for report in receipts:
        if as_json:
            print_json(report.to_json())
        else:
            _print(report)
    if not as_json:
        for caveat in dict.fromkeys(report.caveat for report in receipts if report.caveat):
            say(caveat)
    for fact, verdict in others:
        for finding in verdict.findings:
            warn(
                f"{verdict.profile or 'evidence'} at position {fact.position}: {finding.code}: {finding.detail}"
            )
    if chatter:
        warn(f"chatter: {chatter:,} records resemble no receipt")
    for name, p in problems:
        warn(f"{p.status}: {name}: {p.detail}" if isinstance(p, Problem) else str(p))
    statuses = {p.status if isinstance(p, Problem) else "retry" for _, p in problems}
    patterns = {report.findings for report in receipts} | {
        verdict.findings for _, verdict in others
    }
    results = {finding.result for findings in patterns for finding in findings if alerts(finding)}
    failed = "fail" in results or "damaged" in statuses
    undecided = "unknown" in results or bool(statuses & {"unfinished", "unreadable"})
    unread = bool(statuses & {"retry", "unreadable"})
    return exit_code(fail_on, failed=failed, undecided=undecided) or int(unread)


@contextmanager
def _piped(file: str) -> Iterator[str | None]:
    """Copy standard input or a pipe to a file, since some forms are read from their end."""
    is_pipe = file in ("-", "/dev/stdin")
    with suppress(OSError):
        is_pipe = is_pipe or stat.S_ISFIFO(os.stat(file).st_mode)
    if not is_pipe:
        yield None
        return
    with files.translated("read", file):
        pipe = open(0 if file == "-" else file, "rb", closefd=file != "-")  # noqa: SIM115
    with pipe, on_disk(iter(lambda: pipe.read(CHUNK), b"")) as copy:
        yield copy


def _print(report: VerificationReport) -> None:
    place = ", ".join(filter(None, (report.member, f"position {report.position}", report.within)))
    name = f"{report.profile or 'record'} {report.receipt_id or 'with no id'} ({place})"
    lines = [f"{coloured(report.integrity, 7)}  {visible(name)}"]
    claims = [(claim, getattr(report, claim)) for claim in EVIDENCE_CLAIMS]
    if text := ", ".join(f"{claim} {coloured(result)}" for claim, result in claims if result):
        lines.append(text)
    for finding in {f.code + f.detail + (f.field or ""): f for f in report.findings}.values():
        if (finding.result != "pass" or finding.detail.startswith("Note")) and not meaning(
            finding.code
        ).routine:
            where = f" at {finding.field}" if finding.field else ""
            lines.append(
                f"{coloured(finding.result)} " + visible(f"{finding.code}{where}: {finding.detail}")
            )
    extras = {
        "verdict": report.verdict,
        "validation scope": report.validation_scope,
        "unresolved": ", ".join(report.unresolved_evidence),
    }
    lines += [visible(f"{label}: {value}") for label, value in extras.items() if value]
    lines += [visible(f"limit: {limit}") for limit in report.limits]
    click.echo("\n         ".join(lines))
