"""Every finding code, declared once with its explanation. A released code keeps its name."""

from enum import Enum, unique
from typing import NamedTuple

from receipt_audit.schemas.findings import Finding, Result


class Check(NamedTuple):
    """A check, the claim that it speaks to, and the rule that its findings cite by default."""

    claim: str
    name: str
    rule: str


class Meaning(NamedTuple):
    check: Check
    result: Result
    explanation: str
    advice: str = ""
    #: Something is merely absent, so the finding leaves the exit code alone.
    quiet: bool = False


PARSE = Check("integrity", "parse", "strict JSON within the stated limits")
SCHEMA = Check("integrity", "schema", "the format's published layout")
KEY = Check("integrity", "key", "keys come only from the trust policy")
KEY_STATUS = Check("integrity", "key_status", "key history")
CANONICAL = Check("integrity", "canonical", "RFC 8785")
SIGNATURE = Check("integrity", "signature", "signature over the canonical form")
DIGEST = Check("integrity", "digest", "SHA-256 of the canonical form")
PATH = Check("integrity", "merkle_path", "sorted-pair Keccak-256")
PROOF = Check("integrity", "proof", "a proof needs its leaf recomputed and its root witnessed")
OUTPUT = Check("binding", "output", "output_hash")
STEP_ROOT = Check("binding", "step_root", "acr_tree")
LEAF = Check("binding", "leaf", "synthesis_leaf")
REQUEST = Check("binding", "request", "OATI request digest")
ENVELOPE = Check("binding", "envelope", "OATI envelope, joined by transaction id")
SCOPE_ROOT = Check("authority", "scope_root", "acr_tree")
GOVERNANCE = Check("authority", "governance", "no published preimage")
PROFILE = Check("authority", "profile_schema", "OATI profile 0.1")
DECISION = Check("authority", "decision", "OATI decision, joined by transaction id")
MANDATE = Check("authority", "mandate", "OATI mandate at occurred_at")
BUDGET = Check("authority", "budget", "allowed receipts in occurred_at order")
ANCHOR = Check("anchor", "anchor", "witnesses come only from the trust policy")
OUTCOME = Check("outcome", "outcome", "witnesses come only from the trust policy")
EVIDENCE = Check("store", "evidence", "evidence must be well formed and belong to a receipt")
STORE = Check("store", "store", "consistency across the store")
HISTORY = Check("store", "history", "comparison with earlier runs")

_ALTERED = (
    "Treat it as altered: restore it from a backup or from the issuer, and find out who changed it."
)
_MEND_EXPORT = "Restore the record from its source, and check the tool that wrote the archive."
_ASK_ISSUER = "Ask the issuer to explain it."
_SUPPLY = "Add it to the audited paths if it was kept."
_WRONG_EVIDENCE = "Find out whether the evidence was altered or belongs to another receipt."
_BREACH = "Raise it with the owner of the mandate and of the gateway that allowed the action."
_WITNESS = (
    "Collect witnesses with `receipt-audit witness`, name the file in the policy, and backfill."
)
_PIN = "Pin the construction in the policy, so that a mismatch is decided."


