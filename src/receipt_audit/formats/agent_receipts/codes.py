"""The checks and finding codes that only Agent Receipts has."""

from receipt_audit.schemas.codes import (
    ASK_ISSUER,
    CHAIN,
    STORE,
    WRONG_EVIDENCE,
    Check,
    Codes,
    Meaning,
)

PARAMETERS = Check("binding", "parameters", "SHA-256 of the parameters in RFC 8785")
RESPONSE = Check("binding", "response", "SHA-256 of the redacted response in RFC 8785")
DELEGATION = Check("authority", "delegator", "the delegator issued the parent receipt", True)


class AgentReceiptCode(Codes):
    # fmt: off
    ACTION_HASH_MATCHES = Meaning(PARAMETERS, "pass", "The supplied JSON has the hash that the receipt signs.")
    ACTION_HASH_MISMATCH = Meaning(PARAMETERS, "fail", "The supplied JSON does not have the hash that the receipt signs.", f"{WRONG_EVIDENCE} A response is hashed after redaction.", mended_by="ACTION_HASH_MATCHES")
    DELEGATOR_CONFIRMED = Meaning(DELEGATION, "pass", "The parent receipt is valid, is the delegator's, and has the same principal.")
    DELEGATOR_UNCONFIRMED = Meaning(DELEGATION, "unknown", "The store has no valid parent receipt for its delegation.", "Add the delegator's chain and key.", quiet=True)
    DELEGATOR_DIFFERS = Meaning(DELEGATION, "fail", "The parent receipt is of another chain, issuer or principal than the delegation says.", ASK_ISSUER, mended_by="DELEGATOR_CONFIRMED")
    CHAIN_ISSUER_CHANGED = Meaning(CHAIN, "fail", "It declares another issuer than the receipt before it in its chain.", ASK_ISSUER)
    ACTION_REPEATED = Meaning(STORE, "pass", "Note: another receipt of the chain has the same idempotency key, so one may be a retry.")
    ACTION_REVERSED = Meaning(STORE, "pass", "Note: a valid receipt says that it reverses this action.")
    ACTION_PENDING = Meaning(STORE, "pass", "Note: the chain's last receipt has a pending outcome, and no result follows.")
    # fmt: on
