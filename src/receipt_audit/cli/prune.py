"""`receipt-audit prune`."""

import click

from receipt_audit.cli import options
from receipt_audit.cli.terminal import plural, say


@click.command("prune")
@options.folder
@click.option(
    "--keep",
    type=click.IntRange(min=1),
    required=True,
    metavar="N",
    help="How many of the newest runs keep their tables.",
)
def command(out: str, keep: int) -> None:
    """Drop the tables of old runs.

    Their manifests stay, so the chain still holds, and so do all first-seen times.
    """
    from receipt_audit.storage.upkeep import prune

    say(f"Pruned {plural(len(prune(out, keep)), 'run')}.")
