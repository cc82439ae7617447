"""Hold PEAC records against each other, their evidence and their bundles."""

from collections import defaultdict
from collections.abc import Iterator

from receipt_audit.core.joins import CONFIRMED, UNBACKED, Answer, Backing, Context, Join, Party
from receipt_audit.core.store import single_use
from receipt_audit.formats.peac.codes import (
    COMMITMENTS,
    COMMITTED,
    MANIFEST,
    POINTER,
    POLICY,
    PREIMAGE,
    RECORD,
    SEAL,
    PeacCode,
)
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import Finding

_ANY_CONFLICT = Code.RECEIPT_ID_CONFLICT()
_POLICY_MATCHES = (PeacCode.PREIMAGE_MATCHES(field=COMMITMENTS["policy"]),)


def amend(findings: list[Finding]) -> list[Finding]:
    """Drop what the joins have overtaken: a digest that awaited evidence, and a shared `jti`.

    An id belongs to its `iss`, and one issuer of the policy may stand for several of those. So
    among valid records `_same_jti` decides, and not the rule that all formats share.
    """
    decided = {f.field for f in findings if f.check == COMMITTED.name and f.result != "unknown"}
    valid = all(f.result == "pass" for f in findings if f.claim == "integrity")
    return [
        finding
        for finding in findings
        if not (finding.code == Code.EVIDENCE_MISSING.name and finding.field in decided)
        and not (valid and finding == _ANY_CONFLICT)
    ]


def _same_jti(parties: list[Party], context: Context) -> Iterator[Answer]:
    by_issuer = defaultdict(list)
    for party in parties:
        by_issuer[party.issuer, party.value].append(party)
    for namesakes in by_issuer.values():
        yield from single_use(Code.RECEIPT_ID_CONFLICT, namesakes, context)


def _unbacked(parties: list[Party]) -> list[Party]:
    """What a forged or altered record says that it needs shows no loss."""
    valid = {p.ref for p in parties if p.kind != UNBACKED and p.integrity == "valid"}
    return [party for party in parties if party.kind == UNBACKED and party.ref in valid]


def _parents(parties: list[Party], _: Context) -> Iterator[Answer]:
    for party in _unbacked(parties):
        detail = f"No valid record has {party.value} of the ids in its parent_jti and depends_on."
        yield Answer(party.ref, (PeacCode.PARENT_NOT_FOUND(detail),))


def _preimages(parties: list[Party], _: Context) -> Iterator[Answer]:
    """Each piece counts, so a match hides no mismatch. One that is a namesake's counts for that."""
    records = [p for p in parties if p.kind == RECORD and p.integrity != "invalid" and p.value]
    pieces = [party for party in parties if party.kind == PREIMAGE and party.value]
    supplied = {piece.value or "" for piece in pieces}
    signed = {digest for record in records for digest in _digests(record)}
    astray = {digest.partition("=")[0] for digest in supplied - signed}
    for record in records:
        for digest in _digests(record):
            what = digest.partition("=")[0]
            if what in astray or digest in supplied:
                code = PeacCode.PREIMAGE_MISMATCH if what in astray else PeacCode.PREIMAGE_MATCHES
                yield Answer(record.ref, (code(field=COMMITMENTS[what]),))
    vouched = {digest for r in records if r.integrity == "valid" for digest in _digests(r)}
    yield from (Answer(piece.ref, CONFIRMED if piece.value in vouched else ()) for piece in pieces)


def _digests(record: Party) -> list[str]:
    """Each is `policy=DIGEST` or `content=DIGEST`, as the value of a piece of evidence is."""
    return (record.value or "").split()


def _policies(parties: list[Party], _: Context) -> Iterator[Answer]:
    if any(party.kind == POLICY for party in parties):
        vouched = any(party.kind == RECORD and party.integrity == "valid" for party in parties)
        own = CONFIRMED if vouched else ()
        yield from (Answer(p.ref, _POLICY_MATCHES if p.kind == RECORD else own) for p in parties)


def _pointers(parties: list[Party], _: Context) -> Iterator[Answer]:
    return (Answer(party.ref, ()) for party in parties if party.kind == POINTER)


def _bundles(parties: list[Party], _: Context) -> Iterator[Answer]:
    """A manifest meets its signature under the digest of its content."""
    sealed = any(party.kind == SEAL and party.integrity == "valid" for party in parties)
    for party in parties:
        if party.kind != UNBACKED:
            yield Answer(party.ref, CONFIRMED if sealed and party.kind == MANIFEST else ())
    code = PeacCode.BUNDLE_INCOMPLETE if sealed else PeacCode.BUNDLE_UNCONFIRMED
    for party in _unbacked(parties):
        yield Answer(party.ref, (code(f"{code.value.explanation} It lacks {party.value}."),))


JOINS = (
    Join("peac ids", "id", (RECORD,), (), (_same_jti,), value="iss", across_issuers=True),
    # `own_id` repeats the id of a record that is to be backed, so that no other is sent.
    Join(
        "peac parents",
        "own_id",
        (RECORD,),
        (RECORD,),
        (_parents,),
        across_issuers=True,
        backing=Backing("parents", RECORD, "id"),
    ),
    Join(
        "peac preimages",
        "id",
        (RECORD,),
        (PREIMAGE,),
        (_preimages,),
        value="digests",
        bodies=(PREIMAGE,),
        across_issuers=True,
    ),
    Join("peac policies", "policy", (RECORD,), (POLICY,), (_policies,), across_issuers=True),
    Join("peac pointers", "reference", (RECORD,), (POINTER,), (_pointers,), across_issuers=True),
    Join(
        "peac bundles",
        "own_id",
        (MANIFEST,),
        (MANIFEST, SEAL),
        (_bundles,),
        across_issuers=True,
        backing=Backing("listed", RECORD, "reference"),
    ),
)
