"""The trust policy file and the witness records that it names. Unknown settings are refused.

`docs/settings.md` is made from the docstrings and `#:` comments, here and in each format's settings.
"""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from receipt_audit.errors import UsageError
from receipt_audit.schemas.codes import SCOPE, Codes, Meaning

Algorithm = Literal["ML-DSA-65", "Ed25519", "EdDSA", "ES256", "ES256K", "EIP-712"]
CompromiseRule = Literal["require-witness", "trust-claimed-time", "reject-all"]

Instant = Annotated[datetime, Meta(tz=True)]
TEXT_PATTERN = r"\A\s*[^\s\0][^\0]*\Z"
Text = Annotated[str, Meta(pattern=TEXT_PATTERN)]
Pointer = Annotated[str, Meta(pattern=r"^(/([^~/]|~[01])*)+\Z")]
Hash = Annotated[str, Meta(pattern=r"^(0[xX])?[0-9a-fA-F]{64}\Z")]
Address = Annotated[str, Meta(pattern=r"^0x[0-9a-fA-F]{40}\Z")]
Span = Annotated[int, Meta(gt=0, le=1_000_000)]


class PolicyCode(Codes):
    """The codes of what a policy expects of the store as a whole."""

    # fmt: off
    FEED_SILENT = Meaning(SCOPE, "fail", "The issuer's newest valid receipt is older than the policy's `receipts_every_hours` allows.", "Check the job that delivers the issuer's receipts to the store, and that its current key is in the policy.")
    # fmt: on


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of the policy file."""


class KeyHistory(Section, frozen=True):
    """What you know of one key beyond its key file. See docs/keys.md#key-status."""

    #: The key, as `receipt-audit keys list` shows it.
    key_id: Text
    #: A receipt dated before this is invalid.
    effective_at: Instant | None = None
    #: A receipt dated at or after this is invalid.
    retired_at: Instant | None = None
    #: The earliest time at which a thief could have had the key. A receipt dated from then on is
    #: invalid, and `on_compromise` decides the earlier ones.
    compromised_at: Instant | None = None


class Chain(Section, frozen=True):
    """The blockchain on which an issuer anchors. Only `receipt-audit witness` reads this. See
    docs/witnesses.md#collecting-anchors.
    """

    #: The blockchain's number. Base is 8453.
    chain_id: Annotated[int, Meta(gt=0)]
    #: The contracts that a digest may be sent to.
    contracts: Annotated[tuple[Address, ...], Meta(min_length=1)]
    #: The addresses that may send it. Unset, any may.
    senders: tuple[Address, ...] = ()


def lower(before: Any, after: Any) -> bool:
    """A ceiling is no looser where it is still set, and no higher."""
    return after is not None and after <= before


def narrower(before: Any, after: Any) -> bool:
    """An allow-list is no looser where it is still set, and allows nothing more."""
    return bool(after) and set(after) <= set(before)


def _stricter_rule(before: str, after: str) -> bool:
    order = ("trust-claimed-time", "require-witness", "reject-all")
    return order.index(after) >= order.index(before)


class Issuer(Section, frozen=True):
    """The settings that an issuer of any format has. Some formats add their own."""

    #: A setting that was given and is then changed or dropped loosens trust, unless its entry here
    #: says, from the old value and the new, that it does not.
    no_looser: ClassVar[Mapping[str, Callable[[Any, Any], bool]]] = {
        **dict.fromkeys(("name", "key_file", "key_history"), lambda *_: True),
        "formats": narrower,
        "receipts_every_hours": lower,
        "on_compromise": _stricter_rule,
        "algorithms": lambda before, after: after is not None and set(after) <= set(before),
        "critical_fields": lambda before, after: set(before) <= set(after),
    }

    #: Your name for the issuer. The `issuer` column shows it.
    name: Text
    #: The file or files with its public keys. See docs/keys.md#key-files.
    key_file: Text | Annotated[tuple[Text, ...], Meta(min_length=1)]
    #: The formats that a general key file, such as a JWK Set, may serve, by their `profile`.
    #: Unset, it serves all that take such keys.
    formats: tuple[Text, ...] = ()
    #: How to judge a receipt that is dated before its key's theft. See docs/keys.md#a-stolen-key.
    on_compromise: CompromiseRule = "require-witness"
    #: The issuer has no other keys. A signature that names no key, and that none verifies, is then
    #: invalid and not unknown. It takes effect once every issuer with keys for that format sets it.
    keys_complete: bool = False
    #: As at the top level, for this issuer. Both lists apply.
    algorithms: tuple[Algorithm, ...] | None = None
    #: As at the top level, for this issuer. Both lists apply.
    critical_fields: tuple[Pointer, ...] = ()
    #: The dates of its keys.
    key_history: tuple[KeyHistory, ...] = ()
    #: A run that finds no valid receipt of the issuer this recent fails with `FEED_SILENT`.
    receipts_every_hours: Span | None = None

    def anchor_deadline(self) -> int | None:
        """Return the hours after which a pending anchor fails, where the format anchors."""
        return None

    def anchor_pin(self) -> Chain | None:
        return None


