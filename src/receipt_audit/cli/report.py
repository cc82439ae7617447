"""`receipt-audit report`."""

from datetime import UTC, datetime

import click

from receipt_audit.cli import options
from receipt_audit.cli.terminal import plural, say
from receipt_audit.errors import UsageError
from receipt_audit.storage import files, runs


def _instant(
    _context: click.Context, _parameter: click.Parameter, text: str | None
) -> datetime | None:
    try:
        moment = None if text is None else datetime.fromisoformat(text)
        return moment and (moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        raise click.BadParameter(
            "give a date such as 2026-10-01, or a time such as 2026-10-01T12:00:00Z"
        ) from None


@click.command("report")
@options.folder
@options.address(
    "--to", "to", "FOLDER", "Where to write index.html, summary.json and exceptions.csv."
)
@click.option(
    "--from", "start", metavar="DATE", callback=_instant, help="The first day of the period (UTC)."
)
@click.option(
    "--until", metavar="DATE", callback=_instant, help="The day after the period's last (UTC)."
)
@options.suites
@options.run_id
def command(
    out: str,
    to: str,
    start: datetime | None,
    until: datetime | None,
    suite_files: tuple[str, ...],
    run_id: str | None,
) -> None:
    """Write the compliance report of a run.

    It exits 0 once the report is written, whatever it shows. To gate on a suite, use `check`.
    """
    if start and until and until <= start:
        raise UsageError(
            "--until must be after --from; the period includes --from and leaves out --until"
        )
    run = runs.open_run(out, run_id)
    from receipt_audit.report.figures import Period
    from receipt_audit.report.page import write_report

    summary = write_report(run, to, Period(start, until), suite_files)
    scope, breached = summary["scope"], sum(not outcome["passed"] for outcome in summary["gate"])
    say(
        f"{plural(scope['in_period']['receipts'], 'receipt')} in the period and {scope['undatable']['receipts']:,} undatable; "
        f"{plural(summary['exceptions']['total'], 'exception')}; {plural(breached, 'expectation')} breached."
    )
    say(f"Report: {files.join(to, 'index.html')}")
