"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, get_args

import click

from receipt_audit.api import FailOn
from receipt_audit.cli.job_file import BEAM_OPTIONS
from receipt_audit.storage import files


def _address(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str | None:
    return None if value is None else files.absolute(value)


def trust(
    *,
    required: bool = True,
    text: str = "A trust policy, or an issuer's key file. May be repeated.",
) -> Callable[[Any], Any]:
    return click.option(
        "--trust", "trust_files", metavar="FILE", multiple=True, required=required, help=text
    )


def address(name: str, parameter: str, metavar: str, text: str) -> Callable[[Any], Any]:
    return click.option(
        name, parameter, metavar=metavar, required=True, callback=_address, help=text
    )


folder = click.argument("out", metavar="DIR", callback=_address)
out = address("--out", "out", "DIR", "The folder that holds the runs: local, s3:// or gs://.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
run_id = click.option(
    "--run", "run_id", metavar="ID", help="Use the run with this id or name, not the latest."
)
workers = click.option(
    "--workers",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="Worker processes. [default: one for each core]",
)
receipt_at = click.option(
    "--receipt-at",
    metavar="POINTER",
    help="The member or column in which every record should have a receipt, such as /body.",
)
exclude = click.option(
    "--exclude",
    metavar="GLOB",
    multiple=True,
    help="Leave out files, by their names relative to PATH. They are listed. May be repeated.",
)
logs = click.option(
    "--log",
    "logs",
    metavar="GLOB",
    multiple=True,
    help="These files are logs: a line that resembles no receipt is only counted. May be repeated.",
)
accept_policy = click.option(
    "--accept-policy",
    metavar="REASON",
    help="Let the policy be looser than that of the run before. The reason is kept with the run.",
)
suites = click.option(
    "--suite",
    "suite_files",
    metavar="FILE",
    multiple=True,
    help="A Great Expectations suite of your own, beside the built-in one. May be repeated.",
)
fail_on = click.option(
    "--fail-on",
    type=click.Choice(get_args(FailOn)),
    default="unknown",
    show_default=True,
    help="Which exceptions give exit 3 or 4: all (unknown), only failures (fail), only those not yet alerted on (new), or none (never).",
)


def _file(name: str, text: str) -> Callable[[Any], Any]:
    return click.option(name, metavar="FILE", callback=_address, help=text)


def keep(text: str, *, required: bool = False) -> Callable[[Any], Any]:
    return click.option(
        "--keep", type=click.IntRange(min=1), required=required, metavar="N", help=text
    )


_OF_A_JOB = (
    as_json,
    fail_on,
    accept_policy,
    _file("--metrics", "Write the totals there as Prometheus text, even if the run fails."),
    click.option(
        "--notify",
        metavar="URL",
        multiple=True,
        envvar="RECEIPT_AUDIT_NOTIFY",
        show_envvar=True,
        help="Send new exceptions, or a failure, to this webhook or chat. May be repeated.",
    ),
    keep("Afterwards, prune all but the newest N runs and those kept by name."),
    _file("--sign-key", "An Ed25519 private key in PEM, to sign the run with."),
    click.option(
        "--sign-from",
        metavar="DIGEST",
        help="To start signing an existing --out, or to change the key: the head digest that `check` prints.",
    ),
    _file(
        "--state",
        "Where to note the newest run, so that an --out that was lost or rolled back is refused. [default: beside the job file]",
    ),
    workers,
)


def of_a_job(command: Any) -> Any:
    """Add what `run` and `backfill` have in common."""
    for option in reversed(_OF_A_JOB):
        command = option(command)
    return command


class WithBeamOptions(click.Command):
    """Hands all that follows `--` to the command as `beam_options`."""

    takes_beam_options = True

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        split = arguments.index("--") if "--" in arguments else len(arguments)
        rest = super().parse_args(context, arguments[:split])
        defaults = (context.default_map or {}).get(BEAM_OPTIONS, [])
        context.params[BEAM_OPTIONS] = arguments[split + 1 :] if "--" in arguments else defaults
        return rest

    def collect_usage_pieces(self, context: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(context), "[-- BEAM OPTIONS]"]
