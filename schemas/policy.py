"""The trust policy file and the witness records that it names. Unknown settings are refused."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Algorithm = Literal["ML-DSA-65", "Ed25519", "EdDSA", "ES256"]
CompromiseRule = Literal["require-witness", "trust-claimed-time", "reject-all"]
AcrTree = Literal[
    "bytes-duplicate",
    "bytes-promote",
    "hex-duplicate",
    "hex-promote",
    "bytes-duplicate-sorted",
    "bytes-promote-sorted",
    "hex-duplicate-sorted",
    "hex-promote-sorted",
    "rfc6962",
]
OutputHash = Literal["text", "jcs", "jcs-bare", "jcs-data"]

Instant = Annotated[datetime, Meta(tz=True)]
TEXT_PATTERN = r"\A\s*[^\s\0][^\0]*\Z"
Text = Annotated[str, Meta(pattern=TEXT_PATTERN)]
Pointer = Annotated[str, Meta(pattern=r"^(/([^~/]|~[01])*)+\Z")]
Hash = Annotated[str, Meta(pattern=r"^(0[xX])?[0-9a-fA-F]{64}\Z")]
Address = Annotated[str, Meta(pattern=r"^0x[0-9a-fA-F]{40}\Z")]
Span = Annotated[int, Meta(gt=0, le=1_000_000)]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of the policy file."""


class KeyHistory(Section, frozen=True):
    key_id: Text
    effective_at: Instant | None = None
    retired_at: Instant | None = None
    compromised_at: Instant | None = None


class Fields(Section, frozen=True):
    """Where a GSR keeps the members that Stratalize does not publish."""

    payment_reference: Pointer | None = None
    amount: Pointer | None = None
    asset: Pointer | None = None
    agent: Pointer | None = None
    tool: Pointer | None = None


class Chain(Section, frozen=True):
    """Where an issuer anchors. Only `receipt-audit witness` reads this."""

    chain_id: Annotated[int, Meta(gt=0)]
    contracts: Annotated[tuple[Address, ...], Meta(min_length=1)]
    senders: tuple[Address, ...] = ()


class Issuer(Section, frozen=True):
    name: Text
    key_file: Text
    on_compromise: CompromiseRule = "require-witness"
    keys_complete: bool = False
    algorithms: tuple[Algorithm, ...] | None = None
    critical_fields: tuple[Pointer, ...] = ()
    acr_tree: AcrTree | None = None
    output_hash: OutputHash | None = None
    synthesis_leaf: Text | None = None
    anchor_within_hours: Span | None = None
    audiences: tuple[Text, ...] = ()
    time_gap_seconds: Span | None = None
    fields: Fields | None = None
    chain: Chain | None = None
    key_history: tuple[KeyHistory, ...] = ()


class Waiver(Section, frozen=True):
    """Silences the exceptions that match all of its selectors, until it expires."""

    reason: Text
    expires: Instant
    code: Text | None = None
    receipt_id: Text | None = None
    key_id: Text | None = None
    archive: Text | None = None

    @property
    def selectors(self) -> dict[str, str]:
        names = ("code", "receipt_id", "key_id", "archive")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class PolicyFile(Section, frozen=True):
    version: Literal[1]
    issuers: Annotated[tuple[Issuer, ...], Meta(min_length=1)]
    witnesses: tuple[Text, ...] = ()
    algorithms: tuple[Algorithm, ...] | None = None
    critical_fields: tuple[Pointer, ...] = ()
    retention_days: Span | None = None
    waivers: tuple[Waiver, ...] = ()


class WitnessRecord(msgspec.Struct, frozen=True, tag_field="witness", omit_defaults=True):
    """A line of a witness file. Further members, such as the block, are kept but not read."""

    source: Text


class AnchorWitness(WitnessRecord, frozen=True, tag="anchor"):
    digest: Hash
    time: Instant
    tx_hash: Hash | None = None


class AnchorRefutation(WitnessRecord, frozen=True, tag="anchor-refuted"):
    digest: Hash
    tx_hash: Hash
    reason: Text


class OutcomeWitness(WitnessRecord, frozen=True, tag="outcome"):
    receipt_id: Text
    status: Literal["confirmed", "failed"]


Witness = AnchorWitness | AnchorRefutation | OutcomeWitness
