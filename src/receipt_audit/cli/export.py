"""`receipt-audit export`."""

from hashlib import sha256

import click

from receipt_audit.cli import options
from receipt_audit.cli.terminal import plural, say
from receipt_audit.errors import UsageError
from receipt_audit.storage import files, runs


@click.command("export")
@options.folder
@options.address("--to", "to", "PACKAGE", "The zip file to write.")
@click.option(
    "--id", "ids", metavar="ID", multiple=True, help="A receipt id or record id. May be repeated."
)
@click.option("--query", metavar="SQL", help="A query that gives record_id or receipt_id.")
@click.option(
    "--sample",
    type=click.IntRange(min=1),
    metavar="N",
    help="Draw N from those chosen, or else from the whole run.",
)
@click.option("--seed", metavar="TEXT", help="The auditor's seed for the sample.")
@options.run_id
def command(
    out: str,
    to: str,
    ids: tuple[str, ...],
    query: str | None,
    sample: int | None,
    seed: str | None,
    run_id: str | None,
) -> None:
    """Pack receipts, with their evidence, for an auditor to re-perform.

    The archives must still be where the run read them.
    """
    from receipt_audit.reperformance.choosing import Selection
    from receipt_audit.reperformance.export import export

    if not (ids or query or sample):
        raise UsageError("choose receipts with --id, --query or --sample")
    if bool(sample) != bool(seed):
        raise UsageError("--sample and --seed go together; let the auditor choose the seed")
    data, index = export(runs.open_run(out, run_id), Selection(ids, query, sample, seed))
    files.write(to, data, durable=True)
    say(f"Packed {plural(len(index.receipts), 'receipt')} of run {index.run_id} into {to}")
    say(f"SHA-256, to send by another route: {sha256(data).hexdigest()}")
