"""The finding codes that formats share, each with its explanation. A released code keeps its name."""

from enum import Enum
from typing import NamedTuple

from receipt_audit.schemas.findings import Finding, Result


class Check(NamedTuple):
    """A check, the claim that it speaks to, and the rule that its findings cite by default."""

    claim: str
    name: str
    rule: str
    #: Its result rests on other receipts, so a package of a few cannot show it.
    across_store: bool = False


class Meaning(NamedTuple):
    check: Check
    result: Result
    explanation: str
    advice: str = ""
    #: Something is merely absent, so the finding leaves the exit code alone.
    quiet: bool = False
    #: Summaries pass over it: that its claim is unknown already says as much.
    routine: bool = False
    #: Once found on a record that verified, a failure stays open whatever becomes of its evidence.
    #: It ends with a waiver, or with a finding of this code...
    mended_by: str | None = None
    #: ...unless it lapses with its cause, as when that cause is a planted record.
    lapses: bool = False
    #: It tells of another record that is absent, or that no run would miss. If that record was once
    #: there and owed, the history decides whether it went too early. See `Standing.lacks`.
    absence: bool = False
    #: The finding that stands in its place where the rest of the store is at hand.
    instead_of: str | None = None


PARSE = Check("integrity", "parse", "strict JSON within the stated limits")
SCHEMA = Check("integrity", "schema", "the format's published layout")
KEY = Check("integrity", "key", "keys come only from the trust policy")
KEY_STATUS = Check("integrity", "key_status", "key history")
CANONICAL = Check("integrity", "canonical", "RFC 8785")
SIGNATURE = Check("integrity", "signature", "signature over the canonical form")
DIGEST = Check("integrity", "digest", "SHA-256 of the canonical form")
PROOF = Check("integrity", "proof", "a proof needs its leaf recomputed and its root witnessed")
ANCHOR = Check("anchor", "anchor", "witnesses come only from the trust policy")
OUTCOME = Check("outcome", "outcome", "witnesses come only from the trust policy")
CHAIN = Check("chain", "chain", "each member links to the one before it", True)
EVIDENCE = Check("store", "evidence", "evidence must be well formed and belong to a receipt", True)
STORE = Check("store", "store", "consistency across the store", True)
HISTORY = Check("store", "history", "comparison with earlier runs", True)
SCOPE = Check("store", "scope", "all in scope is audited", True)

ALTERED = (
    "Treat it as altered: restore it from a backup or from the issuer, and find out who changed it."
)
MEND_EXPORT = "Restore the record from its source, and check the tool that wrote the archive."
ASK_ISSUER = "Ask the issuer to explain it."
_SUPPLY = "Add it to the audited paths if it was kept."
WRONG_EVIDENCE = "Find out whether the evidence was altered or belongs to another receipt."
BREACH = "Raise it with the owner of the mandate and of the gateway that allowed the action."
_FIND = "Look for the missing records, and add them to the audited paths."
_WITNESS = (
    "Collect witnesses with `receipt-audit witness`, name the file in the policy, and backfill."
)


#: Every code of every loaded format, by name.
MEANINGS: dict[str, Meaning] = {}


class Codes(Enum):
    """A family of codes. Call a member to make a finding: `Code.KEY_UNKNOWN("No file has abc.")`."""

    value: Meaning

    def __init_subclass__(cls) -> None:
        for name, code in cls.__members__.items():
            if code.name != name or MEANINGS.setdefault(name, code.value) != code.value:
                raise TypeError(f"the code {name} is declared twice")

    def __call__(
        self,
        detail: str | None = None,
        *,
        field: str | None = None,
        rule: str | None = None,
        check: Check | None = None,
    ) -> Finding:
        meaning = self.value
        claim, name, default_rule, _ = check or meaning.check
        detail = detail or meaning.explanation
        return Finding(claim, name, meaning.result, self.name, detail, field, rule or default_rule)


