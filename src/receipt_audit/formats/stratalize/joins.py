"""Stratalize evidence: ACR leaves, retained outputs, and what others say of a synthesis."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import orjson
from msgspec.structs import replace

from receipt_audit.core import limits
from receipt_audit.core.joins import (
    CANDIDATE,
    CONFIRMED,
    CONFLICT,
    UNBACKED,
    Answer,
    Backing,
    Context,
    Join,
    Party,
    too_many,
    unusable,
)
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import printable, shown
from receipt_audit.crypto import canonical
from receipt_audit.formats.stratalize import codes as checks
from receipt_audit.formats.stratalize import trees as merkle
from receipt_audit.formats.stratalize.codes import StratalizeCode
from receipt_audit.formats.stratalize.evidence import LEAVES, OUTPUT, REPLY
from receipt_audit.formats.stratalize.receipts import REPEATED
from receipt_audit.formats.stratalize.settings import Settings
from receipt_audit.schemas.codes import Check, Code, alerts
from receipt_audit.schemas.findings import Finding, Findings

_TREES = {"steps": checks.STEP_ROOT, "scopes": checks.SCOPE_ROOT}
_UNKNOWN_ISSUER = Settings(name="", key_file="")
_AGREES, _DISAGREES = (StratalizeCode.SYNTHESIS_AGREES(),), (StratalizeCode.SYNTHESIS_DISAGREES(),)

_Compare = Callable[[Party, Party, Json, Settings], Findings]


def acr_leaves(parties: list[Party], context: Context) -> list[Answer]:
    if not (pieces := [party for party in parties if party.kind == LEAVES]):
        return []
    unbacked: dict[int, int] = {}
    for party in parties:
        if party.kind == UNBACKED:
            unbacked[party.ref] = unbacked.get(party.ref, 0) + int(party.value or 0)
    receipts = [party for party in parties if party.kind == "acr"]
    return _weigh(receipts, pieces, tuple(_TREES.values()), partial(_roots, unbacked), context)


def outputs(parties: list[Party], context: Context) -> list[Answer]:
    if not (pieces := [party for party in parties if party.kind in (OUTPUT, REPLY)]):
        return []
    receipts = [party for party in parties if party.kind == "gsr"]
    return _weigh(receipts, pieces, (checks.OUTPUT,), _output, context)


def proofs(parties: list[Party], _: Context) -> Iterator[Answer]:
    """Hold proofs against the valid GSR of their synthesis."""
    signed = _signed_outputs(parties)
    for party in parties:
        if party.kind == "synthesis-proof" and signed and party.value:
            yield Answer(party.ref, _AGREES if party.value in signed else _DISAGREES)


def replies(parties: list[Party], _: Context) -> Iterator[Answer]:
    """Hold what a server's reply repeats against the valid GSR of its synthesis."""
    signed = _signed_outputs(parties)
    bodies = {p.body for p in parties if p.kind == "gsr" and p.integrity == "valid" and p.body}
    gsrs = [orjson.loads(body) for body in sorted(bodies)[: limits.EVIDENCE_PER_KEY]]
    for party in (party for party in parties if party.kind == REPLY):
        body = orjson.loads(party.body or b"{}")
        stated, repeated = set(body.get("stated", ())), orjson.loads(body.get("repeated", "[]"))
        findings: Findings = _DISAGREES if signed and stated - signed else ()
        findings += min((tuple(_misquoted(repeated, gsr)) for gsr in gsrs), key=len, default=())
        yield Answer(party.ref, findings or (CONFIRMED if stated & signed else ()))


def _signed_outputs(parties: list[Party]) -> set[str | None]:
    return {p.value for p in parties if p.kind == "gsr" and p.integrity == "valid"} - {None}


def _misquoted(repeated: list[Any], signed: list[Any]) -> Iterator[Finding]:
    """A reply may leave members out. It may not change or add one."""
    for name, theirs, ours in zip(REPEATED, repeated, signed, strict=False):
        pairs = {"": (theirs, ours)}
        if type(theirs) is dict and type(ours) is dict:
            pairs = {f"/{member}": (value, ours.get(member)) for member, value in theirs.items()}
        for member, (quoted, original) in pairs.items():
            if quoted is not None and canonical.jcs(quoted) != canonical.jcs(original):
                detail = f"The reply has {shown(quoted)}, and the GSR signs {shown(original)}."
                yield StratalizeCode.REPLY_DISAGREES(
                    detail, field=printable(f"/receipt_{name}{member}")
                )
                break


