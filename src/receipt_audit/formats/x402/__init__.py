"""The signed offers and receipts of the x402 payment protocol."""

from receipt_audit.core.format import Format
from receipt_audit.formats.x402.codes import X402Code
from receipt_audit.formats.x402.offers import OFFERS
from receipt_audit.formats.x402.receipt import PROFILES
from receipt_audit.trust.hosts import HostedIssuer

FORMAT = Format(
    "x402",
    facts_version=2,
    profiles=PROFILES,
    settings=HostedIssuer,
    codes=X402Code,
    joins=(OFFERS,),
)
