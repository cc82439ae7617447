"""The settings that only a Stratalize issuer has."""

from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any, ClassVar, Literal

import msgspec

from receipt_audit.core.text import Path, split_pointer
from receipt_audit.schemas.policy import (
    Chain,
    Issuer,
    Pointer,
    Section,
    Span,
    Text,
    lower,
    narrower,
)
from receipt_audit.trust.policy import Policy

NAME = "stratalize"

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


class Fields(Section, frozen=True):
    """Where a GSR or an ACR keeps the members that Stratalize does not publish. Issuers that set
    these must agree.
    """

    #: A GSR's payment, for `reconcile`. One payment under two valid GSRs is `PAYMENT_REUSED`.
    payment_reference: Pointer | None = None
    #: What a GSR paid.
    amount: Pointer | None = None
    #: The currency or token of that amount.
    asset: Pointer | None = None
    #: Who acted.
    agent: Pointer | None = None
    #: The tool that was called.
    tool: Pointer | None = None
    #: The gateway's decision. A denied action is no spend.
    decision: Pointer | None = None
    #: How the action ended. A failed one is no spend.
    claimed_outcome: Pointer | None = None
    #: An ACR's total, which is held against the `amount` of its steps. See
    #: docs/formats/stratalize.md#an-acrs-own-figures.
    acr_settlement_total: Pointer | None = None
    #: Whether an ACR's work was accepted. It is shown in `claimed_outcome` and the report, and not
    #: checked.
    acr_acceptance: Pointer | None = None
    #: Whether an ACR's mandate was verified. It is shown in `decision` and the report, and not
    #: checked.
    acr_mandate_verified: Pointer | None = None

    def __post_init__(self) -> None:
        if self.acr_settlement_total is not None and self.amount is None:
            raise ValueError("acr_settlement_total needs amount, which says what each step cost")


def _same_payments(before: Fields, after: Fields | None) -> bool:
    """Only these pointers decide findings. The rest fill columns."""
    names = ["payment_reference"]
    if before.acr_settlement_total is not None:
        names += ["acr_settlement_total", "amount", "asset"]
    return all(getattr(before, name) in (None, getattr(after, name, None)) for name in names)


def _narrower_chain(before: Chain, after: Chain | None) -> bool:
    if after is None or after.chain_id != before.chain_id:
        return False
    lists = ((before.contracts, after.contracts), (before.senders, after.senders))
    return all(
        narrower([a.lower() for a in old], [a.lower() for a in new]) for old, new in lists if old
    )


class Settings(Issuer, frozen=True):
    no_looser: ClassVar[Mapping[str, Callable[[Any, Any], bool]]] = {
        **Issuer.no_looser,
        "anchor_within_hours": lower,
        "fields": _same_payments,
        "chain": _narrower_chain,
    }

    #: How an ACR's Merkle tree is built. Unset, each way is tried, and no match is unknown. See
    #: docs/formats/stratalize.md#unpublished-constructions.
    acr_tree: AcrTree | None = None
    #: What a GSR's `output_hash` covers. Unset, likewise.
    output_hash: OutputHash | None = None
    #: The text whose Keccak-256 is a proof's leaf, such as
    #: `{synthesis_id}:{output_hash}:{created_at}`. Unset, no proof is valid.
    synthesis_leaf: Text | None = None
    #: An anchor that is pending for longer fails. Unset, one that is pending for a day is only
    #: reported.
    anchor_within_hours: Span | None = None
    #: Where its receipts keep amounts, agents and the like.
    fields: Fields | None = None
    #: Where it anchors.
    chain: Chain | None = None

    def __post_init__(self) -> None:
        if self.synthesis_leaf is not None:
            plain = [
                name.isidentifier() and not (form or cast)
                for _, name, form, cast in Formatter().parse(self.synthesis_leaf)
                if name is not None
            ]
            if not plain or not all(plain):
                raise ValueError(
                    "synthesis_leaf must name members plainly, as in {synthesis_id}:{output_hash}"
                )

    def anchor_deadline(self) -> int | None:
        return self.anchor_within_hours

    def anchor_pin(self) -> Chain | None:
        return self.chain


def field_paths(policy: Policy) -> dict[str, Path]:
    given = {own.fields for own in policy.settings_of(Settings).values() if own.fields}
    if len(given) > 1:
        raise ValueError("its issuers must agree on [issuers.fields]")
    pointers = msgspec.to_builtins(next(iter(given), Fields()))
    return {name: split_pointer(pointer) for name, pointer in pointers.items()}
