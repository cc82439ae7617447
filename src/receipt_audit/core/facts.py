"""Facts: what the bytes of a record prove, before any trust is applied."""

import msgspec

from receipt_audit.core.text import Path
from receipt_audit.schemas.findings import Findings


class Record(msgspec.Struct, frozen=True, gc=False):
    """One JSON value, as an archive holds it."""

    data: bytes
    position: int = 1
    member: str | None = None
    #: Where the receipt lies inside the value, in a database export.
    at: Path = ()
    #: Set where the reader kept only the digest, because the record is past the size limit.
    oversize_sha256: str | None = None
    #: The JSON was made from typed columns, so it may not be what the issuer signed.
    rebuilt: bool = False


class Case(msgspec.Struct, frozen=True, omit_defaults=True, gc=False, cache_hash=True):
    """The facts that judgement reads. A million receipts share a few cases, each judged once."""

    #: A receipt profile, a kind of evidence, or None for a record that is neither.
    kind: str | None
    findings: Findings
    #: The key and the algorithm that the object declares.
    key_id: str | None = None
    algorithm: str | None = None
    #: There is a well-formed signature and a message, so the right key could decide.
    signed: bool = False
    #: OATI: the issuer that the document declares.
    signer: str | None = None
    #: Stratalize: the record's own, unsigned word on its anchor.
    pending: bool = False
    #: The policy's critical fields that the object carries.
    critical: tuple[str, ...] = ()
    #: ScoreCompute: its verdict, and what it says the receipt does not establish.
    verdict: str | None = None
    limits: tuple[str, ...] = ()
    #: Fingerprints of the keys that were tried, and of the one that verified.
    tried: tuple[str, ...] = ()
    verified_by: str | None = None


class Fact(msgspec.Struct, gc=False):
    """One signed object or piece of evidence. Digests are lower-case hex."""

    case: Case
    #: The receipt's id. Evidence has the id of the receipt that it names, or an OATI id of its own.
    id: str | None = None
    #: The digest of the signed content; for evidence, of what it states.
    signed_sha256: str | None = None
    signed_at: int | None = None
    #: The signature and the message, until `examine` has tried the keys on them.
    seal: tuple[bytes, bytes] | None = None
    #: The synthesis or the OATI transaction that it belongs to.
    event_id: str | None = None
    mandate_id: str | None = None
    #: What must not occur on two receipts: a payment reference or a nonce.
    single_use: str | None = None
    output_hash: str | None = None
    #: The digest that an anchor would hold, where that is not `signed_sha256`: a batch root.
    anchor_root: str | None = None
    anchor_tx: str | None = None
    #: The step output hashes of ACR leaves.
    steps: list[str] | None = None
    #: The members that evidence rules read, as JSON.
    body: bytes | None = None
    agent: str | None = None
    tool: str | None = None
    amount: str | None = None
    asset: str | None = None
    validation_scope: str | None = None
    # The record that it came from.
    member: str | None = None
    position: int = 1
    #: Counts the objects of one record, from 0.
    slot: int = 0
    record_sha256: str = ""
