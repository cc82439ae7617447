"""The checks and finding codes that only Acta has."""

from receipt_audit.schemas.codes import (
    ASK_ISSUER,
    CHAIN,
    KEY,
    SCHEMA,
    WRONG_EVIDENCE,
    Check,
    Codes,
    Meaning,
)

NAME = "acta"
DRAFT = "draft-farley-acta-signed-receipts-04"

LINK = Check("chain", "link", f"{DRAFT} section 6.7")
DISCLOSED_FIELDS = Check("binding", "disclosure", f"{DRAFT} section 6.5")


class ActaCode(Codes):
    # fmt: off
    DRAFT_DEPARTURE = Meaning(SCHEMA, "pass", "Note: the receipt departs from the Acta draft in a way that a known issuer does.")
    KEY_CARRIED = Meaning(KEY, "pass", "The receipt gives its own key. That earns no trust, and it must be the key that signed.")
    CARRIED_KEY_DIFFERS = Meaning(KEY, "fail", "The key that the receipt gives is not the trusted key.", "Treat it as forged, and tell the holder of the trusted key.")
    LINK_DIALECT = Meaning(CHAIN, "pass", "Note: the link holds by an issuer's own rule, and not by the Acta draft's.")
    LINK_MALFORMED = Meaning(LINK, "fail", "previousReceiptHash is a link in no known dialect.", ASK_ISSUER)
    LINK_UNSUPPORTED = Meaning(LINK, "unknown", "previousReceiptHash names another hash than SHA-256.", "Upgrade the verifier.")
    LINK_UNSIGNED = Meaning(LINK, "unknown", "The receipt's link lies outside its signed payload, so it shows nothing.", "Nothing to do: only the issuer can sign the link.", quiet=True)
    SIGNING_FAILED = Meaning(SCHEMA, "pass", "Note: the gateway made a decision and could not sign it. This unsigned line holds its place in the chain.")
    DISCLOSURE_MATCHES = Meaning(DISCLOSED_FIELDS, "pass", "The disclosed fields lead to the receipt's committed root.")
    DISCLOSURE_MISMATCH = Meaning(DISCLOSED_FIELDS, "fail", "A field that is disclosed for this receipt does not lead to its committed root.", WRONG_EVIDENCE, mended_by="DISCLOSURE_MATCHES")
    # fmt: on
