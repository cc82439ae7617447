"""Pair the ledger's rows with receipts, so that each row and each payment has exactly one result."""

from receipt_audit.analysis import money
from receipt_audit.analysis.database import Database, Row
from receipt_audit.analysis.period import Period

RESULTS = {
    "matched": "Matched",
    "other_period": "Matched, with one side dated in another period",
    "booked_late": "Booked long after its receipt of an earlier period",
    "no_receipt": "Paid, with no receipt",
    "no_payment": "Receipt, with no payment",
    "amount_differs": "Amount or asset differs",
    "receipt_not_valid": "Paid, and the receipt is not valid",
    "duplicate_payment": "Booked again under the same reference",
    "duplicate_receipt": "Another receipt for the same reference",
}
AGREED = ("matched", "other_period")

#: Past this, a row is likelier to pay an old receipt again than to be its late booking.
_LATE = "INTERVAL 60 DAYS"
#: Many currencies and tokens are written with the dollar's sign. These never are.
_NO_DOLLARS = "^(EUR|GBP|JPY|CNY|CHF|INR|KRW|SEK|NOK|DKK|PLN|CZK|HUF|TRY|ZAR|W?BTC|W?ETH|SOL)"
_OTHER_ASSET = f"""coalesce(lower(l.asset) <> lower(c.asset),
    l.asset IS NULL AND l.dollars AND regexp_matches(upper(c.asset), '{_NO_DOLLARS}'), false)"""

# Of the rows that share a reference, the one that agrees with the other side leads. The rest are
# `further`. No two sets are joined row by row, so a reference that thousands share costs no more.
_FURTHER = """
    UPDATE claims SET further = true WHERE rowid IN (
        SELECT rowid FROM claims WHERE hash(key) IN (
            SELECT hash(key) FROM claims WHERE key IS NOT NULL GROUP BY ALL HAVING count(*) > 1)
        QUALIFY row_number() OVER (PARTITION BY key ORDER BY standing <> 'spent', standing <> 'not valid',
            hash(hash(key), amount) NOT IN (SELECT hash(key_hash, amount) FROM ledger), signed_at, record_id) > 1);
    ALTER TABLE ledger ADD further BOOLEAN DEFAULT false;
    UPDATE ledger SET further = true WHERE line IN (
        SELECT line FROM ledger WHERE key_hash IN (
            SELECT key_hash FROM ledger WHERE reference IS NOT NULL GROUP BY ALL HAVING count(*) > 1)
        QUALIFY row_number() OVER (PARTITION BY reference_key(reference) ORDER BY
            hash(key_hash, amount) NOT IN (SELECT hash(hash(key), amount) FROM claims WHERE NOT further), booked_at, line) > 1)
"""
# Instalments, or a booking with its reversal and correction, are one payment if they add up to it.
# A late row is not among them, or splitting a payment would hide that it is late.
_PARTS = f"""
    ALTER TABLE ledger ADD part BOOLEAN DEFAULT false;
    UPDATE ledger SET part = true WHERE line IN (
        SELECT unnest(list(line)) FROM ledger l JOIN claims c ON reference_key(l.reference) = c.key
        WHERE l.key_hash IN (SELECT key_hash FROM ledger WHERE further) AND NOT c.further AND c.standing = 'spent'
        GROUP BY c.key, c.amount
        HAVING bool_and(coalesce(abs(l.amount) < 1000000000000, false) AND NOT {_OTHER_ASSET})
            AND bool_and(coalesce(l.booked_at <= c.signed_at + {_LATE}, true))
            AND count(DISTINCT lower(l.asset)) <= 1 AND sum(l.amount) FILTER (abs(l.amount) < 1000000000000) = c.amount)
"""
_PAIRS = """
    CREATE TABLE pairs AS SELECT CASE
            WHEN l.line IS NULL THEN CASE WHEN c.further THEN 'duplicate_receipt' ELSE 'no_payment' END
            WHEN l.further THEN CASE WHEN l.part THEN 'matched' ELSE 'duplicate_payment' END
            WHEN c.standing = 'not valid' THEN 'receipt_not_valid'
            WHEN c.standing IS DISTINCT FROM 'spent' THEN 'no_receipt'
            WHEN l.amount IS NULL OR (c.priced AND NOT l.part AND l.amount IS DISTINCT FROM c.amount) OR {other_asset} THEN 'amount_differs'
            WHEN {booked} AND {spent} THEN 'matched'
            WHEN {booked} AND {late} THEN 'booked_late' ELSE 'other_period' END AS result,
        CASE WHEN result <> 'matched' THEN coalesce(l.reference, c.key) END AS reference,
        CASE WHEN result <> 'matched' THEN c.record_id END AS record_id,
        CASE WHEN result <> 'matched' THEN c.receipt_id END AS receipt_id,
        l.line, l.booked_at, l.amount AS ledger_amount, l.asset AS ledger_asset,
        c.signed_at, c.amount AS receipt_amount, c.asset AS receipt_asset, c.standing, c.fault, c.priced,
        l.line IS NOT NULL AND {booked} AS booked, coalesce(c.standing = 'spent' AND {spent}, false) AS spent
    FROM (SELECT *, CASE WHEN NOT further THEN reference_key(reference) END AS pairing FROM ledger) l
    FULL JOIN (SELECT *, CASE WHEN NOT further THEN key END AS pairing FROM claims) c USING (pairing)
"""
DIFFERENCES = """
    SELECT result, reference, line AS ledger_row, booked_at, ledger_amount, ledger_asset,
        receipt_id, signed_at, receipt_amount, receipt_asset, CASE
            WHEN standing <> 'spent' THEN coalesce(fault, 'by its receipt: ' || standing)
            WHEN reference IS NULL THEN 'no reference' END AS note, record_id
    FROM unmatched ORDER BY result, line, signed_at, record_id
"""


