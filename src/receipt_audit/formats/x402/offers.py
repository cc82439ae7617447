"""Pair receipts with offers. A receipt names none, so they meet by resource and network."""

from collections.abc import Iterator

from receipt_audit.core.joins import Answer, Context, Join, Party
from receipt_audit.formats.x402.codes import X402Code
from receipt_audit.formats.x402.payloads import OFFER, RECEIPT

_FOUND = (X402Code.OFFER_FOUND(),)


def _offers(parties: list[Party], _: Context) -> Iterator[Answer]:
    """The SDK also wants a receipt under an hour old. In an archive, age and expiry mean nothing."""
    valid = [party for party in parties if party.integrity == "valid"]
    offering, selling = ({p.issuer for p in valid if p.kind == kind} for kind in (OFFER, RECEIPT))
    for party in valid:
        if party.issuer in offering and party.issuer in selling:
            yield Answer(party.ref, _FOUND if party.kind == RECEIPT else ())


OFFERS = Join("x402 offers", "resource", (RECEIPT,), (OFFER,), (_offers,), packed=True)
