"""The two payloads of x402's offer and receipt extension, and their EIP-712 form."""

from typing import Annotated, ClassVar

import msgspec

from receipt_audit.crypto.hashes import keccak

RECEIPT, OFFER = "x402", "x402-offer"

Text = Annotated[str, msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]
#: Unix seconds, up to the year 9999.
LAST_SECOND = 253_402_300_799
Seconds = Annotated[int, msgspec.Meta(ge=0, le=LAST_SECOND)]


class Receipt(msgspec.Struct, rename="camel", gc=False):
    """The fields are in the order of the EIP-712 type, here and in an offer."""

    kind: ClassVar[str] = RECEIPT
    version: Count
    network: Text
    resource_url: Text
    payer: Text
    issued_at: Seconds
    transaction: str | None = None


class Offer(msgspec.Struct, rename="camel", gc=False):
    kind: ClassVar[str] = OFFER
    version: Count
    resource_url: Text
    scheme: Text
    network: Text
    asset: Text
    pay_to: Text
    amount: Text
    valid_until: Count | None = None


def _domain(name: bytes) -> bytes:
    """The chain id is always 1, whatever the network of the payment."""
    kind = keccak(b"EIP712Domain(string name,string version,uint256 chainId)")
    return b"\x19\x01" + keccak(kind + keccak(name) + keccak(b"1") + (1).to_bytes(32))


_RECEIPT_DOMAIN, _OFFER_DOMAIN = _domain(b"x402 receipt"), _domain(b"x402 offer")
_RECEIPT_TYPE = keccak(
    b"Receipt(uint256 version,string network,string resourceUrl,string payer,"
    b"uint256 issuedAt,string transaction)"
)
_OFFER_TYPE = keccak(
    b"Offer(uint256 version,string resourceUrl,string scheme,string network,string asset,"
    b"string payTo,string amount,uint256 validUntil)"
)


def typed_message(payload: Receipt | Offer) -> bytes:
    """Return the bytes whose Keccak-256 is signed. Raises UnicodeEncodeError on a lone surrogate."""
    is_receipt = isinstance(payload, Receipt)
    domain, kind = (_RECEIPT_DOMAIN, _RECEIPT_TYPE) if is_receipt else (_OFFER_DOMAIN, _OFFER_TYPE)
    unused = keccak(b"") if is_receipt else bytes(32)
    words = [
        unused
        if field is None
        else keccak(field.encode())
        if type(field) is str
        else field.to_bytes(32)
        for field in msgspec.structs.astuple(payload)
    ]
    return domain + keccak(kind + b"".join(words))
