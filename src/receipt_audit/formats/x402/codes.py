"""The checks and finding codes that only x402 has."""

from receipt_audit.schemas.codes import Check, Codes, Meaning

HOST = Check("authority", "host", "x402 signer authorisation")
OFFERED = Check("binding", "offer", "an offer for the resource and network")


class X402Code(Codes):
    # fmt: off
    HOST_AUTHORISED = Meaning(HOST, "pass", "The key may sign for the host of the resource.")
    HOST_NOT_AUTHORISED = Meaning(HOST, "fail", "The key is trusted, but for another host than that of the resource.", "Ask both sellers. If the key does sign for that host, list it in the issuer's hosts.", mended_by="HOST_AUTHORISED")
    OFFER_FOUND = Meaning(OFFERED, "pass", "The same issuer signed an offer for this resource on this network.")
    # fmt: on