class Code(Codes):
    # fmt: off
    RECORD_NOT_JSON = Meaning(PARSE, "fail", "The record is not JSON.", MEND_EXPORT)
    RECORD_NOT_UTF8 = Meaning(PARSE, "fail", "The record is not UTF-8 text.", MEND_EXPORT)
    RECORD_DUPLICATE_MEMBER = Meaning(PARSE, "fail", "An object names one member twice, so readers can disagree about its value.", ALTERED)
    RECORD_NUMBER_NOT_FINITE = Meaning(PARSE, "fail", "The record holds a number that is not a finite binary64.", MEND_EXPORT)
    RECORD_TOO_LARGE = Meaning(PARSE, "unknown", "The record is larger than 16 MiB and was not parsed.", "Check that the archive has one record to a line.")
    RECORD_TOO_DEEP = Meaning(PARSE, "unknown", "The record nests more than 128 levels deep and was not parsed.", "Look at the record: no receipt format needs this depth.")
    RECORD_UNRECOGNISED = Meaning(PARSE, "unknown", "The record is JSON, but no receipt or evidence that this verifier knows.", "If the file is a log, say so with --log. Otherwise leave it out with --exclude.")
    RECORD_REBUILT = Meaning(PARSE, "unknown", "The receipt was rebuilt from typed columns and does not verify. Such columns lose the difference between absent and null.", "Export the receipt as JSON text.")
    FACTS_STALE = Meaning(PARSE, "unknown", "The record was read by another verifier version or with other settings, and its archive could not be read again.", "Bring the archive back and backfill again.")
    DIGITS_UNSIGNED = Meaning(PARSE, "pass", "Note: an integer has digits that binary64 drops, so those digits are not signed.")
    MEMBERS_UNSIGNED = Meaning(SCHEMA, "pass", "Note: the receipt carries members that its signature does not cover.")

    SCHEMA_VALID = Meaning(SCHEMA, "pass", "The receipt has the layout of its format.")
    SCHEMA_INVALID = Meaning(SCHEMA, "fail", "The receipt breaks the layout of its format.", ALTERED)
    VERSION_UNSUPPORTED = Meaning(SCHEMA, "unknown", "The receipt declares a version or profile that this verifier does not support.", "Upgrade the verifier, or ask the issuer for the specification.")
    CRITICAL_FIELD_UNSUPPORTED = Meaning(SCHEMA, "unknown", "The receipt carries a member that the policy calls critical and this verifier does not interpret.", "Review that member by other means.")
    LIMIT_EXCEEDED = Meaning(SCHEMA, "fail", "The receipt is past a size limit of its own standard.", ASK_ISSUER)
    PROOF_MALFORMED = Meaning(SCHEMA, "fail", "The proof has the wrong shape, algorithm or times.", ALTERED)
    DATED_IN_FUTURE = Meaning(SCHEMA, "unknown", "The receipt is dated after the time of this audit.", "Check this machine's clock, then the issuer's.")
    UNSIGNED = Meaning(SCHEMA, "unknown", "The object says that it is unsigned, or carries no signature.", "Ask the issuer for a signed copy.")

    KEY_TRUSTED = Meaning(KEY, "pass", "The signing key is in the trust policy.")
    KEY_ADOPTED = Meaning(KEY, "pass", "A trusted key handed the rest of this chain over to the signing key.")
    KEY_UNKNOWN = Meaning(KEY, "unknown", "The signing key is in no key file of the trust policy.", "Get the issuer's key document through a channel that you trust, add it, and backfill.")
    KEY_WEAK = Meaning(KEY, "fail", "The Ed25519 key is weak, so anyone could have made the signature.", "Take the key out of the key file and tell the issuer.")
    KEY_RECORD_DEFECTIVE = Meaning(KEY, "unknown", "The key's record in its key document is defective or of an unsupported kind.", "Get a corrected key document and backfill.")
    KEY_ALGORITHM_MISMATCH = Meaning(KEY, "fail", "The receipt declares another algorithm than its key has.", ALTERED)
    ALGORITHM_NOT_ALLOWED = Meaning(KEY, "fail", "The algorithm is not on the policy's allow-list.", "Add the algorithm to the policy if you accept it.")
    SIGNER_MATCHES = Meaning(KEY, "pass", "The key may sign for the declared issuer.")
    SIGNER_MISMATCH = Meaning(KEY, "fail", "The declared issuer is neither the key's controller nor its issuer.", "Treat it as forged, and tell the holder of the key.")

    KEY_IN_FORCE = Meaning(KEY_STATUS, "pass", "The key was in force at the receipt's time.")
    KEY_NOT_YET_EFFECTIVE = Meaning(KEY_STATUS, "fail", "The receipt is dated before its key took effect.", "Check the key's history, then ask the issuer.")
    KEY_RETIRED = Meaning(KEY_STATUS, "fail", "The receipt is dated at or after its key's retirement.", "Find out who still signs with the retired key.")
    KEY_TIME_MISSING = Meaning(KEY_STATUS, "unknown", "The key's history needs the receipt's time, which is missing or unreadable.", ASK_ISSUER)
    KEY_INACTIVE_UNDATED = Meaning(KEY_STATUS, "unknown", "The key is inactive, and nothing says since when or why.", "Add retired_at or compromised_at to the key's history, and backfill.")
    KEY_REVOKED = Meaning(KEY_STATUS, "fail", "The key is revoked for this receipt's time.", "Do not rely on the receipt. Ask the issuer to confirm the event.")
    ISSUER_REVOKED = Meaning(KEY_STATUS, "fail", "An issuer above the key was revoked, or outside its validity, at the receipt's time.", "Do not rely on the receipt. Ask the trust anchor's operator.")
    REVOKED_LATER = Meaning(KEY_STATUS, "unknown", "The key or an issuer above it was revoked after the claimed time, which a thief could have chosen.", "Declare compromised_at for the key, or choose on_compromise, and backfill.")
    REVOCATION_UNAVAILABLE = Meaning(KEY_STATUS, "unknown", "A revocation status is unavailable, ambiguous or undated.", "Get a corrected bundle and backfill.")
    KEY_COMPROMISED = Meaning(KEY_STATUS, "fail", "The receipt is dated at or after its key's compromise.", "Treat it as forged unless the issuer confirms the event by other means.")
    COMPROMISED_KEY_REJECTED = Meaning(KEY_STATUS, "fail", "The key was compromised or revoked, and the policy rejects all that it signed.", "Ask the issuer to confirm the event by other means.")
    COMPROMISE_UNWITNESSED = Meaning(KEY_STATUS, "unknown", "The key was compromised, and nothing but the receipt itself says that it is older than the compromise.", _WITNESS)
    WITNESSED_BEFORE_COMPROMISE = Meaning(KEY_STATUS, "pass", "An anchor or an earlier run saw the receipt before its key was compromised.")
    CLAIMED_TIME_TRUSTED = Meaning(KEY_STATUS, "pass", "The receipt claims to be older than the compromise or revocation, and the policy trusts that claim.")

    CANONICAL_MATCHES = Meaning(CANONICAL, "pass", "The payload text is canonical and agrees with its parsed copy.")
    CANONICAL_MISMATCH = Meaning(CANONICAL, "fail", "The payload text is not canonical, or differs from its copies in the envelope.", ALTERED)
    CANONICAL_IMPOSSIBLE = Meaning(CANONICAL, "fail", "The content has no canonical form.", ALTERED)
    SIGNATURE_VALID = Meaning(SIGNATURE, "pass", "The signature verifies.")
    SIGNATURE_INVALID = Meaning(SIGNATURE, "fail", "The signature does not verify: the content or the signature is not what the key signed.", ALTERED)
    SIGNATURE_UNMATCHED = Meaning(SIGNATURE, "unknown", "No key of the issuer verifies it. Nothing says which key should, so a change and a missing key look alike.", "Add the missing key, or set keys_complete if the issuer has no others.")
    SIGNATURE_NOT_CHECKED = Meaning(SIGNATURE, "unknown", "The key was supplied after the archive was read, and the archive could not be read again.", "Bring the archive back and backfill again.")
    DIGEST_MATCHES = Meaning(DIGEST, "pass", "The stated digest is that of the content.")
    DIGEST_MISMATCH = Meaning(DIGEST, "fail", "The stated digest is not that of the content.", ALTERED)


    EVIDENCE_MISSING = Meaning(EVIDENCE, "unknown", "The evidence for this check was not supplied.", _SUPPLY, quiet=True, routine=True)
    EVIDENCE_UNUSABLE = Meaning(EVIDENCE, "unknown", "Evidence was supplied, but it is malformed, untrusted or in conflict, so it decides nothing.", "See the findings of the evidence itself.")
    NOTHING_TO_COMPARE = Meaning(EVIDENCE, "unknown", "The receipt commits to nothing that this check could compare.", "Nothing to do: only the issuer can change what it signs.", quiet=True, routine=True)
    INTEGRITY_NOT_VALID = Meaning(EVIDENCE, "unknown", "The evidence agrees, but the receipt itself is not valid.", "Settle the receipt's integrity first.", quiet=True, routine=True)
    ANCHOR_WITNESSED = Meaning(ANCHOR, "pass", "A trusted witness saw the digest anchored.")
    ANCHOR_REFUTED = Meaning(ANCHOR, "fail", "The transaction that the record names does not anchor its digest.", ASK_ISSUER, mended_by="ANCHOR_WITNESSED")
    ANCHOR_ELSEWHERE = Meaning(ANCHOR, "unknown", "A witness saw the digest on another chain or contract than the receipt signs.", "Check the witness's source and the policy's pins, then ask the issuer.")
    OUTCOME_CONFIRMED = Meaning(OUTCOME, "pass", "A trusted witness confirms the outcome.")
    OUTCOME_FAILED = Meaning(OUTCOME, "fail", "A trusted witness says that the outcome failed.", "Reconcile the receipt with the witness's source.")

    CHAIN_LINKED = Meaning(CHAIN, "pass", "It starts its chain, or links to the record before it.")
    CHAIN_CLOSED = Meaning(CHAIN, "pass", "It closes its chain, so no later receipt can be missing.")
    CHAIN_HANDED_OVER = Meaning(CHAIN, "pass", "Note: it hands the rest of its chain over to another key.")
    CHAIN_FOLLOWS_UNSIGNED = Meaning(CHAIN, "pass", "Note: no signature vouches for the line before it, so only this link would show that line's loss.", absence=True)
    CHAIN_CHECKPOINT_UNMET = Meaning(CHAIN, "pass", "Note: the store has no verified record with the hash that this checkpoint saw.", absence=True)
    CHAIN_OPEN = Meaning(CHAIN, "unknown", "It is the last of a chain that nothing closes, so the loss of later records would not show.", "Nothing to do while the chain is in use. Keep the issuer's checkpoints, if it makes any.", quiet=True, routine=True)
    CHAIN_EXPIRED = Meaning(CHAIN, "unknown", "The record before it is gone, and may have left under retention_days.", "Nothing to do.", quiet=True, routine=True, absence=True)
    CHAIN_NOT_SUPPLIED = Meaning(CHAIN, "unknown", "It was taken out of its chain, so nothing shows whether that is whole.", "Verify it together with the rest of its chain.", quiet=True, routine=True)
    CHAIN_LINK_UNVERIFIED = Meaning(CHAIN, "unknown", "It links to a record that no trusted key verifies.", "Settle that record's integrity first. List all the keys of one chain under one issuer.", absence=True)
    CHAIN_GAP = Meaning(CHAIN, "fail", "The record before it in its chain is missing or altered.", _FIND, mended_by="CHAIN_LINKED", absence=True)
    CHAIN_START_MISSING = Meaning(CHAIN, "fail", "The start of its chain is missing or altered.", f"{_FIND} If they were deleted for their age, state retention_days and waive this.", mended_by="CHAIN_LINKED", absence=True)
    CHAIN_LINK_BROKEN = Meaning(CHAIN, "fail", "Its link is not the hash of the record before it.", ASK_ISSUER, mended_by="CHAIN_LINKED", absence=True)
    CHAIN_SEQUENCE_BROKEN = Meaning(CHAIN, "fail", "Its sequence number does not follow that of the record that it links to.", ASK_ISSUER)
    CHAIN_FORK = Meaning(CHAIN, "fail", "Another record takes the same place in its chain.", "Ask the issuer why it signed two histories.", lapses=True)
    CHAIN_AFTER_END = Meaning(CHAIN, "fail", "It follows the receipt that closed its chain.", ASK_ISSUER)
    CHAIN_HANDOVER_INVALID = Meaning(CHAIN, "fail", "It hands its chain over from another key than its own, or to a weak key.", ASK_ISSUER)
    CHAIN_KEY_SUPERSEDED = Meaning(CHAIN, "fail", "Its chain was handed over to another key than the one that signed it.", "Find out who still signs with the outgoing key.", lapses=True)
    CHAIN_TRUNCATED = Meaning(CHAIN, "fail", "A checkpoint saw a later record of the chain than the store has.", _FIND, lapses=True)
    CHAIN_CHECKPOINT_DIFFERS = Meaning(CHAIN, "fail", "The checkpoint saw another record at that place in the chain than the store has.", "Ask the issuer why it signed two histories.", lapses=True)

    EVIDENCE_CONFIRMED = Meaning(EVIDENCE, "pass", "The evidence matches what a valid receipt commits to.")
    EVIDENCE_MALFORMED = Meaning(EVIDENCE, "unknown", "The evidence record is malformed.", MEND_EXPORT)
    EVIDENCE_CONFLICT = Meaning(EVIDENCE, "fail", "Two pieces of evidence for one thing contradict each other.", "Find out which one was altered or planted, and remove it.", lapses=True)
    EVIDENCE_ORPHANED = Meaning(EVIDENCE, "unknown", "The evidence belongs to no receipt in the store.", "Look for the receipt: this may be the only trace of its deletion.", absence=True)
    RECEIPT_COPY = Meaning(STORE, "pass", "Note: the same signed content is stored more than once.")
    COPY_TIME_DIFFERS = Meaning(STORE, "unknown", "Copies of one signed receipt give different unsigned times.", "Find out which signed_at was edited.")
    COPY_MEMBERS_DIFFER = Meaning(STORE, "unknown", "Copies of one signed receipt differ in members that no signature covers.", "Find out which copy was edited.")
    RECEIPT_ID_CONFLICT = Meaning(STORE, "fail", "One receipt id stands on different signed content.", "If both verify, ask the issuer why it signed twice. Otherwise remove the forgery.", lapses=True)
    PAYMENT_REUSED = Meaning(STORE, "fail", "One payment stands under more than one valid receipt.", "Check whether it was booked twice.")
    ANCHOR_LONG_PENDING = Meaning(STORE, "unknown", "The anchor is still pending a day after signing.", "Fetch the receipt again. Set anchor_within_hours to make this a failure.", quiet=True)
    ANCHOR_OVERDUE = Meaning(STORE, "fail", "The anchor is pending for longer than the policy allows.", "Fetch the receipt again and collect a witness of its anchor, or ask the issuer why it is not anchored.", mended_by="ANCHOR_WITNESSED")
    LATE_ARRIVAL = Meaning(HISTORY, "unknown", "A run after its key's retirement did not have the receipt, yet it claims an earlier time.", "Find out why it arrived late: whoever holds a retired key can back-date.")
    RECEIPT_MISSING = Meaning(HISTORY, "fail", "A receipt that an earlier run saw is gone.", "Restore it, or waive it with a reason.")
    RECEIPT_REWRITTEN = Meaning(HISTORY, "fail", "A receipt that an earlier run saw now has other content, other unsigned members or a broken signature.", "Restore it, or waive it with a reason.")
    ARCHIVE_DAMAGED = Meaning(STORE, "fail", "The archive is cut off, corrupt or past a limit. The records before the damage were audited.", "Restore the archive from a backup.")
    ARCHIVE_NOT_AUDITED = Meaning(SCOPE, "unknown", "The file may hold receipts, and is in no form that this verifier reads.", "Convert or unpack it, or leave it out with --exclude.")
    ARCHIVE_UNREADABLE = Meaning(SCOPE, "unknown", "The storage did not give up the file.", "Run again. If it stays, mend the file's rights, its link or its storage class.")
    ARCHIVE_UNFINISHED = Meaning(SCOPE, "unknown", "The file ends inside a record, and is no longer being written.", "Restore the last record from its source.")
    RECEIPT_UNREAD = Meaning(SCOPE, "unknown", "An earlier run saw this record in an archive that this run did not read.", "Give the run the same paths as before, or mend the archive. Audit another store into another folder.")
    EVIDENCE_GONE = Meaning(HISTORY, "fail", "Evidence that an earlier run verified is gone.", "Restore it, state evidence_retention_days, or waive it with a reason.")
    EVIDENCE_REPLACED = Meaning(HISTORY, "fail", "Evidence that an earlier run verified now has other content or a broken signature.", "Restore it, or waive it with a reason.")
    RUN_DAMAGED = Meaning(HISTORY, "fail", "A file of the run before is not what its manifest says. What it held was rebuilt or worked out again.", "Check the disk, and who can write to the output folder. Restore the file, or prune that run.")
    # fmt: on


def meaning(code: str) -> Meaning:
    """Explain a code. One that a run's plug-in gave may not be loaded now."""
    return MEANINGS.get(code) or Meaning(STORE, "unknown", "A finding of a plug-in format.")


def is_remembered(finding: Finding) -> bool:
    """Tell whether the history reads a finding even where it passes."""
    menders = (other.mended_by for other in MEANINGS.values())
    return meaning(finding.code).absence or finding.code in menders


def alerts(finding: Finding) -> bool:
    """Tell whether a finding is an exception: a failure, or an unknown that is not mere absence."""
    return finding.result != "pass" and not meaning(finding.code).quiet


def check_of(finding: Finding) -> Check:
    return Check(finding.claim, finding.check, finding.rule)
