"""The policy as a run keeps it, so that the run can be explained after the files have changed."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec.structs import asdict

from receipt_audit.core import instants
from receipt_audit.core.facts import Case
from receipt_audit.errors import LedgerError, UsageError
from receipt_audit.schemas.manifest import KeyEntry
from receipt_audit.schemas.policy import Rules
from receipt_audit.storage import files, runs
from receipt_audit.storage.runs import Run
from receipt_audit.trust import bare_keys
from receipt_audit.trust.keys import NOTICE, Key
from receipt_audit.trust.policy import IssuerSource, Policy, build_policy

FILE = "trust.json"


class _Snapshot(Rules, frozen=True, kw_only=True):
    sources: tuple[IssuerSource, ...]


def encode(policy: Policy, facts: Iterable[str] = (), previous: Run | None = None) -> bytes:
    """A bare key is kept only once it has verified something: in these parts of facts, or before."""
    doubted, public = bare_keys.withheld(bare_keys.kept_sources(policy, ())), set[str]()
    if doubted and previous is not None:
        with suppress(LedgerError, UsageError):
            before = policy_of(previous)
            held = {key.fingerprint for key in before.keys.values()}
            public = held - bare_keys.withheld(before.sources)
    for address in facts:
        if doubted <= public:
            break
        public |= _verifying_keys(address)
    sources = tuple(bare_keys.kept_sources(policy, public))
    return msgspec.json.encode(_Snapshot(sources=sources, **asdict(policy.rules)))


def _verifying_keys(address: str) -> set[str]:
    from receipt_audit import columns
    from receipt_audit.storage.facts import read

    _, cases = columns.decoded(read(address, ["case"])["case"], Case)
    return {s.verified_by for case in cases for s in case.signatures if s.verified_by}


def policy_of(run: Run) -> Policy:
    data = runs.read_checked(files.join(run.folder, FILE), run.manifest.parts[FILE])
    rules = asdict(msgspec.json.decode(data, type=_Snapshot))
    return build_policy(rules.pop("sources"), Rules(**rules))


def key_entries(policy: Policy, now: datetime) -> list[KeyEntry]:
    """List each key once, however many formats it serves."""
    return list(dict.fromkeys(key_entry(key, now) for _, key in sorted(policy.keys.items())))


def key_entry(key: Key, now: datetime) -> KeyEntry:
    moments = (key.effective_at, key.retired_at, key.revoked_at, key.compromised_at)
    effective, retired, revoked, compromised = (
        None if at is None else instants.to_datetime(at) for at in moments
    )
    states = {
        "unusable": key.unusable and key.algorithm != NOTICE,
        "compromised": compromised,
        "revoked": revoked or key.revoked_undated is not None,
        "in doubt": key.objections,
        "inactive": key.inactive and not retired,
        "retired": retired and retired <= now,
    }
    status = next((name for name, applies in states.items() if applies), "active")
    return KeyEntry(
        key.issuer,
        key.id,
        key.algorithm,
        key.fingerprint,
        effective,
        retired,
        revoked,
        compromised,
        status,
    )
