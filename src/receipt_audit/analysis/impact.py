"""What a new policy did to a store: the verdicts that moved, and the reach of each compromise."""

from receipt_audit.analysis.database import Database, Row
from receipt_audit.storage.runs import Run

_ACRS_LISTED = 1000

_MOVES = """
    SELECT key_id, before, after, reason, rule, count(*) AS receipts
    FROM changes WHERE change = 'verdict' GROUP BY ALL ORDER BY key_id, receipts DESC, reason, before
"""
_COMPROMISE = """
    WITH signed AS (
        SELECT profile, integrity, output_hash, CASE
            WHEN signed_at >= $at THEN 'after'
            WHEN least(first_seen_at, anchored_at) < $at THEN 'witnessed before'
            ELSE 'only claimed before' END AS timing
        FROM receipts WHERE issuer = $issuer AND key_id = $key_id AND first_seen_at IS NOT NULL
    ), steps AS (
        SELECT receipt_id, unnest(steps) AS output_hash FROM evidence
        WHERE status = 'matched' AND kind = 'acr-leaves'
    ), resting AS (
        SELECT timing, count(DISTINCT receipt_id) AS acrs, list_sort(list(DISTINCT receipt_id))[:$listed] AS acr_ids
        FROM steps JOIN (FROM signed WHERE profile = 'gsr') USING (output_hash) GROUP BY timing
    ), counted AS (
        SELECT timing, count(*) AS receipts, count(*) FILTER (integrity = 'valid') AS valid FROM signed GROUP BY timing
    )
    SELECT timing, coalesce(receipts, 0) AS receipts, coalesce(valid, 0) AS valid,
        coalesce(acrs, 0) AS acrs, coalesce(acr_ids, []) AS acr_ids
    FROM (VALUES (1, 'witnessed before'), (2, 'only claimed before'), (3, 'after')) AS timings(place, timing)
    LEFT JOIN counted USING (timing) LEFT JOIN resting USING (timing) ORDER BY place
"""


def moves(database: Database) -> list[Row]:
    return database.rows(_MOVES)


def compromises(database: Database, run: Run) -> list[Row]:
    """Sort the receipts that each compromised key really signed by what is known of their time."""
    return [
        {
            "key_id": key.key_id,
            "compromised_at": key.compromised_at,
            "groups": database.rows(
                _COMPROMISE,
                at=key.compromised_at,
                issuer=key.issuer,
                key_id=key.key_id,
                listed=_ACRS_LISTED,
            ),
        }
        for key in run.manifest.keys
        if key.compromised_at is not None
    ]
