"""Load a ledger's payments into the table `ledger`, and hold its own totals against them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pyarrow as pa

from receipt_audit.analysis import money
from receipt_audit.analysis.database import Database, Row
from receipt_audit.reconciliation import notation
from receipt_audit.reconciliation.sheets import Sheet, column_name, open_sheet
from receipt_audit.schemas.tables import COUNT, FLAG, TEXT, layout
from receipt_audit.storage import files
from receipt_audit.trust.policy_file import blaming

_CELLS = layout(
    line=COUNT, reference=TEXT, amount=TEXT, asset=TEXT, date=TEXT, typed=FLAG, role=TEXT
)
_BATCH_ROWS, _MOST_TOTALS = 65_536, 10_000
_NUMBERS = (float, int, Decimal)
_TOTAL = re.compile(
    r"(?i)([\w ]+ )?(sub-? ?)?(totals?|totale|totaal|sum|somme|suma|(zwischen|gesamt|end)?summe|gesamt)(\b ?:?| [\w ()]+:?)"
)
#: Two words in a row that each have a letter. It starts only where a word does, so it is linear.
_PROSE = re.compile(r"(?<!\S)(?=\S*?[^\W\d])\S++ ++\S*?[^\W\d]")


@dataclass(frozen=True)
class Layout:
    """Where a ledger keeps what, and how it is written where the file leaves that open."""

    reference: str
    amount: str
    asset: str | None = None
    date: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_order: str | None = None


def load(database: Database, address: str, given: Layout, *, dated: bool) -> Row:
    """Return what was read. Dates are read only where `dated`, or where their column is named."""
    execute = database.connection.execute
    named = list(filter(None, (given.reference, given.amount, given.asset, given.date)))
    with blaming(address):
        with open_sheet(address, named, given.sheet, given.encoding) as sheet:
            columns = {
                "reference": given.reference,
                "amount": given.amount,
                "asset": given.asset or _usual(sheet, "asset", "currency"),
                "date": given.date or (_usual(sheet, "date") if dated else None),
            }
            database.connection.from_arrow(_CELLS.empty_table()).create("cells")
            for batch in _batches(sheet, list(columns.values())):
                database.connection.from_arrow(batch).insert_into("cells")
        del sheet  # A workbook's sheet is held whole.
        for row in database.rows(
            "SELECT line FROM cells WHERE contains(concat(reference, amount, asset, date), '\ufffd') ORDER BY line LIMIT 1"
        ):
            raise ValueError(f"row {row['line']} has bytes that are not text; give --encoding")
        amount = notation.reading(database, "cells", notation.AMOUNTS, given.decimal)
        date = notation.reading(database, "cells", notation.DATES, given.date_order)
        execute(
            f"""CREATE TABLE ledger AS SELECT line, reference, hash(reference_key(reference)) AS key_hash,
                {amount} AS amount, amount IS NOT NULL AS stated,
                asset_of(coalesce(asset, {notation.STATED_ASSET})) AS asset,
                coalesce(contains(cells.amount, '$'), false) AS dollars, {date} AS booked_at, typed, role FROM cells;
            DROP TABLE cells"""
        )
        for row in database.rows("SELECT line FROM ledger WHERE stated AND amount IS NULL LIMIT 1"):
            raise ValueError(f"row {row['line']}: the amount is not a number of at most 20 digits")
        own_totals = _own_totals(database)
        (notes,) = database.rows("SELECT count(*) AS n FROM ledger WHERE role = 'note'")
        execute("DELETE FROM ledger WHERE role IN ('note', 'total')")
        (signs,) = database.rows(
            "SELECT max(amount) <= 0 AND min(amount) < 0 AS debits FROM ledger"
        )
    if signs["debits"]:
        execute("UPDATE ledger SET amount = -amount")
    return {
        "file": address.rpartition("/")[2],
        "sha256": files.sha256(address),
        "columns": columns,
        "notes": notes["n"],
        "written_as_debits": bool(signs["debits"]),
        "own_totals": own_totals,
    }


def _usual(sheet: Sheet, *names: str) -> str | None:
    return next((name for name in names if name in sheet.header), None)


def _batches(sheet: Sheet, columns: list[str | None]) -> Iterator[pa.Table]:
    width = len(sheet.header)
    names = [column and column_name(column) for column in columns]
    for name in filter(None, names):
        if sheet.header.count(name) > 1:
            raise ValueError(f"two columns are named {name}; rename one")
    at_reference, at_amount, at_asset, at_date = (
        None if name is None else sheet.header.index(name) for name in names
    )
    assert at_reference is not None and at_amount is not None
    rows: list[tuple[Any, ...]] = []
    for line, cells in sheet.rows:
        if len(cells) != width:
            if any(map(_text, cells[width:])):
                raise ValueError(
                    f"row {line} has more cells than the header; an amount with a comma needs quotes"
                )
            cells = [*cells, *[None] * width]
        reference, amount = _text(cells[at_reference]), _text(cells[at_amount])
        date, role = None if at_date is None else _text(cells[at_date]), None
        if not (reference and amount and amount[-1].isdigit()) or _is_label(reference):
            if (role := _role(list(map(_text, cells)), reference, amount, names)) == "blank":
                continue
            amount = None if role == "note" else amount
            date = None if role in ("note", "label") else date
        asset = None if at_asset is None else _text(cells[at_asset])
        rows.append(
            (line, reference, amount, asset, date, type(cells[at_amount]) in _NUMBERS, role)
        )
        if len(rows) == _BATCH_ROWS:
            yield pa.table(list(zip(*rows, strict=True)), _CELLS)
            rows = []
    if rows:
        yield pa.table(list(zip(*rows, strict=True)), _CELLS)


def _text(cell: Any) -> str | None:
    if type(cell) is str:
        text = cell.strip()
        # How an export keeps a spreadsheet from making a number of a reference.
        if text[:1] in "'=":
            text = text[2:-1] if text[:2] == '="' and text[-1] == '"' else text.removeprefix("'")
        return text or None
    if type(cell) is float:
        # A spreadsheet keeps 15 digits. Any more are what binary arithmetic left behind.
        return None if cell != cell else f"{cell:.0f}" if cell.is_integer() else f"{cell:.15g}"
    cell = getattr(cell, "value", cell)  # A workbook's error, such as #N/A, is no empty cell.
    return None if cell is None else cell.hex() if type(cell) is bytes else str(cell)


def _is_label(text: str | None) -> bool:
    return text is not None and len(text) < 40 and _TOTAL.fullmatch(text) is not None


def _role(
    cells: list[str | None], reference: str | None, amount: str | None, names: list[str | None]
) -> str | None:
    """Tell what a row is, other than a payment: `label` and `bare` may yet prove to be totals."""
    filled = list(filter(None, cells))
    if not filled or [column_name(reference), column_name(amount)] == names[:2]:
        return "blank"  # The header may be repeated on each page.
    if len(filled) == 1 and _PROSE.search(filled[0]):
        return "note"
    if _is_label(reference) or (reference is None and any(map(_is_label, filled))):
        return "label" if amount else "note"
    if reference is None:
        return "bare" if any(map(str.isdigit, amount or "")) else "note"
    return None


def _own_totals(database: Database) -> list[Row]:
    """Mark the rows that total others. One with no label counts as a total only if it is the last and adds up.

    A labelled row that does not add up is a difference, so a payment to a firm named Total is not lost.
    """
    marked = database.rows(
        f"""SELECT line, amount, asset, typed, role FROM ledger WHERE role = 'label'
        OR (role = 'bare' AND line = (SELECT max(line) FROM ledger WHERE amount IS NOT NULL)) ORDER BY line LIMIT {_MOST_TOTALS + 1}"""
    )
    if len(marked) > _MOST_TOTALS:
        raise ValueError(f"it has more than {_MOST_TOTALS:,} totals; save it without subtotals")
    if not marked:
        return []
    lines = [row["line"] for row in marked]
    blocks = defaultdict(list)
    for block in database.rows(
        """SELECT ends.line, asset, count(*) AS n, total(amount) AS amount
        FROM (FROM ledger WHERE line NOT IN (SELECT unnest($lines::BIGINT[])) AND amount IS NOT NULL) above
        ASOF JOIN (SELECT unnest($lines::BIGINT[]) AS line) ends ON above.line < ends.line GROUP BY ALL""",
        lines=lines,
    ):
        blocks[block["line"]].append(block)
    found: list[Row] = []
    above: Row = {}
    latest: Row = {}
    count = 0
    for row in marked:
        latest = money.by_asset(blocks[row["line"]]) or latest
        count += sum(block["n"] for block in blocks[row["line"]])
        above = money.by_asset(
            [*blocks[row["line"]], *({"asset": k, "amount": [v]} for k, v in above.items())]
        )
        sums = [money.add(part.values()) for part in (above, latest)]
        sums = [part[row["asset"]] for part in (above, latest) if row["asset"] in part] + sums
        ties = any(_equal(row["amount"], total, rounded=row["typed"]) for total in sums)
        if row["role"] == "label" or (ties and count > 1):
            added = row["amount"] if ties else sums[0]
            found.append(
                {"row": row["line"], "stated": row["amount"], "added": added, "ties": ties}
            )
    database.connection.execute(
        "UPDATE ledger SET role = 'total' WHERE line IN (SELECT unnest(?::BIGINT[]))",
        [[row["row"] for row in found]],
    )
    return found


def _equal(stated: Decimal, added: Decimal, *, rounded: bool) -> bool:
    """A spreadsheet adds in binary, so the last of its 15 digits may be off."""
    return stated == added or (rounded and abs(stated - added) < abs(added).scaleb(-13))
