"""The `pipelock` profile: a receipt of either kind, alone or in a line of the recorder."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from receipt_audit.core import strict_json
from receipt_audit.core.facts import Case, Fact, Link
from receipt_audit.core.format import Profile, broken
from receipt_audit.core.joins import Answer, Context, Join, Party
from receipt_audit.core.store import single_use
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import label
from receipt_audit.crypto.canonical import NoCanonicalFormError
from receipt_audit.formats.pipelock import action_receipt, evidence_receipt
from receipt_audit.formats.pipelock.codes import NAME
from receipt_audit.schemas.codes import Code
from receipt_audit.trust.policy import Policy

_SIGNER_EVERY = 256
_LINE_TYPES = ("action_receipt", "evidence_receipt")
#: One action leaves several receipts under its id, such as its intent and its outcome. So the
#: store's own finding is dropped, and `STEPS` makes it where they also record the same step.
_SHARED_ID = Code.RECEIPT_ID_CONFLICT()


def held_by(line: Json) -> Json | None:
    """Return the receipt in a recorder line: empty if the line should hold one and does not."""
    detail, declared = line["detail"], line.get("type") in _LINE_TYPES
    if declared and type(detail) is str:
        try:
            detail = strict_json.parse(detail.encode(errors="surrogatepass"))[0]
        except strict_json.RefusedError:
            return {}
    return detail if _is_bare(detail) else {} if declared else None


def holds_one(line: Json) -> bool:
    """The shape counts too, as the line's type is unsigned and must not hide a receipt."""
    return line.get("type") in _LINE_TYPES or _is_bare(line["detail"])


def id_of(receipt: Json) -> str | None:
    if receipt.get("record_type") == evidence_receipt.RECORD_TYPE:
        return label(receipt.get("event_id"))
    record = receipt.get("action_record")
    return label(record.get("action_id")) if type(record) is dict else None


def _is_bare(value: Any) -> bool:
    return type(value) is dict and (
        ("action_record" in value and ("signer_key" in value or "signature" in value))
        or value.get("record_type") == evidence_receipt.RECORD_TYPE
    )


def _recognises(document: Json) -> bool:
    if ("action_record" in document or "record_type" in document) and _is_bare(document):
        return True
    return "detail" in document and "seq" in document and holds_one(document)


def _examine(document: Json, _: Policy, text: bytes = b"") -> Fact:
    receipt = document if _is_bare(document) else held_by(document)
    if not receipt:
        return Fact(Case(NAME, (broken("The line's detail is no receipt.", "/detail"),)))
    try:
        if receipt.get("record_type") == evidence_receipt.RECORD_TYPE:
            fact = evidence_receipt.examine(receipt)
        else:
            fact = action_receipt.examine(receipt, text, () if receipt is document else ("detail",))
    except NoCanonicalFormError as error:
        return Fact(Case(NAME, (Code.CANONICAL_IMPOSSIBLE(str(error)),)), id_of(receipt))
    if receipt is not document and fact.links and _shows_signer(fact.links[0]):
        fact.values["recorder"] = label(document.get("session_id"))
        fact.values["signer"] = receipt["signer_key"]
    return fact


def _shows_signer(link: Link) -> bool:
    """Checkpoints learn their key from the first receipt under it, or from others once that expires."""
    regular = link.end is not None or (link.sequence or 0) % _SIGNER_EVERY == 0
    return link.kind == NAME and (link.restarts or regular)


def _same_step(parties: list[Party], context: Context) -> Iterator[Answer]:
    steps = defaultdict(list)
    for party in parties:
        steps[party.value].append(party)
    for rivals in steps.values():
        if len(rivals) > 1:
            yield from single_use(Code.RECEIPT_ID_CONFLICT, rivals, context)


STEPS = Join("pipelock steps", "id", (NAME,), (), (_same_step,), value="action_step")
RECEIPT = Profile(
    NAME,
    _recognises,
    _examine,
    examine_written=_examine,
    precedence=60,
    amend=lambda findings: [finding for finding in findings if finding != _SHARED_ID],
    title="Proxy decision",
    caveat="A Pipelock receipt shows what the proxy decided. Traffic that went around the proxy leaves none.",
)
