"""The finding codes for what lies around receipts in logs and exports."""

from receipt_audit.schemas.codes import MEND_EXPORT, PARSE, Codes, Meaning


class RecordCode(Codes):
    # fmt: off
    RECORD_IS_TEXT = Meaning(PARSE, "unknown", "The record is text that holds no receipt.", "If the file is a log, say so with --log. Otherwise leave it out with --exclude.")
    RECORD_RESEMBLES_RECEIPT = Meaning(PARSE, "unknown", "The record holds something like a signed object, but none that this verifier can take out and check.", "Look at it: it is an altered receipt, one that was not logged as JSON, or of a format that is not supported.")
    RECORD_FRAGMENT = Meaning(PARSE, "unknown", "Beside whole objects, the line holds a torn one.", "Find the write that was cut short, and restore its record from the source.")
    RECORD_HOLE = Meaning(PARSE, "unknown", "The line holds NUL bytes, as a crash or a truncation under a running writer leaves.", "Records may be lost there. " + MEND_EXPORT)
    RECORD_CHANGED_BY_EXPORT = Meaning(PARSE, "unknown", "An export tool or a log changed the stored bytes in a known way, so they decide nothing.", "Export it again in a way that keeps its bytes.")
    # fmt: on
