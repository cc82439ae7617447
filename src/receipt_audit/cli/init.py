"""`receipt-audit init`."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import click

from receipt_audit.archives import listing
from receipt_audit.archives.reader import Problem
from receipt_audit.archives.selection import Selection
from receipt_audit.cli import job_file, options
from receipt_audit.cli.terminal import heading, plural, print_table, say, warn
from receipt_audit.core.examine import examine
from receipt_audit.core.record import CHATTER
from receipt_audit.core.text import visible
from receipt_audit.errors import StorageError, UsageError
from receipt_audit.schemas.codes import meaning
from receipt_audit.schemas.report import VerificationReport
from receipt_audit.storage import files
from receipt_audit.storage.trust_files import Trust, load_trust
from receipt_audit.trust.policy import Policy
from receipt_audit.trust.sources import listings, open_key_file
from receipt_audit.verification import pointer_path, read_records, reports

_POLICY = "policy.toml"
_MOST_FILES, _RECORDS_A_FILE, _MOST_SHOWN = 50, 100, 8

_JOB = """\
# The job file of receipt-audit. Any option can stand here by its name, with underscores.
# Paths are relative to this file, and the command line wins.
{settings}

# Exit 3 or 4 only for what no run has alerted on yet. Without this, for all that is open.
fail_on = "new"

# Prometheus text, for a textfile collector.
# metrics = "receipt-audit.prom"

# A webhook or chat. To keep its secret out of this file, set RECEIPT_AUDIT_NOTIFY instead.
# notify = ["https://hooks.example.org/audit"]

# After each run, drop the tables of all but this many runs and those kept by name.
# keep = 30

# Sign each run. `openssl genpkey -algorithm ed25519 -out audit.key` makes the key.
# sign_key = "audit.key"

# A table holds the options of one command.
[report]
to = "report"
"""
_RULES = """\
# The trust policy of receipt-audit: all that an audit believes. Keep it and its key files
# where whoever writes the receipts cannot change them.
version = 1