@unique
class Code(Enum):
    """Call a member to make a finding: `Code.KEY_UNKNOWN("No key file has abc.")`."""

    value: Meaning

    # fmt: off
    RECORD_NOT_JSON = Meaning(PARSE, "fail", "The record is not JSON.", _MEND_EXPORT)
    RECORD_NOT_UTF8 = Meaning(PARSE, "fail", "The record is not UTF-8 text.", _MEND_EXPORT)
    RECORD_DUPLICATE_MEMBER = Meaning(PARSE, "fail", "An object names one member twice, so readers can disagree about its value.", _ALTERED)
    RECORD_NUMBER_NOT_FINITE = Meaning(PARSE, "fail", "The record holds a number that is not a finite binary64.", _MEND_EXPORT)
    RECORD_TOO_LARGE = Meaning(PARSE, "unknown", "The record is larger than 16 MiB and was not parsed.", "Check that the archive has one record to a line.")
    RECORD_TOO_DEEP = Meaning(PARSE, "unknown", "The record nests more than 128 levels deep and was not parsed.", "Look at the record: no receipt format needs this depth.")
    RECORD_UNRECOGNISED = Meaning(PARSE, "unknown", "The record is JSON, but no receipt or evidence that this verifier knows.", "For a database export give --receipt-at. Keep other data out of the audited paths.")
    RECORD_REBUILT = Meaning(PARSE, "unknown", "The receipt was rebuilt from typed Parquet columns and does not verify. Such columns lose the difference between absent and null.", "Export the receipt as JSON text.")
    FACTS_STALE = Meaning(PARSE, "unknown", "The record was read by another verifier version or with other settings, and its archive could not be read again.", "Bring the archive back and backfill again.")
    DIGITS_UNSIGNED = Meaning(PARSE, "pass", "Note: an integer has digits that binary64 drops, so those digits are not signed.")
    MEMBERS_UNSIGNED = Meaning(SCHEMA, "pass", "Note: the receipt carries members that its signature does not cover.")

    SCHEMA_VALID = Meaning(SCHEMA, "pass", "The receipt has the layout of its format.")
    SCHEMA_INVALID = Meaning(SCHEMA, "fail", "The receipt breaks the layout of its format.", _ALTERED)
    VERSION_UNSUPPORTED = Meaning(SCHEMA, "unknown", "The receipt declares a version or profile that this verifier does not support.", "Upgrade the verifier, or ask the issuer for the specification.")
    CRITICAL_FIELD_UNSUPPORTED = Meaning(SCHEMA, "unknown", "The receipt carries a member that the policy calls critical and this verifier does not interpret.", "Review that member by other means.")
    LIMIT_EXCEEDED = Meaning(SCHEMA, "fail", "The receipt is past a size limit of its own standard.", _ASK_ISSUER)
    PROOF_MISSING = Meaning(SCHEMA, "fail", "The OATI receipt has no proof.", _ALTERED)
    PROOF_MALFORMED = Meaning(SCHEMA, "fail", "The proof has the wrong shape, algorithm or times.", _ALTERED)
    PROOF_NOT_YET_VALID = Meaning(SCHEMA, "unknown", "The proof is dated after the time of this audit.", "Check this machine's clock, then the issuer's.")
    AUDIENCE_MISMATCH = Meaning(SCHEMA, "fail", "The proof is addressed to none of the audiences that the policy declares.", "Add the audience to the policy if it is yours.")
    UNSIGNED = Meaning(SCHEMA, "unknown", "The object says that it is unsigned, or carries no signature.", "Ask the issuer for a signed copy.")
    AGENT_MEMBER_UNSPECIFIED = Meaning(SCHEMA, "unknown", "The response has an _agent member, and Stratalize does not say whether the signature covers it.", "Ask the issuer how _agent is signed.")

    KEY_TRUSTED = Meaning(KEY, "pass", "The signing key is in the trust policy.")
    KEY_UNKNOWN = Meaning(KEY, "unknown", "The signing key is in no key file of the trust policy.", "Get the issuer's key document through a channel that you trust, add it, and backfill.")
    KEY_WEAK = Meaning(KEY, "fail", "The Ed25519 key is weak, so anyone could have made the signature.", "Take the key out of the key file and tell the issuer.")
    KEY_RECORD_DEFECTIVE = Meaning(KEY, "unknown", "The key's record in the trust bundle is defective.", "Get a corrected bundle and backfill.")
    KEY_ALGORITHM_MISMATCH = Meaning(KEY, "fail", "The receipt declares another algorithm than its key has.", _ALTERED)
    ALGORITHM_NOT_ALLOWED = Meaning(KEY, "fail", "The algorithm is not on the policy's allow-list.", "Add the algorithm to the policy if you accept it.")
    SIGNER_MATCHES = Meaning(KEY, "pass", "The key may sign for the declared issuer.")
    SIGNER_MISMATCH = Meaning(KEY, "fail", "The declared issuer is neither the key's controller nor its issuer.", "Treat it as forged, and tell the holder of the key.")
    ISSUER_NOT_TRUSTED = Meaning(KEY, "unknown", "The key's chain of issuers does not reach a trust anchor.", "Complete the trust bundle and backfill.")

    KEY_IN_FORCE = Meaning(KEY_STATUS, "pass", "The key was in force at the receipt's time.")
    KEY_NOT_YET_EFFECTIVE = Meaning(KEY_STATUS, "fail", "The receipt is dated before its key took effect.", "Check the key's history, then ask the issuer.")
    KEY_RETIRED = Meaning(KEY_STATUS, "fail", "The receipt is dated at or after its key's retirement.", "Find out who still signs with the retired key.")
    KEY_TIME_MISSING = Meaning(KEY_STATUS, "unknown", "The key's history needs the receipt's time, which is missing or unreadable.", _ASK_ISSUER)
    KEY_INACTIVE_UNDATED = Meaning(KEY_STATUS, "unknown", "The key is inactive, and nothing says since when or why.", "Add retired_at or compromised_at to the key's history, and backfill.")
    KEY_REVOKED = Meaning(KEY_STATUS, "fail", "The key is revoked for this receipt's time.", "Do not rely on the receipt. Ask the issuer to confirm the event.")
    ISSUER_REVOKED = Meaning(KEY_STATUS, "fail", "An issuer above the key was revoked, or outside its validity, at the receipt's time.", "Do not rely on the receipt. Ask the trust anchor's operator.")
    REVOKED_LATER = Meaning(KEY_STATUS, "unknown", "The key or an issuer above it was revoked after the claimed time, which a thief could have chosen.", "Declare compromised_at for the key, or choose on_compromise, and backfill.")
    REVOCATION_UNAVAILABLE = Meaning(KEY_STATUS, "unknown", "A revocation status is unavailable, ambiguous or undated.", "Get a corrected bundle and backfill.")
    DOCUMENT_REVOKED = Meaning(KEY_STATUS, "fail", "The document's own id is revoked or suspended.", "Do not rely on it. Ask the issuer why it was withdrawn.")
    KEY_COMPROMISED = Meaning(KEY_STATUS, "fail", "The receipt is dated at or after its key's compromise.", "Treat it as forged unless the issuer confirms the event by other means.")
    COMPROMISED_KEY_REJECTED = Meaning(KEY_STATUS, "fail", "The key was compromised or revoked, and the policy rejects all that it signed.", "Ask the issuer to confirm the event by other means.")
    COMPROMISE_UNWITNESSED = Meaning(KEY_STATUS, "unknown", "The key was compromised, and nothing but the receipt itself says that it is older than the compromise.", _WITNESS)
    WITNESSED_BEFORE_COMPROMISE = Meaning(KEY_STATUS, "pass", "An anchor or an earlier run saw the receipt before its key was compromised.")
    CLAIMED_TIME_TRUSTED = Meaning(KEY_STATUS, "pass", "The receipt claims to be older than the compromise or revocation, and the policy trusts that claim.")

    CANONICAL_MATCHES = Meaning(CANONICAL, "pass", "The payload text is canonical and agrees with its parsed copy.")
    CANONICAL_MISMATCH = Meaning(CANONICAL, "fail", "The payload text is not canonical, or differs from its copies in the envelope.", _ALTERED)
    CANONICAL_IMPOSSIBLE = Meaning(CANONICAL, "fail", "The content has no canonical form.", _ALTERED)
    SIGNATURE_VALID = Meaning(SIGNATURE, "pass", "The signature verifies.")
    SIGNATURE_INVALID = Meaning(SIGNATURE, "fail", "The signature does not verify: the content or the signature is not what the key signed.", _ALTERED)
    SIGNATURE_UNMATCHED = Meaning(SIGNATURE, "unknown", "No key of the issuer verifies the attestation. It names no key, so a change and a missing key look alike.", "Add the missing key, or set keys_complete if the issuer has no others.")
    SIGNATURE_NOT_CHECKED = Meaning(SIGNATURE, "unknown", "The key was supplied after the archive was read, and the archive could not be read again.", "Bring the archive back and backfill again.")
    DIGEST_MATCHES = Meaning(DIGEST, "pass", "The stated digest is that of the content.")
    DIGEST_MISMATCH = Meaning(DIGEST, "fail", "The stated digest is not that of the content.", _ALTERED)
    RESPONSE_NOT_INCLUDED = Meaning(DIGEST, "pass", "Note: the engine response is left out, so its digest cannot be recomputed.")

    PATH_MATCHES = Meaning(PATH, "pass", "The Merkle path leads from the leaf to the stated root.")
    PATH_MISMATCH = Meaning(PATH, "fail", "The Merkle path does not lead from the leaf to the stated root.", _ALTERED)
    BATCH_PENDING = Meaning(PATH, "unknown", "The artifact's batch was not anchored yet, so there is no path.", "Fetch the proof again later.", quiet=True)
    PROOF_ESTABLISHED = Meaning(PROOF, "pass", "The leaf is the artifact's, and a witness saw the root.")
    PROOF_INCOMPLETE = Meaning(PROOF, "unknown", "The leaf was not recomputed or the root has no witness. Anyone can build a tree or borrow a leaf.", "Set synthesis_leaf in the policy, and collect a witness of the root.", quiet=True)
    PROOF_REFUTED = Meaning(PROOF, "fail", "The proof's leaf is not that of its artifact.", _ALTERED)

    EVIDENCE_MISSING = Meaning(EVIDENCE, "unknown", "The evidence for this check was not supplied.", _SUPPLY, quiet=True)
    EVIDENCE_UNUSABLE = Meaning(EVIDENCE, "unknown", "Evidence was supplied, but it is malformed, untrusted or in conflict, so it decides nothing.", "See the findings of the evidence itself.")
    NOTHING_TO_COMPARE = Meaning(EVIDENCE, "unknown", "The receipt commits to nothing that this check could compare.", "Nothing to do: only the issuer can change what it signs.", quiet=True)
    INTEGRITY_NOT_VALID = Meaning(EVIDENCE, "unknown", "The evidence agrees, but the receipt itself is not valid.", "Settle the receipt's integrity first.", quiet=True)
    OUTPUT_MATCHES = Meaning(OUTPUT, "pass", "The retained output hashes to the signed output_hash.")
    OUTPUT_MISMATCH = Meaning(OUTPUT, "fail", "The retained output does not hash to the signed output_hash.", _WRONG_EVIDENCE)
    ROOT_MATCHES = Meaning(STEP_ROOT, "pass", "The supplied leaves give the signed root.")
    ROOT_MISMATCH = Meaning(STEP_ROOT, "fail", "The supplied leaves do not give the signed root.", _WRONG_EVIDENCE)
    CONSTRUCTION_UNMATCHED = Meaning(STEP_ROOT, "unknown", "No candidate construction matches. The evidence is wrong, or the issuer uses one that we do not know.", _PIN)
    LONE_LEAF_UNBACKED = Meaning(STEP_ROOT, "unknown", "A root is its own lone leaf, and no valid GSR carries that output hash.", "Add the step's GSR to the audited paths.", quiet=True)
    LEAF_MATCHES = Meaning(LEAF, "pass", "The leaf is the Keccak-256 of the artifact under the policy's template.")
    LEAF_MISMATCH = Meaning(LEAF, "fail", "The leaf is not the Keccak-256 of the artifact under the policy's template.", _ALTERED)
    REQUEST_MATCHES = Meaning(REQUEST, "pass", "The retained request hashes to the signed request_digest.")
    REQUEST_MISMATCH = Meaning(REQUEST, "fail", "The retained request does not hash to the signed request_digest.", _WRONG_EVIDENCE)
    ENVELOPE_MATCHES = Meaning(ENVELOPE, "pass", "The signed envelope agrees with the receipt.")
    ENVELOPE_MISMATCH = Meaning(ENVELOPE, "fail", "The signed envelope disagrees with the receipt.", "Ask the gateway's operator why it recorded something else than the agent asked for.")
    DENIAL_CONSISTENT = Meaning(MANDATE, "unknown", "The action was not allowed, and its sources show a reason: enforcement worked, and this is no breach.", "Nothing to do.", quiet=True)
    PROFILE_SCHEMA_VALID = Meaning(PROFILE, "pass", "The receipt has the layout of its Commerce or RWA profile.")
    PROFILE_SCHEMA_INVALID = Meaning(PROFILE, "fail", "The receipt breaks the layout of its Commerce or RWA profile.", _ASK_ISSUER)
    DECISION_MATCHES = Meaning(DECISION, "pass", "The signed decision agrees with the receipt.")
    DECISION_MISMATCH = Meaning(DECISION, "fail", "The signed decision disagrees with the receipt.", _BREACH)
    MANDATE_SATISFIED = Meaning(MANDATE, "pass", "The action is within its signed mandate.")
    MANDATE_BREACHED = Meaning(MANDATE, "fail", "The action was allowed although it is outside its mandate.", _BREACH)
    BUDGET_EXCEEDED = Meaning(BUDGET, "fail", "With the earlier receipts of its mandate, the action is past a cumulative limit.", _BREACH)
    BUDGET_UNDECIDED = Meaning(BUDGET, "unknown", "A cumulative limit may be crossed, but amounts are missing or rest on receipts of unknown integrity.", "Settle the mandate's other receipts, and supply their envelopes.")
    IDEMPOTENCY_KEY_REUSED = Meaning(BUDGET, "fail", "An earlier allowed receipt of the mandate used the same idempotency key.", "Check whether the purchase was charged twice.")
    ANCHOR_WITNESSED = Meaning(ANCHOR, "pass", "A trusted witness saw the digest anchored.")
    ANCHOR_REFUTED = Meaning(ANCHOR, "fail", "The transaction that the record names does not anchor its digest.", _ASK_ISSUER)
    OUTCOME_CONFIRMED = Meaning(OUTCOME, "pass", "A trusted witness confirms the outcome.")
    OUTCOME_FAILED = Meaning(OUTCOME, "fail", "A trusted witness says that the outcome failed.", "Reconcile the receipt with the witness's source.")

    EVIDENCE_MALFORMED = Meaning(EVIDENCE, "unknown", "The evidence record is malformed.", _MEND_EXPORT)
    EVIDENCE_CONFLICT = Meaning(EVIDENCE, "fail", "Two pieces of evidence for one thing contradict each other.", "Find out which one was altered or planted, and remove it.")
    EVIDENCE_ORPHANED = Meaning(EVIDENCE, "unknown", "The evidence belongs to no receipt in the store.", "Look for the receipt: this may be the only trace of its deletion.")
    RECEIPT_COPY = Meaning(STORE, "pass", "Note: the same signed content is stored more than once.")
    COPY_TIME_DIFFERS = Meaning(STORE, "unknown", "Copies of one signed receipt give different unsigned times.", "Find out which signed_at was edited.")
    RECEIPT_ID_CONFLICT = Meaning(STORE, "fail", "One receipt id stands on different signed content.", "If both verify, ask the issuer why it signed twice. Otherwise remove the forgery.")
    NONCE_REUSED = Meaning(STORE, "fail", "One key used the same nonce for the same audience on different receipts.", _ASK_ISSUER)
    PAYMENT_REUSED = Meaning(STORE, "fail", "One payment stands under more than one valid receipt.", "Check whether it was booked twice.")
    STEP_WITHOUT_GSR = Meaning(STORE, "unknown", "A step of the ACR has no valid GSR with its output hash.", "Add the steps' GSRs to the audited paths, or find out why they are gone.", quiet=True)
    SYNTHESIS_AGREES = Meaning(STORE, "pass", "The record's output hash is the one that the GSR of its synthesis signs.")
    SYNTHESIS_DISAGREES = Meaning(STORE, "fail", "The record's output hash is not the one that the GSR of its synthesis signs.", _WRONG_EVIDENCE)
    ANCHOR_LONG_PENDING = Meaning(STORE, "unknown", "The anchor is still pending a day after signing.", "Fetch the receipt again. Set anchor_within_hours to make this a failure.", quiet=True)
    ANCHOR_OVERDUE = Meaning(STORE, "fail", "The anchor is pending for longer than the policy allows.", "Fetch the receipt again, or ask the issuer why it is not anchored.")
    TIME_GAP_NOTED = Meaning(STORE, "pass", "Note: occurred_at and the proof's time are more than five minutes apart.")
    TIME_GAP_EXCEEDED = Meaning(STORE, "fail", "occurred_at and the proof's time are further apart than the policy allows.", _ASK_ISSUER)
    LATE_ARRIVAL = Meaning(HISTORY, "unknown", "The receipt first appeared after its key's retirement, yet claims an earlier time.", "Find out why it arrived late: whoever holds a retired key can back-date.")
    RECEIPT_MISSING = Meaning(HISTORY, "fail", "A receipt that an earlier run saw is gone.", "Restore it, or waive it with a reason.")
    RECEIPT_REWRITTEN = Meaning(HISTORY, "fail", "A receipt that an earlier run saw now has other content, another time or a broken signature.", "Restore it, or waive it with a reason.")
    ARCHIVE_DAMAGED = Meaning(STORE, "fail", "The archive is cut off, corrupt or past a limit. The records before the damage were audited.", "Restore the archive from a backup.")
    # fmt: on

    def __call__(
        self,
        detail: str | None = None,
        *,
        field: str | None = None,
        rule: str | None = None,
        check: Check | None = None,
    ) -> Finding:
        meaning = self.value
        claim, name, default_rule = check or meaning.check
        detail = detail or meaning.explanation
        return Finding(claim, name, meaning.result, self.name, detail, field, rule or default_rule)


#: Summaries pass over these: that a claim is unknown already says as much.
ROUTINE = frozenset(
    code.name
    for code in (
        Code.EVIDENCE_MISSING,
        Code.NOTHING_TO_COMPARE,
        Code.INTEGRITY_NOT_VALID,
        Code.DENIAL_CONSISTENT,
    )
)


def alerts(finding: Finding) -> bool:
    """Tell whether a finding is an exception: a failure, or an unknown that is not mere absence."""
    return finding.result != "pass" and not Code[finding.code].value.quiet
