"""Pipelock: an egress proxy's action and evidence receipts, and the recorder log that holds them."""

from receipt_audit.core.format import Format
from receipt_audit.formats.pipelock import receipt, recorder, rotation, sessions
from receipt_audit.formats.pipelock.codes import NAME, PipelockCode
from receipt_audit.formats.pipelock.evidence_receipt import EVIDENCE_CHAIN
from receipt_audit.formats.pipelock.keys import KEY_FILES

FORMAT = Format(
    NAME,
    facts_version=3,
    profiles=(receipt.RECEIPT, *recorder.PROFILES, rotation.ENDORSEMENT),
    key_documents=KEY_FILES,
    general_keys=True,
    codes=PipelockCode,
    joins=(receipt.STEPS, sessions.RUNS, *recorder.JOINS),
    chains=(sessions.ACTION_CHAIN, EVIDENCE_CHAIN, recorder.RECORDER_CHAIN),
)
