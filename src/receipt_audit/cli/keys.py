"""`receipt-audit keys`."""

from datetime import UTC, datetime

import click
import msgspec
from click.core import ParameterSource

from receipt_audit.cli import options
from receipt_audit.cli.terminal import print_json, print_table, say
from receipt_audit.errors import UsageError
from receipt_audit.schemas.manifest import KeyEntry
from receipt_audit.storage import files, runs, trust_snapshot
from receipt_audit.storage.trust_files import load_trust
from receipt_audit.trust.bare_keys import withheld
from receipt_audit.trust.changes import policy_changes
from receipt_audit.trust.key_files import WITHHELD
from receipt_audit.trust.keys import NOTICE
from receipt_audit.trust.policy import IssuerSource, Policy
from receipt_audit.trust.sources import listings, open_key_file

_COLUMNS = (
    "issuer",
    "key_id",
    "algorithm",
    "status",
    "effective_at",
    "retired_at",
    "revoked_at",
    "compromised_at",
    "receipts",
    "sha256",
)


@click.group("keys")
def command() -> None:
    """List trusted keys, compare two policies, or get back a key that an earlier run held."""


@command.command("list")
@click.argument("out", metavar="[DIR]", required=False)
@options.trust(required=False, text="List this policy's keys instead of those of the latest run.")
@options.as_json
def list_keys(out: str | None, trust_files: tuple[str, ...], as_json: bool) -> None:
    """Show each key's history, and how many receipts of the latest run in DIR name it."""
    source = click.get_current_context().get_parameter_source("out")
    # A job that has not run yet can still list a policy.
    opener = runs.head if trust_files and source is ParameterSource.DEFAULT_MAP else runs.open_run
    run = None if out is None else opener(files.absolute(out))
    if trust_files:
        entries = trust_snapshot.key_entries(load_trust(*trust_files).policy, datetime.now(UTC))
    elif run is not None:
        entries = run.manifest.keys
    else:
        raise UsageError("give an output folder, --trust, or both")
    counts = None if run is None else run.manifest.counts.get("keys", {})
    rows = [
        msgspec.structs.asdict(key)
        | {"receipts": None if counts is None else counts.get(f"{key.issuer}/{key.key_id}", 0)}
        for key in entries
    ]
    if as_json:
        print_json(rows)
    else:
        shown = [name for name in _COLUMNS if any(row[name] is not None for row in rows)]
        print_table(shown, ([row[name] for name in shown] for row in rows), indent="")


@command.command("export")
@options.folder
@click.argument("key_id")
@options.address("--to", "to", "FILE", "The key file to write.")
@click.option("--issuer", metavar="NAME", help="Where several issuers use that id.")
def export(out: str, key_id: str, to: str, issuer: str | None) -> None:
    """Write out the last key document in which a run saw KEY_ID.

    Use it when an issuer has dropped an old key, and list the file in `key_file` beside the new one.
    """
    for run in runs.chain(runs.open_run(out)):
        held = [k for k in run.manifest.keys if k.key_id == key_id and issuer in (None, k.issuer)]
        if held := [key for key in held if key.algorithm != NOTICE]:
            break
    else:
        raise UsageError(
            f"no run in {out} held the key {key_id}; `receipt-audit keys list` shows the latest run's"
        )
    if len(held) > 1:
        raise UsageError(
            f"{' and '.join(k.issuer for k in held)} have a key {key_id}; give --issuer"
        )
    if run.is_pruned and not files.exists(files.join(run.folder, trust_snapshot.FILE)):
        raise UsageError(f"run {run.id} was the last to hold {key_id}, and its policy was pruned")
    (key,) = held
    source, ids = _listing(trust_snapshot.policy_of(run), key)
    if key.sha256 in withheld([source]):
        raise UsageError(
            f"{key_id} was not kept: it was bare and verified nothing, so it may be a private key"
        )
    if files.exists(to):
        raise UsageError(f"{to} exists, and may hold other keys; choose another name")
    files.write(to, WITHHELD.sub("", source.key_document).encode())
    say(f"Wrote {to}: {source.settings['key_file']} as run {run.id} had it, with {', '.join(ids)}.")
    say(f"Hold {key_id} against a record of your own: its SHA-256 is {key.sha256}.")
    say(
        f"Next: list the file in `key_file` of the issuer {key.issuer}, give the key a `retired_at`, and run `receipt-audit backfill`."
    )


def _listing(policy: Policy, key: KeyEntry) -> tuple[IssuerSource, list[str]]:
    """Return the key file that lists a key, with the ids of all its keys."""
    opened = [open_key_file(source, policy.formats) for source in policy.sources]
    return next(
        (source, [own.id for own in listing.keys])
        for _, listing in listings(opened, policy.formats)
        if any((own.id, own.fingerprint) == (key.key_id, key.sha256) for own in listing.keys)
        for source in policy.sources
        if source.settings["key_file"] == listing.settings.key_file
    )


@command.command("diff")
@click.argument("old")
@click.argument("new")
@options.as_json
def diff(old: str, new: str, as_json: bool) -> int:
    """Compare two policies or key documents.

    Exits 3 on a vanished key, a changed key, a moved window, a lifted revocation or a weaker rule.
    """
    changes = policy_changes(load_trust(old).policy, load_trust(new).policy)
    if as_json:
        print_json([change._asdict() for change in changes])
    elif changes:
        rows = (("FLAGGED" if c.flagged else "ok", c.key_id, c.change, c.detail) for c in changes)
        print_table(("", "key", "change", "detail"), rows, indent="")
    else:
        say("The keys and their histories are the same.")
    return 3 if any(change.flagged for change in changes) else 0
