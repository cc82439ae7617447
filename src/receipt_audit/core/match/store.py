"""Checks among receipts: one id, nonce or payment on different content, and outcome witnesses."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import orjson

from receipt_audit.core.match.parties import OUTCOME_WITNESS, RANK, Answer, Context, Party
from receipt_audit.core.profiles import PROFILES, RECEIPT_PROFILES
from receipt_audit.core.text import printable
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Code

_COPY = Code.RECEIPT_COPY()
_COPY_TIME = Code.COPY_TIME_DIFFERS()
_CONFLICT = Code.RECEIPT_ID_CONFLICT()


def same_id(parties: list[Party], _: Context) -> Iterator[Answer]:
    by_profile = defaultdict(list)
    for party in parties:
        if party.kind in RECEIPT_PROFILES and party.digest is not None:
            by_profile[party.kind].append(party)
    for kind, receipts in by_profile.items():
        if len(receipts) > 1:
            yield from _namesakes(receipts, repeats=PROFILES[kind].repeats)


def _namesakes(receipts: list[Party], *, repeats: bool) -> Iterator[Answer]:
    copies = Counter(receipt.digest for receipt in receipts)
    rank: dict[str | None, int] = defaultdict(int)
    times = defaultdict(set)
    for receipt in receipts:
        rank[receipt.digest] = max(rank[receipt.digest], RANK[receipt.integrity])
        if receipt.integrity != "invalid":
            times[receipt.digest].add(receipt.signed_at)
    contents_by_rank = Counter(rank.values())
    for receipt in receipts:
        findings = [_COPY] if copies[receipt.digest] > 1 else []
        if len(times[receipt.digest]) > 1 and not repeats:
            findings.append(_COPY_TIME)
        # Only a rival that is trusted as much counts, so a forgery cannot taint the genuine one.
        if sum(n for other, n in contents_by_rank.items() if other >= rank[receipt.digest]) > 1:
            findings.append(_CONFLICT)
        if findings:
            yield Answer(receipt.ref, tuple(findings))


def single_use(parties: list[Party], _: Context) -> Iterator[Answer]:
    for kind, code in (("oati", Code.NONCE_REUSED), ("gsr", Code.PAYMENT_REUSED)):
        valid = [party for party in parties if party.kind == kind and party.integrity == "valid"]
        if (count := len({party.digest for party in valid})) > 1:
            findings = (code(f"{code.value.explanation} {count:,} receipts share it."),)
            yield from (Answer(party.ref, findings) for party in valid)


def outcomes(parties: list[Party], _: Context) -> Iterator[Answer]:
    sources = {}
    for body in sorted(party.body or b"" for party in parties if party.kind == OUTCOME_WITNESS):
        status, source = orjson.loads(body)
        sources[status] = source
    if not sources:
        return
    by_status = {"confirmed": Code.OUTCOME_CONFIRMED, "failed": Code.OUTCOME_FAILED}
    findings = tuple(
        by_status[s](printable(f"{s.capitalize()}, says {source}."))
        for s, source in sources.items()
    )
    for party in parties:
        if party.kind in RECEIPT_PROFILES and codes.OUTCOME in PROFILES[party.kind].awaits:
            yield Answer(party.ref, findings)
