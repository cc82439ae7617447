"""Facts: what the bytes of a record prove, before any trust is applied."""

from collections.abc import Mapping

import msgspec

from receipt_audit.schemas.findings import Findings

#: A signature with its message. Where the issuer has not published what it signs, each candidate
#: message stands under its name.
Seal = tuple[bytes, bytes | Mapping[str, bytes]]
Value = str | int | list[str] | None


class Adoption(msgspec.Struct, frozen=True, gc=False):
    """How a key that the policy lacks came to sign in one chain."""

    #: The signature with which a key of the policy vouched for its successor.
    root: "Signature"
    #: The fingerprints of all the keys that vouched, from that one on.
    vouchers: tuple[str, ...]
    #: The latest time that any of those handovers claims.
    since: int | None


class Signature(msgspec.Struct, frozen=True, omit_defaults=True, gc=False, cache_hash=True):
    """One signature of an object, and what came of checking it.

    Its key is found by `fingerprint` if there is one, else by `key_id`. With neither, each key
    of the format is tried.
    """

    key_id: str | None = None
    algorithm: str | None = None
    #: It is well formed and has a message, so the right key could decide. It comes with a seal.
    sealed: bool = False
    #: The fingerprint of a key that the format recovered, or that the object carries. The format
    #: checks such a signature itself and fills in the next two. That key is not thereby trusted.
    fingerprint: str | None = None
    #: Fingerprints of the keys that were tried, and of the one that verified.
    tried: tuple[str, ...] = ()
    verified_by: str | None = None
    #: Its message is one of several candidates, so a failure proves nothing. `form` names the one that verified.
    guessed: bool = False
    form: str | None = None
    #: `verified_by` is an adopted key. Each audit works this out afresh, so no stored fact has it.
    adoption: Adoption | None = None


class Anchoring(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Where an object says that its digest is anchored."""

    #: Its own, unsigned word that the anchor is still to come.
    pending: bool = False
    chain_id: int | None = None
    contract: str | None = None


class Case(msgspec.Struct, frozen=True, omit_defaults=True, gc=False, cache_hash=True):
    """The facts that judgement reads. A million receipts share a few cases, each judged once.

    So nothing that differs from receipt to receipt belongs here.
    """

    #: The name of a profile, or None for a record that no format knows.
    kind: str | None
    findings: Findings
    #: All must hold. The first is the issuer's, and gives the row its key.
    signatures: tuple[Signature, ...] = ()
    declared_issuer: str | None = None
    anchoring: Anchoring | None = None
    #: The policy's critical fields that the object carries.
    critical: tuple[str, ...] = ()
    #: The issuer's conclusion, shown only if the receipt is valid, and what it does not establish.
    verdict: str | None = None
    limits: tuple[str, ...] = ()
    #: The names of the checks in `Profile.awaits` to which this object commits nothing.
    uncommitted: tuple[str, ...] = ()


class Handover(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A signer's word that another key signs the rest of its chain."""

    algorithm: str
    #: The incoming key, raw.
    material: bytes
    #: The fingerprint of the outgoing key. The handover counts only if that key signed it.
    outgoing: str


class Link(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A record's place in a hash chain or, as a checkpoint, its word on another record's place.

    Hashes are bare lower-case hex, whatever their spelling in the record. Records with one
    `Fact.signed_sha256` are copies of one member, so a fact with links needs that digest.
    """

    #: The name of one of its format's `ChainKind`s.
    kind: str
    #: The hash by which it names its predecessor, or a checkpoint the member that it saw.
    #: None for the first of a chain.
    previous: str | None = None
    #: Each hash by which a successor may name it, under the name of that dialect. The first is
    #: the one that the `chains` table shows. Each must cover `previous`. A checkpoint has none.
    hashes: dict[str, str] = {}
    #: The chain's id, where one issuer never gives two chains the same. With a sequence, it lets
    #: the parts on either side of a break be told as one chain. Without it, hashes alone decide.
    chain: str | None = None
    #: For a checkpoint, that of the member that it saw.
    sequence: int | None = None
    #: The sequence rightly begins anew here, though the link goes on.
    restarts: bool = False
    #: It closes the chain, and this word says how, such as `complete`.
    end: str | None = None
    #: It may follow a member that closed the chain.
    reopens: bool = False
    #: It is no member: it says that the member `previous` existed.
    checkpoint: bool = False
    #: Such a record takes part even if no signature verifies. It then outweighs no signed member
    #: and closes no chain. It never hands one over.
    unsigned: bool = False
    #: The key that signs after this member, or after the member that this checkpoint names.
    handover: Handover | None = None
    #: What `ChainKind.follows` reads.
    notes: dict[str, str | int | None] = {}


class Fact(msgspec.Struct, gc=False):
    """One signed object or piece of evidence. Digests are lower-case hex.

    `values` holds text by name: the keys of the format's joins, and any column of the `receipts`
    or `evidence` table that the object fills. The core itself reads these names:

    - `anchor_root`: the digest that an anchor would hold, where that is not `signed_sha256`;
    - `anchor_tx`: the transaction that it names;
    - `unsigned`: a digest of the other members that no signature covers, so that edits show;
    - `event_id`: what evidence with no `id` is remembered by;
    - `valid_until`: the instant after which no receipt can rest on this evidence, for retention;
    - `rests_on`: the ids of the standing evidence that this standing evidence depends on;
    - `carrier`: the digest of the one receipt that this evidence speaks of.
    """

    case: Case
    #: The receipt's id. Evidence has the id of the receipt that it names, or an id of its own.
    id: str | None = None
    #: The digest of the signed content; for unsigned evidence, of what it states.
    signed_sha256: str | None = None
    signed_at: int | None = None
    #: One for each sealed signature, until `examine` has tried the keys on them. See `settle`.
    seals: tuple[Seal, ...] = ()
    values: dict[str, Value] = {}
    #: What the format's reviews and joins read, as JSON.
    body: bytes | None = None
    #: Its place in a chain, and any checkpoint that it makes: at most one of each.
    links: tuple[Link, ...] = ()
    # The record that it came from. `examine` fills these in.
    archive: str | None = None
    member: str | None = None
    position: int = 1
    #: Counts the objects of one record, from 0.
    slot: int = 0
    #: Where in its record the object lay, unless it is the record itself.
    within: str | None = None
    record_sha256: str = ""

    def settle(self, case: Case) -> None:
        """Take the case that came of trying the policy's keys, and drop the seals.

        They stay where no key verified a member of a chain with an id: a rotation in some other
        archive may yet name its key.
        """
        self.case = case
        awaits_key = self.links and case.signatures[0].verified_by is None
        if not (awaits_key and any(link.chain is not None for link in self.links)):
            self.seals = ()

    def text(self, name: str) -> str | None:
        value = self.values.get(name)
        return value if type(value) is str else None

    def keys(self, name: str) -> list[str]:
        """Return what it has under the key of a join: `id`, or a value that may be a list."""
        value = self.id if name == "id" else self.values.get(name)
        return value if isinstance(value, list) else [] if value is None else [str(value)]
