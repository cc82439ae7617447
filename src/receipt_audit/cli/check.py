"""`receipt-audit check`."""

from dataclasses import asdict

import click

from receipt_audit.analysis.database import connect
from receipt_audit.analysis.gate import run_gate
from receipt_audit.cli import options
from receipt_audit.cli.terminal import coloured, plural, print_json, say
from receipt_audit.core.text import visible
from receipt_audit.errors import UsageError


@click.command("check")
@options.folder
@options.suites
@click.option(
    "--head",
    "kept",
    metavar="DIGEST",
    help="A head digest that you kept elsewhere. The chain must contain it.",
)
@click.option("--chain-only", is_flag=True, help="Check the manifests and parts, and run no suite.")
@options.as_json
def command(
    out: str, suite_files: tuple[str, ...], kept: str | None, chain_only: bool, as_json: bool
) -> int:
    """Verify the chain of runs, and gate the latest on its tables.

    Prints the head digest, to keep where the writer of DIR cannot change it. Exits 3 where a
    manifest or part is altered, or an expectation is breached.
    """
    from receipt_audit.storage.upkeep import inspect

    if chain_only and suite_files:
        raise UsageError("--chain-only runs no suite, so leave out one of the two")
    found = inspect(out)
    if kept is not None and kept.lower() not in found.digests:
        found.problems.append(
            f"no run of the chain has the digest {kept}: it was rewritten or rolled back"
        )
    outcomes = []
    if found.head is not None and not found.problems and not chain_only:
        with connect(found.head) as database:
            outcomes = run_gate(database, suite_files)
    passed = not found.problems and all(outcome.passed for outcome in outcomes)
    head = None if found.problems or found.head is None else found.head
    if as_json:
        print_json(
            {
                "passed": passed,
                "run_id": head and head.id,
                "head": head and head.sha256,
                "runs": len(found.digests),
                "problems": found.problems,
                "expectations": [asdict(outcome) for outcome in outcomes],
            }
        )
        return 0 if passed else 3
    for problem in found.problems:
        click.echo(f"{coloured('fail')}  {visible(problem)}")
    if head is not None:
        chain = f"{plural(len(found.digests), 'run')} ({found.pruned} pruned) and {plural(found.parts, 'part')}"
        click.echo(f"{coloured('pass')}  The chain holds: {chain}")
        for outcome in outcomes:
            text = f"{outcome.suite}: {outcome.description} ({outcome.measured})"
            click.echo(
                f"{coloured('none' if not outcome.tested else 'pass' if outcome.passed else 'fail')}  {visible(text)}"
            )
        say(f"Head: {head.sha256} (run {head.id})")
    return 0 if passed else 3