def _weigh(
    receipts: list[Party],
    pieces: list[Party],
    checks: tuple[Check, ...],
    compare: _Compare,
    context: Context,
) -> list[Answer]:
    """Compare each receipt with each different piece. All count, so a mismatch is never hidden."""
    if not receipts:
        return []
    different = list({piece.body: piece for piece in pieces}.values())
    different.sort(key=lambda piece: piece.body or b"")
    crowded = [finding for check in checks if (finding := too_many(different, check)) is not None]
    bodies = [orjson.loads(piece.body or b"{}") for piece in ([] if crowded else different)]
    answers = []
    confirmed: set[bytes | None] = set()
    contradicted = {piece.body for piece in different} if crowded else set()
    weighed: dict[tuple[str, str | None], Findings] = {}
    for receipt in receipts:
        if receipt.integrity == "invalid" or receipt.digest is None:
            continue
        if (findings := weighed.get((receipt.digest, receipt.issuer))) is None:
            issuer = context.policy.settings_of(Settings).get(receipt.issuer or "", _UNKNOWN_ISSUER)
            results = {
                piece.body: compare(receipt, piece, body, issuer)
                if body.keys() - {"carrier"}
                else tuple(unusable(check, "The evidence is malformed.") for check in checks)
                for piece, body in zip(different, bodies, strict=False)
                if body.get("carrier", receipt.digest) == receipt.digest
            }
            if receipt.integrity == "valid":
                confirmed.update(body for body, result in results.items() if _fits(result))
            findings = (*crowded, *(finding for result in results.values() for finding in result))
            if len(results) > 1:
                findings = _reconciled(findings, results, contradicted)
            weighed[receipt.digest, receipt.issuer] = findings
        if findings:
            answers.append(Answer(receipt.ref, findings))
    for piece in pieces:
        conflicts = piece.body in contradicted and piece.integrity == "valid"
        fits = piece.body in confirmed and piece.kind != REPLY
        answers.append(Answer(piece.ref, CONFLICT if conflicts else CONFIRMED if fits else ()))
    return answers


def _fits(findings: Findings) -> bool:
    return any(f.result == "pass" for f in findings) and not any(map(alerts, findings))


def _reconciled(
    findings: Findings, results: dict[bytes | None, Findings], contradicted: set[bytes | None]
) -> Findings:
    """Settle what several pieces say of one receipt, and note those that contradict the others."""
    # Inner nodes offered as leaves give the same root, and betray themselves by their number.
    if len({f.detail for f in findings if f.code == StratalizeCode.ROOT_MATCHES.name}) > 1:
        contradicted.update(results)
        why = "Different numbers of leaves are offered for this receipt."
        return (*findings, *(unusable(check, why) for check in _TREES.values()))
    contradicted.update(body for body, result in results.items() if any(map(alerts, result)))
    decided = {finding.check for finding in findings if finding.result != "unknown"}
    return tuple(
        f for f in findings if f.code != Code.NOTHING_TO_COMPARE.name or f.check not in decided
    )


def _rule(setting: str, name: str, pinned: str | None) -> str:
    return f'{"" if pinned else CANDIDATE}{setting} = "{name}"'


@cache
def _output_matches(name: str, pinned: str | None) -> Findings:
    return (
        StratalizeCode.OUTPUT_MATCHES(
            field="/synthesis/output_hash", rule=_rule("output_hash", name, pinned)
        ),
    )


def _output(receipt: Party, piece: Party, body: Json, issuer: Settings) -> Findings:
    hashes, pinned = body.get("hashes", {}), issuer.output_hash
    for name, digest in hashes.items():
        if digest == receipt.value and pinned in (None, name):
            if name == "jcs-data" and pinned is None and "beside" in body:
                detail = f"Only its data hashes to the signed output_hash. Nothing covers {body['beside']}."
                return (
                    StratalizeCode.OUTPUT_PARTLY_COVERED(
                        detail, rule=_rule("output_hash", name, pinned)
                    ),
                )
            return _output_matches(name, pinned)
    if piece.kind == REPLY and (pinned != "text" or not hashes):
        return ()  # A reply's brief_text need not be what output_hash covers.
    if receipt.value is None:
        return (
            Code.NOTHING_TO_COMPARE("The receipt has no output_hash in hex.", check=checks.OUTPUT),
        )
    if pinned is None:
        return (StratalizeCode.CONSTRUCTION_UNMATCHED(check=checks.OUTPUT),)
    rule = _rule("output_hash", pinned, pinned)
    if pinned not in hashes:
        detail = "output_hash covers the exact text, and only the parsed body was kept."
        return (Code.NOTHING_TO_COMPARE(detail, rule=rule, check=checks.OUTPUT),)
    detail = f"The output gives {hashes[pinned] or 'no such hash'}, and the receipt signs {receipt.value}."
    return (StratalizeCode.OUTPUT_MISMATCH(detail, field="/synthesis/output_hash", rule=rule),)


