"""Stage 3: bring records together by key, and hold them against each other.

A topic says which records meet, under which key, and by which rules. Who does the grouping is
left open: `core.audit` uses a dictionary, and the engine uses hash buckets.
"""

from collections.abc import Iterator
from typing import NamedTuple

import orjson

from receipt_audit.core.evidence import LEAVES, OUTPUT, REPLY, REQUEST
from receipt_audit.core.match import oati_mandate, oati_transaction, store, stratalize
from receipt_audit.core.match.parties import (
    NO_REF,
    OUTCOME_WITNESS,
    Answer,
    Context,
    Forward,
    Outcome,
    Party,
    Rule,
)
from receipt_audit.core.profiles import RECEIPT_PROFILES
from receipt_audit.schemas.findings import Findings
from receipt_audit.schemas.policy import OutcomeWitness


class Topic(NamedTuple):
    name: str
    #: The attribute of a `Fact` that is the key.
    key: str
    receipts: tuple[str, ...]
    #: What the receipts meet. With none of these in the store, the topic is passed over...
    evidence: tuple[str, ...]
    rules: tuple[Rule, ...]
    #: ...unless its receipts are also held against each other.
    among_receipts: bool = False
    #: Whether a rule reads `Party.body`, which is most of what there is to move.
    reads_bodies: bool = True


_SIGNED = tuple(profile.name for profile in RECEIPT_PROFILES.values() if profile.family)

RECEIPT = Topic(
    "receipt",
    "id",
    _SIGNED,
    (LEAVES, OUTPUT),
    (store.same_id, store.outcomes, stratalize.acr_leaves, stratalize.outputs),
    among_receipts=True,
)
#: The rules of a round may forward parties to the next. A rule sees only the groups that hold
#: a receipt and at least one more party.
ROUNDS = (
    (
        RECEIPT,
        Topic(
            "synthesis",
            "event_id",
            ("gsr", "synthesis-proof"),
            ("synthesis-proof", OUTPUT, REPLY),
            (stratalize.outputs, stratalize.same_synthesis),
        ),
        Topic(
            "transaction",
            "event_id",
            ("oati",),
            ("envelope", "decision", REQUEST),
            (oati_transaction.transaction,),
        ),
        Topic(
            "single-use",
            "single_use",
            ("oati", "gsr"),
            (),
            (store.single_use,),
            among_receipts=True,
            reads_bodies=False,
        ),
    ),
    (Topic("mandate", "mandate_id", ("oati",), ("mandate",), (oati_mandate.mandate,)),),
)
TOPICS = tuple(topic for topics in ROUNDS for topic in topics)
#: Evidence that `Context.standing` looks up by its id.
STANDING_KINDS = ("mandate", "state-claim")


def apply(topic: Topic, parties: list[Party], context: Context) -> Iterator[Outcome]:
    """Run a topic's rules on one group. Each party gets at most one answer."""
    answers: dict[int, Findings] = {}
    for rule in topic.rules:
        for outcome in rule(parties, context):
            if isinstance(outcome, Forward):
                yield outcome
            else:
                ref, findings = outcome
                answers[ref] = answers[ref] + findings if ref in answers else findings
    yield from map(Answer._make, answers.items())


def outcome_party(witness: OutcomeWitness) -> Party:
    return Party(NO_REF, OUTCOME_WITNESS, body=orjson.dumps([witness.status, witness.source]))
