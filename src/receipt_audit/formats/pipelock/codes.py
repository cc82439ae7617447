"""The checks and finding codes that only Pipelock has."""

from receipt_audit.schemas.codes import (
    ALTERED,
    ASK_ISSUER,
    CHAIN,
    DIGEST,
    SIGNATURE,
    Check,
    Codes,
    Meaning,
)

NAME = "pipelock"

#: What one receipt says of its own place, and what the opens, heartbeats and closes of a run say.
SESSION = Check("chain", "session", "Pipelock's session control")
RUN = Check("chain", "run", "a run has one open, whose nonces the others repeat", True)


class PipelockCode(Codes):
    # fmt: off
    SESSION_BROKEN = Meaning(RUN, "fail", "The receipt contradicts its own place in its chain, or lies outside the open and close of its run.", ASK_ISSUER)
    SIGNER_CHANGED = Meaning(CHAIN, "fail", "The chain goes on under another key, and no key transition says so.", ASK_ISSUER)
    RECORDER_LINE_ALTERED = Meaning(DIGEST, "fail", "The recorder line is not what its own hash covers.", ALTERED)
    CHECKPOINT_UNSIGNED = Meaning(SIGNATURE, "pass", "Note: the recorder did not sign this checkpoint, so it vouches for nothing.")
    CHECKPOINT_KEY_ENDORSED = Meaning(SIGNATURE, "pass", "The checkpoint verifies under the key to which its session was rotated.")
    # fmt: on