def steps_are_signed(receipt: Party, piece: Party, context: Context) -> bool:
    """Tell whether a piece lists the very steps that an ACR commits to."""
    issuer = context.policy.settings_of(Settings).get(receipt.issuer or "", _UNKNOWN_ISSUER)
    body, piece = orjson.loads(piece.body or b"{}"), replace(piece, value=None)
    return body.get("steps") is not None and any(
        finding.check == checks.STEP_ROOT.name and finding.result == "pass"
        for finding in _roots({}, receipt, piece, body, issuer)
    )


def _roots(
    unbacked: dict[int, int], receipt: Party, piece: Party, body: Json, issuer: Settings
) -> Findings:
    signed = orjson.loads(receipt.body or b"{}")
    offered = merkle.Trees(body, piece.value)
    trees, pinned = offered.leaves, issuer.acr_tree
    if len({len(leaves) for leaves in trees.values()}) > 1:
        # A,B,C and A,B,C,C share a `duplicate` root, so the other tree must vouch for the number.
        detail = f"{len(trees['steps']):,} steps come with {len(trees['scopes']):,} scope steps."
        belied = any(bool(trees[tree]) == (signed[tree] == merkle.EMPTY_ROOT) for tree in trees)
        code = StratalizeCode.ROOT_MISMATCH if pinned or belied else Code.EVIDENCE_UNUSABLE
        return tuple(code(detail, check=check) for check in _TREES.values())
    matched = offered.matched(signed, pinned)
    findings = []
    for tree, leaves in trees.items():
        check, name = _TREES[tree], matched.get(tree)
        if name is None:
            findings.append(_root_unmatched(offered, tree, signed[tree], pinned))
        elif len(leaves) == 1 and ("steps" not in matched or piece.ref in unbacked):
            findings.append(StratalizeCode.LONE_LEAF_UNBACKED(check=check))
        elif "duplicate" in name and all(map(_may_be_padded, trees.values())):
            findings.append(
                unusable(check, "The last leaves repeat, so fewer steps give the same root.")
            )
        else:
            findings.append(_root_matches(check, len(leaves), name, pinned))
    if "steps" in matched and (count := unbacked.get(piece.ref)):
        detail = f"{count:,} of {len(trees['steps']):,} steps have no valid GSR."
        findings.append(StratalizeCode.STEP_WITHOUT_GSR(detail))
    return tuple(findings)


def _may_be_padded(leaves: list[str]) -> bool:
    size = 1
    while 2 * size < len(leaves) and len(leaves) % (2 * size) == 0:
        if leaves[-size:] == leaves[-2 * size : -size]:
            return True
        size *= 2
    return False


@cache
def _root_matches(check: Check, count: int, name: str, pinned: str | None) -> Finding:
    rule = _rule("acr_tree", name, pinned) if count > 1 or pinned else "acr_tree: any construction"
    leaves = f"{count:,} leaves give" if count != 1 else "1 leaf gives"
    return StratalizeCode.ROOT_MATCHES(f"{leaves} the signed root.", rule=rule, check=check)


def _root_unmatched(
    offered: merkle.Trees, tree: str, signed: str | None, pinned: str | None
) -> Finding:
    check, leaves = _TREES[tree], offered.leaves[tree]
    if signed is None:
        return unusable(check, "The receipt has no such root in hex.")
    if not leaves or signed == merkle.EMPTY_ROOT:
        detail = f"{len(leaves):,} leaves were supplied, and the signed root is {'' if leaves else 'not '}the empty one."
        return StratalizeCode.ROOT_MISMATCH(detail, rule="ACR-JCS-1 empty tree", check=check)
    if pinned is None:
        return StratalizeCode.CONSTRUCTION_UNMATCHED(
            f"No construction gives the signed root from {len(leaves):,} leaves.", check=check
        )
    detail = (
        f"{len(leaves):,} leaves give {offered.root(tree, pinned)}, and the receipt signs {signed}."
    )
    return StratalizeCode.ROOT_MISMATCH(detail, rule=_rule("acr_tree", pinned, pinned), check=check)


ACR_ROOTS = Join(
    "acr roots",
    "id",
    ("acr",),
    (LEAVES,),
    (acr_leaves,),
    value="roots",
    bodies=("acr", LEAVES),
    backing=Backing("steps", "gsr", "output_hash"),
)
_of_gsrs = partial(Join, receipts=("gsr",), value="output_hash", bodies=(OUTPUT, REPLY))
JOINS = (
    ACR_ROOTS,
    _of_gsrs("outputs by receipt", "id", evidence=(OUTPUT,), rules=(outputs,)),
    _of_gsrs("outputs by synthesis", "event_id", evidence=(OUTPUT, REPLY), rules=(outputs,)),
    _of_gsrs("proofs", "event_id", evidence=("synthesis-proof",), rules=(proofs,)),
    Join(
        "replies",
        "event_id",
        ("gsr", "synthesis-proof"),  # Beside a proof alone, a reply is no orphan.
        (REPLY,),
        (replies,),
        value="output_hash",
        bodies=("gsr", REPLY),
    ),
)
