"""The manifest of a run, and the name and version of the verifier that writes it."""

from datetime import datetime
from typing import Literal

import msgspec

NAME = "receipt-audit"
VERSION = "0.2.0"
#: Of the output folder: manifests, tables and facts.
FORMAT_VERSION = 2

#: Counts by subject, then by value, as in `counts["integrity"]["valid"]`.
Counts = dict[str, dict[str, int]]


class Verifier(msgspec.Struct, frozen=True):
    name: str = NAME
    version: str = VERSION


class FactsPart(msgspec.Struct, frozen=True):
    """A file of facts, named by its SHA-256. Runs share these."""

    rows: int
    #: Its size in memory, from which the number of buckets follows.
    memory: int
    kinds: tuple[str, ...]


class KeyEntry(msgspec.Struct, frozen=True):
    issuer: str
    key_id: str
    algorithm: str
    sha256: str
    effective_at: datetime | None
    retired_at: datetime | None
    revoked_at: datetime | None
    compromised_at: datetime | None
    status: str


class PolicyChange(msgspec.Struct, frozen=True):
    #: The key or, for another kind of change, the receipt, issuer or setting.
    key_id: str
    change: str
    detail: str
    flagged: bool
    loosens: bool


class Predecessor(msgspec.Struct, frozen=True):
    run_id: str
    sha256: str


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    run_id: str
    command: Literal["run", "backfill"]
    verifier: Verifier = Verifier()
    #: When the archives had been read: the time of the judgement and of every first sighting.
    time: datetime
    first_run_time: datetime
    #: The rest of the run's `Clock`: the time that ages were judged by, that of the run before
    #: where it is believed, and that of the last run that looked at the store.
    settled_time: datetime | None = None
    previous_time: datetime | None = None
    looked_time: datetime | None = None
    network_mode: str
    inputs: list[str]
    receipt_at: str | None
    exclude: list[str] = []
    logs: list[str] = []
    policy_sha256: str
    #: How the policy differs from that of the run before, and the reason given for a looser one.
    policy_changes: list[PolicyChange] = []
    accepted_policy: str | None = None
    #: When a run first saw each waiver, by its id, and the reasons of those that matched nothing.
    waivers: dict[str, datetime] = {}
    unused_waivers: list[str] = []
    #: The SHA-256 of each policy, key and witness file, by address.
    trust_files: dict[str, str]
    witness_sha256: list[str]
    keys: list[KeyEntry]
    counts: Counts
    #: The SHA-256 of every file of the run, by its path in the run's folder.
    parts: dict[str, str]
    #: For each part, its rows, and where known a digest of all that it was made from.
    rows: dict[str, int] = {}
    made_from: dict[str, str] = {}
    facts: dict[str, FactsPart]
    previous: Predecessor | None
    #: The Ed25519 public key, in hex, whose signature lies beside the manifest.
    signed_by: str | None = None