# Receipts older than this may be deleted without an alarm.
# retention_days = 2555
"""
_ISSUER = """
[[issuers]]
name = {name}
# When the issuer rotates a key, add its new document and keep the old one.
key_file = {key_files}
# Fail where the issuer's newest valid receipt is older than this.
# receipts_every_hours = 24
"""
_KEY = """
# [[issuers.key_history]]
# key_id = {key_id}
# retired_at = 2027-01-31
# compromised_at = 2027-01-31
"""


@click.command("init")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@options.trust(text="An issuer's key file, or a policy that you have already. May be repeated.")
@click.option(
    "--out", metavar="DIR", help="The folder for the runs. [default: audit, beside the job file]"
)
@click.option(
    "--config",
    metavar="FILE",
    default=job_file.NAME,
    show_default=True,
    help="The job file to write.",
)
@options.receipt_at
@options.exclude
@options.logs
def command(
    paths: tuple[str, ...],
    trust_files: tuple[str, ...],
    out: str | None,
    config: str,
    receipt_at: str | None,
    exclude: tuple[str, ...],
    logs: tuple[str, ...],
) -> None:
    """Look at a store and its key files, and write a job file and a policy for them.

    It trusts only the key files that you name, never one that it finds in the store.
    """
    job = files.absolute(config)
    trust, policy_file = load_trust(*trust_files), files.beside(job, _POLICY)
    needs_policy = all(source.bare for source in trust.policy.sources)
    for address in (job, policy_file)[: 1 + needs_policy]:
        if files.exists(address):
            raise UsageError(f"{address} exists; move it away, or write elsewhere with --config")
    out = files.beside(job, "audit") if out is None else files.absolute(out)
    selection = Selection(map(files.absolute, paths), exclude, logs)
    _look(selection, out, trust, receipt_at)

    settings = {
        "paths": _places(selection.inputs, job),
        "trust": _places([policy_file] if needs_policy else trust_files, job),
        "out": _places([out], job)[0],
        "receipt_at": receipt_at,
        "exclude": exclude,
        "log": logs,
    }
    lines = (f"{name} = {_toml(value)}" for name, value in settings.items() if value)
    texts = {policy_file: _policy(trust.policy, job)} if needs_policy else {}
    texts[job] = _JOB.format(settings="\n".join(lines))
    say()
    for address, text in texts.items():
        files.write(address, text.encode())
        say(f"Wrote {address}")
    say(f"Next: receipt-audit run{'' if config == job_file.NAME else f' --config {config}'}")


def _look(selection: Selection, out: str, trust: Trust, receipt_at: str | None) -> None:
    """Verify the first records of files from all over the store, and say what came of it."""

    def archives() -> Iterable[listing.Entry]:
        found = listing.find(selection.inputs, outside=out)
        return (
            e for e in found if e.address not in trust.digests and not selection.excludes(e.address)
        )

    count = size = 0
    for entry in archives():
        count, size = count + 1, size + entry.size
    problems: list[tuple[str, Problem | StorageError]] = []
    facts, at = [], pointer_path(receipt_at)
    for entry in (sample := list(islice(archives(), 0, None, count // _MOST_FILES + 1))):
        records = read_records([entry.address], at, problems, is_log=selection.is_log)
        facts += examine(islice(records, _RECORDS_A_FILE), trust.policy)
    receipts, evidence = reports([f for f in facts if f.case.kind != CHATTER], [], trust)
    say(f"The store has {plural(count, 'file')}, of {size / 1e6:,.1f} MB.")
    say(
        f"The first records of {plural(len(sample), 'file')} hold {plural(len(receipts), 'receipt')} and {len(evidence):,} of evidence."
    )
    for name, problem in problems[:_MOST_SHOWN]:
        warn(f"not read: {name}: {problem.detail if isinstance(problem, Problem) else problem}")
    _print_sample(receipts, trust.policy)
    for address in trust.digests:
        if address != selection.relative(address):
            warn(
                f"{address} lies in the store, so whoever writes receipts can change it; move it out"
            )


def _print_sample(receipts: list[VerificationReport], policy: Policy) -> None:
    verdicts = Counter[tuple[str, str]](
        (r.profile or "unrecognised", r.integrity) for r in receipts
    )
    names = ("valid", "invalid", "unknown")
    if profiles := sorted({profile for profile, _ in verdicts}):
        say()
        print_table(("format", *names), ([p, *(verdicts[p, n] for n in names)] for p in profiles))
    heading("Keys. Hold each SHA-256 against what its issuer has told you by another route")
    used = Counter((r.issuer, r.key_id) for r in receipts)
    keys = dict.fromkeys((k.issuer, k.id, k.fingerprint) for _, k in sorted(policy.keys.items()))
    print_table(("issuer", "key", "sha256", "receipts"), ((*k, used[k[:2]]) for k in keys))
    undecided = Counter(
        (finding.code, finding.detail)
        for receipt in receipts
        if receipt.integrity == "unknown"
        for finding in receipt.findings
        if (finding.claim, finding.result) == ("integrity", "unknown")
    )
    if undecided:
        heading("What would be unknown")
    for (code, detail), count in undecided.most_common(_MOST_SHOWN):
        say(f"  {count:,} {code}: {detail} {meaning(code).advice}")


def _policy(policy: Policy, beside: str) -> str:
    opened = [open_key_file(source, policy.formats) for source in policy.sources]
    key_files: dict[str, dict[str, None]] = {}
    for _, found in listings(opened, policy.formats):
        key_files.setdefault(found.settings.name, {})[str(found.settings.key_file)] = None
    text = _RULES
    for name, own in key_files.items():
        text += _ISSUER.format(name=_toml(name), key_files=_toml(_places(own, beside)))
        ids = dict.fromkeys(key.id for key in policy.keys.values() if key.issuer == name)
        text += "".join(_KEY.format(key_id=visible(_toml(key))) for key in islice(ids, _MOST_SHOWN))
    return text


def _places(addresses: Iterable[str], job: str) -> list[str]:
    """What lies below the job file's folder is named from there, so that the folder can move."""
    folder, found = os.path.dirname(job), map(files.absolute, addresses)
    return [os.path.relpath(a, folder) if Path(a).is_relative_to(folder) else a for a in found]


def _toml(value: str | Sequence[str]) -> str:
    """JSON's strings and arrays are TOML's too, but for DEL."""
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if text != text.encode(errors="replace").decode():
        raise UsageError(
            f"{value} is not UTF-8, and the job file must name it; choose another name"
        )
    return text