class Waiver(Section, frozen=True):
    """Silences the exceptions that match all of its selectors, until it expires. It needs at least
    one of `code`, `receipt_id`, `key_id` and `archive`. See docs/history.md#waivers.
    """

    #: Why the exceptions are accepted. The report shows it.
    reason: Text
    #: From this time on they are open again.
    expires: Instant
    #: Selects by code.
    code: Text | None = None
    #: Selects by receipt.
    receipt_id: Text | None = None
    #: Selects by signing key.
    key_id: Text | None = None
    #: Selects by file, with a glob relative to the input, such as `tests/*.jsonl`.
    archive: Text | None = None
    #: Who answers for the matter.
    owner: Text | None = None
    #: Who agreed to the waiver.
    approver: Text | None = None
    #: Where the decision is recorded.
    ticket: Text | None = None

    @property
    def selectors(self) -> dict[str, str]:
        names = ("code", "receipt_id", "key_id", "archive")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class Confirmation(Section, frozen=True):
    """Someone vouches for a receipt of a stolen key, from a source that the thief could not write
    to. See docs/key-rotation.md#confirm-a-receipt-by-other-means.
    """

    #: The receipt.
    receipt_id: Text
    #: The digest of its content, since the thief can sign other content under the same id.
    signed_sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    #: Who vouches for it.
    by: Text
    #: What bears it out.
    reason: Text
    #: Where that is recorded.
    ticket: Text | None = None


class Asset(Section, frozen=True):
    """How to show and compare the amounts of one asset. See docs/reports.md#money."""

    #: What reports call it, such as `USDC`.
    name: Text
    #: The decimal places that receipts leave out: with 6, an amount of 20000 is 0.02.
    decimals: Annotated[int, Meta(ge=0, le=18)] = 0
    #: What else receipts or a ledger call it, such as a token's address.
    aliases: tuple[Text, ...] = ()


class Unit(Section, frozen=True):
    """A business unit, by which reports group and choose receipts."""

    #: What reports and `--unit` call it.
    name: Text
    #: Its agents, in which `*` stands for any text. An agent belongs to the first unit that lists
    #: it.
    agents: Annotated[tuple[Text, ...], Meta(min_length=1)]


class Rules(Section, frozen=True, kw_only=True):
    """The settings that hold for the whole store."""

    #: The installed formats to load. See docs/plugins.md.
    plugins: tuple[Text, ...] = ()
    #: Receipts of this age may leave the store. Unset, none may. See docs/history.md#retention.
    retention_days: Span | None = None
    #: The same for evidence. Unset, `retention_days` holds for it.
    evidence_retention_days: Span | None = None
    #: Exceptions that you accept.
    waivers: tuple[Waiver, ...] = ()
    #: Receipts of a stolen key that someone vouches for.
    confirmations: tuple[Confirmation, ...] = ()
    #: What amounts mean.
    assets: tuple[Asset, ...] = ()
    #: Which business unit each agent belongs to.
    units: tuple[Unit, ...] = ()

    def __post_init__(self) -> None:
        known: dict[str, Asset] = {}
        for asset in self.assets:
            for name in (asset.name, *asset.aliases):
                if known.setdefault(name.lower(), asset) != asset:
                    raise UsageError(f"two [[assets]] are both called {name}")


class PolicyFile(Rules, frozen=True, kw_only=True):
    """Only `version` and one issuer are needed."""

    #: The version of the policy's layout.
    version: Literal[1]
    #: Whose keys you trust. Each has the settings of the format that its key file turns out to
    #: have.
    issuers: Annotated[tuple[dict[str, Any], ...], Meta(min_length=1)]
    #: The files that say what was anchored and what settled. See docs/witnesses.md.
    witnesses: tuple[Text, ...] = ()
    #: The algorithms that you accept. A receipt under any other is invalid. Unset, all are
    #: accepted. `EdDSA` is another name for `Ed25519`.
    algorithms: tuple[Algorithm, ...] | None = None
    #: Members that change a receipt's meaning, and that this verifier does not interpret. A
    #: receipt that has one is unknown.
    critical_fields: tuple[Pointer, ...] = ()


class WitnessRecord(msgspec.Struct, frozen=True, tag_field="witness", omit_defaults=True):
    """A line of a witness file. Further members, such as the block, are kept but not read."""

    #: Where this knowledge came from, in your own words.
    source: Text


class AnchorWitness(WitnessRecord, frozen=True, tag="anchor"):
    """A digest was on a blockchain by some time."""

    #: A receipt's `signed_sha256`, or the root of a batch.
    digest: Hash
    #: The time of the block.
    time: Instant
    #: The transaction.
    tx_hash: Hash | None = None
    #: The blockchain's number. If the receipt signs another, the witness gives no pass.
    chain_id: Annotated[int, Meta(gt=0, le=2**62)] | None = None
    #: The contract that took the digest. Likewise.
    contract: Address | None = None


class AnchorRefutation(WitnessRecord, frozen=True, tag="anchor-refuted"):
    """A transaction does not anchor the digest that a record says it does."""

    #: A receipt's `signed_sha256`, or the root of a batch.
    digest: Hash
    #: The transaction that the record names.
    tx_hash: Hash
    #: What is wrong with it.
    reason: Text


class OutcomeWitness(WitnessRecord, frozen=True, tag="outcome"):
    """The action or payment of a receipt succeeded, or did not."""

    #: The receipt.
    receipt_id: Text
    #: What became of it.
    status: Literal["confirmed", "failed"]
    #: The policy's name for its issuer. Where two issuers use the id, a witness without this
    #: decides nothing.
    issuer: Text | None = None


Witness = AnchorWitness | AnchorRefutation | OutcomeWitness
