"""The recorder's own log: unsigned lines in a hash chain, which signed checkpoints vouch for."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256
from itertools import groupby
from operator import itemgetter

from receipt_audit.core import instants, limits
from receipt_audit.core.facts import Case, Fact, Link, Signature
from receipt_audit.core.format import ChainKind, Profile
from receipt_audit.core.joins import CONFIRMED, Answer, Context, Join, Party
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import label
from receipt_audit.crypto import canonical
from receipt_audit.crypto.signatures import ED25519, verifier
from receipt_audit.formats.pipelock import go_json, layouts, receipt, signing
from receipt_audit.formats.pipelock.codes import NAME, PipelockCode
from receipt_audit.formats.pipelock.sessions import GENESIS
from receipt_audit.schemas.codes import SIGNATURE, Code
from receipt_audit.schemas.findings import Finding
from receipt_audit.trust.policy import Policy

#: A line that holds a receipt, and any other line.
RECEIPT_LINE, KIND = "pipelock-receipt-line", "pipelock-recorder"
RECORDER_CHAIN = ChainKind(KIND, first=0)

_RULE = "Pipelock recorder"
_MARKS = frozenset(("v", "seq", "ts", "session_id", "type", "detail"))
#: By version, the texts that the hash covers between `seq` and `detail`.
_TEXTS = {
    1: ("ts", "session_id", "trace_id", "type", "transport", "summary"),
    2: ("ts", "session_id", "trace_id", "type", "event_kind", "transport", "summary"),
    3: ("ts", "session_id", "chain_kind", "writer_instance_id", "trace_id", "type", "event_kind", "transport", "summary"),
}  # fmt: skip
_COVERED = {
    version: frozenset((*names, "v", "seq", "detail", "raw_ref", "prev_hash", "hash"))
    for version, names in _TEXTS.items()
}
_INTACT = (Code.DIGEST_MATCHES(field="/hash", rule=_RULE),)
_ALTERED = (PipelockCode.RECORDER_LINE_ALTERED(field="/hash", rule=_RULE),)
_ENDORSED = PipelockCode.CHECKPOINT_KEY_ENDORSED(rule=_RULE)


def _is_line(document: Json) -> bool:
    return "prev_hash" in document and document.keys() >= _MARKS


def _is_receipt_line(document: Json) -> bool:
    return "prev_hash" in document and _is_line(document) and receipt.holds_one(document)


def _examine(line: Json, _: Policy, text: bytes = b"") -> Fact:
    held = receipt.held_by(line)
    kind = KIND if held is None else RECEIPT_LINE
    version, sequence = go_json.count(line, "v"), go_json.count(line, "seq")
    if version is not None and version > max(_TEXTS):
        later = Code.VERSION_UNSUPPORTED(
            f"Recorder version {version} is not supported.", field="/v"
        )
        return Fact(Case(kind, (later,)))
    fact = Fact(Case(kind, _ALTERED), receipt.id_of(held) if held else None)
    if not version or sequence is None:
        return fact
    try:
        intact = _is_intact(line, version, text)
    except (TypeError, ValueError):  # A member that must be text is not, or cannot be encoded.
        return fact
    if fact.id is None:
        fact.values["event_id"] = label(f"{line['session_id']}/{sequence}/{line['ts']}")
    if not intact:
        fact.signed_sha256 = sha256(canonical.ecmascript(line)).hexdigest()
        return fact

    fact.case, fact.signed_sha256 = Case(kind, _INTACT), line["hash"]
    fact.signed_at = instants.parse(line["ts"])
    if not _COVERED[version].issuperset(line):
        others = {name: line[name] for name in line.keys() - _COVERED[version]}
        fact.values["unsigned"] = sha256(canonical.ecmascript(others)).hexdigest()
    previous = None if line["prev_hash"] == GENESIS else label(line["prev_hash"])
    fact.links = (Link(KIND, previous, {"line": line["hash"]}, sequence=sequence, unsigned=True),)
    detail = line["detail"] if type(line["detail"]) is dict else {}
    if line["type"] == "checkpoint" and held is None:
        _checkpoint(fact, line, detail)
    elif line["type"] == "transcript_root" and (head := label(detail.get("root_hash"))):
        final = go_json.count(detail, "final_seq")
        fact.links += (Link(NAME, head, sequence=final, checkpoint=True, unsigned=True),)
    return fact


def _is_intact(line: Json, version: int, text: bytes) -> bool:
    before = "\0".join([f"{version}\0{line['seq']}", *[line.get(n, "") for n in _TEXTS[version]]])
    after = "\0".join((line.get("raw_ref", ""), line["prev_hash"]))
    for detail in _spellings(line, text):
        preimage = b"\0".join((before.encode(), detail, after.encode()))
        if sha256(preimage).hexdigest() == line.get("hash"):
            return True
    return False


def _spellings(line: Json, text: bytes) -> Iterator[bytes]:
    """The hash covers `detail` as the recorder wrote it, which a copy may have spelt otherwise."""
    detail = line["detail"]
    yield go_json.dumps(detail)
    if written := go_json.raw(text, "detail"):
        yield written
    if type(detail) is str:
        yield detail.encode()
    if layout := layouts.DETAILS.get(line["type"]):
        yield go_json.dumps(layout.arranged(detail, []))


def _checkpoint(fact: Fact, line: Json, detail: Json) -> None:
    """It signs the hash of the line before it, and names no key."""
    value = signing.from_hex(detail.get("signature"), 64)
    if not detail.get("signature"):
        fact.case = Case(KIND, (*_INTACT, PipelockCode.CHECKPOINT_UNSIGNED()))
    elif value is None:
        fact.case = Case(KIND, (Code.SIGNATURE_INVALID(field="/detail/signature", rule=_RULE),))
    else:
        fact.case = Case(KIND, _INTACT, (Signature(None, ED25519, sealed=True),))
        fact.seals = ((value, line["prev_hash"].encode()),)
        fact.values["recorder"] = label(line["session_id"])
        fact.values["valid_until"] = fact.signed_at  # It meets later receipts only for their key.
        fact.values["signer"] = label(f"{value.hex()} {line['prev_hash']}")


def _beside_receipt(parties: list[Party], _: Context) -> Iterator[Answer]:
    """A line that holds a valid receipt is owed from then on, so rehashing the log will show.

    Anyone can wrap a copy of a receipt in one more line, which must not become owed too.
    """
    valid = [party for party in parties if party.integrity == "valid"]
    if receipts := {party.digest for party in valid if party.kind == NAME}:
        lines = [party for party in valid if party.kind != NAME]
        said = CONFIRMED if len({line.digest for line in lines}) <= len(receipts) else ()
        yield from (Answer(line.ref, said) for line in lines)


def _under_rotated_key(parties: list[Party], _: Context) -> Iterator[Answer]:
    """After an endorsed rotation, checkpoints are signed by a key that no key file need have."""
    valid = (party for party in parties if party.kind == NAME and party.integrity == "valid")
    shown = sorted({(party.signed_at or 0, party.value or "") for party in valid})
    rotations = [next(run) for _key, run in groupby(shown, itemgetter(1))]
    for party in parties:
        if party.kind == KIND and party.issuer is None and party.signed_at is not None:
            value, message = (party.value or "").split(" ", 1)
            earlier = bisect_right(rotations, party.signed_at, key=lambda rotation: rotation[0])
            # Several proxies may give their sessions one name. What preceded the first may have expired.
            keys = rotations[max(0, earlier - limits.EVIDENCE_PER_KEY) : earlier or 1]
            checks = (verifier(ED25519, bytes.fromhex(key)) for _time, key in reversed(keys))
            if any(check(bytes.fromhex(value), message.encode()) for check in checks):
                yield Answer(party.ref, (_ENDORSED, *CONFIRMED))


def _amend(findings: list[Finding]) -> list[Finding]:
    # A recorder never closes its chain. The `chains` table says so once, and no line need.
    findings = [finding for finding in findings if finding.code != Code.CHAIN_OPEN.name]
    if _ENDORSED not in findings:
        return findings
    return [f for f in findings if f.check != SIGNATURE.name or f.result == "pass"]


LINE = Profile(
    KIND,
    _is_line,
    _examine,
    examine_written=_examine,
    title="Recorder line",
    evidence=True,
    standing=True,
    signed=False,
    amend=_amend,
)
PROFILES = (LINE, replace(LINE, name=RECEIPT_LINE, recognises=_is_receipt_line, additional=True))
JOINS = (
    Join("pipelock lines", "id", (NAME,), (RECEIPT_LINE,), (_beside_receipt,), across_issuers=True),
    Join(
        "pipelock checkpoints",
        "recorder",
        (NAME,),
        (KIND,),
        (_under_rotated_key,),
        value="signer",
        across_issuers=True,
    ),
)