def match(database: Database, period: Period) -> Row:
    """Return each result's count and totals, and make the view `unmatched` of the rows behind them.

    Receipts and rows of any date are paired, so a payment booked a day late is no difference.
    """
    execute = database.connection.execute
    execute(
        """CREATE TABLE claims AS SELECT record_id, receipt_id, signed_at, reference_key(payment_reference) AS key,
            amount, asset, states_amount AS priced, standing, CASE standing WHEN 'not valid' THEN reason END AS fault, false AS further
        FROM payment_claims WHERE standing NOT IN ('copy', 'superseded', 'stated twice', 'free')"""
    )
    execute(_FURTHER)
    execute(_PARTS)
    booked, spent = period.may_hold("l.booked_at"), period.may_hold("c.signed_at")
    start = "NULL" if period.start is None else f"'{period.start.isoformat()}'"
    late = f"c.signed_at + {_LATE} < coalesce(l.booked_at, {start}::TIMESTAMPTZ)"
    execute(_PAIRS.format(booked=booked, spent=spent, late=late, other_asset=_OTHER_ASSET))
    execute("CREATE VIEW unmatched AS FROM pairs WHERE (booked OR spent) AND result <> 'matched'")
    groups = database.rows(
        """SELECT result, ledger_asset, receipt_asset, booked, spent, priced, count(*) AS n,
            total(ledger_amount) AS ledger, total(receipt_amount) AS receipts FROM pairs GROUP BY ALL"""
    )
    # Added up apart from the pairs, so that a row that pairing lost or doubled would show.
    sides = {
        "ledger": f"SELECT asset, count(*) AS n, total(amount) AS amount FROM ledger WHERE {period.may_hold('booked_at')} GROUP BY ALL",
        "receipts": f"SELECT asset, count(*) AS n, total(amount) AS amount FROM claims WHERE standing = 'spent' AND {period.may_hold()} GROUP BY ALL",
    }
    totals = {
        name: _totals([g for g in groups if g["result"] == name and (g["booked"] or g["spent"])])
        for name in RESULTS
    }
    whole = {side: database.rows(sql) for side, sql in sides.items()}
    return {name: total["count"] for name, total in totals.items()} | {
        "totals": totals,
        "whole": {
            "ledger_rows": sum(row["n"] for row in whole["ledger"]),
            "receipt_rows": sum(row["n"] for row in whole["receipts"]),
            **{side: money.by_asset(rows) for side, rows in whole.items()},
        },
        "matched_without_amount": sum(
            g["n"] for g in groups if g["result"] == "matched" and not g["priced"]
        ),
    }


def _totals(groups: list[Row]) -> Row:
    """Each side counts only what is its own in the period, so the results add up to the whole."""
    booked, spent = ([group for group in groups if group[side]] for side in ("booked", "spent"))
    return {
        "count": sum(group["n"] for group in groups),
        "ledger_rows": sum(group["n"] for group in booked),
        "ledger": money.by_asset(booked, "ledger", "ledger_asset"),
        "receipt_rows": sum(group["n"] for group in spent),
        "receipts": money.by_asset(spent, "receipts", "receipt_asset"),
    }


def lacking_decimals(database: Database) -> list[Row]:
    """Find assets whose differences mostly come to one power of ten, as when decimals are not set."""
    return database.rows(
        """SELECT receipt_asset AS asset, round(median(shift))::INT AS decimals FROM (
            SELECT receipt_asset, log10(receipt_amount::DOUBLE / ledger_amount::DOUBLE) AS shift FROM unmatched
            WHERE result = 'amount_differs' AND receipt_amount > 0 AND ledger_amount > 0 AND receipt_asset IS NOT NULL)
        GROUP BY receipt_asset HAVING count(*) > 1 AND round(median(shift)) >= 1
            AND 2 * count(*) FILTER (abs(shift - round(shift)) < 1e-9) > count(*) ORDER BY ALL"""
    )
