"""Ledgers as people save them."""

from datetime import date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from clouds import Mock

from receipt_audit import UsageError, load_trust
from receipt_audit.analysis import money
from receipt_audit.analysis.database import Database
from receipt_audit.reconciliation import ledger

from support import DEMO

POLICY = load_trust(DEMO / "policy.toml").policy
ROWS = [("ab12", "1200.5", "2026-10-01"), ("Zürich-7", "0.02", "2026-10-13")]


def read(path, content=None, **layout):
    if content is not None:
        path.write_bytes(content if type(content) is bytes else content.encode())
    database = Database(duckdb.connect(config={"threads": 1}))
    database.connection.execute("SET TimeZone = 'UTC'")
    database.attach("receipts", [])
    money.create_views(database, POLICY)
    told = ledger.load(database, str(path), ledger.Layout("ref", "amount", **layout), dated=True)
    sql = "SELECT reference_key(reference), amount, booked_at::DATE::TEXT FROM ledger ORDER BY line"
    rows = database.connection.execute(sql).fetchall()
    return [(ref, money.plain(amount), day) for ref, amount, day in rows], told


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger"


SAVED = {
    "plain": "ref,amount,date\n0xab12,1200.5,2026-10-01\nZürich-7,0.02,2026-10-13\n",
    "German Excel": "Zahlungen Q4\r\n\r\nREF;Amount ;Date\r\n0XAB12;1.200,50;01.10.2026\r\nZürich-7;0,02;13.10.2026\r\nSumme;1.200,52;\r\n".encode("cp1252"),
    "US Excel": '\ufeffDate,Ref,Amount\n10/1/2026 1:30 PM,AB12,"$1,200.50"\n10/13/2026,Zürich-7,$0.02\n,,"$1,200.52"\nExported by the finance system\n',
    "Unicode text": "ref\tamount\tdate\nab12\t1\u00a0200,5\t1 Oct 2026\n\nref\tamount\tdate\nZürich-7\t2e-2\t20261013\n".encode("utf-16"),
    "debits": "ref|amount|date\nab12|(1'200.50)|2026-09-30T23:00-02:00\nZürich-7|0.02-|2026/10/13\n",
    "subtotals": "payee,ref,amount,date\na,ab12,1200.5,2026-10-01\nSubtotal,,1200.5,\nb,Zürich-7,.02,2026-10-13\nSubtotal,,0.02,\nGrand total,,1200.52,\n",
}  # fmt: skip


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_each_way_of_saving_gives_the_same_rows(path, content):
    rows, told = read(path, content)
    assert rows == ROWS
    assert all(total["ties"] for total in told["own_totals"])


def test_a_workbook_and_parquet(path):
    with xlsxwriter.Workbook(path, {"default_date_format": "d/m/yy"}) as book:
        book.add_worksheet("Empty")
        book.add_worksheet("Cover").write(0, 0, "Payments")
        for name in ("October", "Copy"):
            sheet = book.add_worksheet(name)
            sheet.write_row(2, 1, ("Ref", "Amount", "Date"))
            sheet.write_row(3, 1, ("0xAB12", 1200.5, date(2026, 10, 1)))
            sheet.write_row(4, 1, ("Zürich-7", 0.12 - 0.1 + 1e-17, datetime(2026, 10, 13, 9)))
            sheet.write_row(5, 1, ("Total", 1200.52))
    with pytest.raises(UsageError, match="October, Copy have these columns; give --sheet"):
        read(path)
    rows, told = read(path, sheet="october")
    assert (rows, [(t["row"], t["ties"]) for t in told["own_totals"]]) == (ROWS, [(6, True)])
    days = [date(2026, 10, 1), date(2026, 10, 13)]
    for amounts in ([Decimal("1200.500"), Decimal("0.020")], pa.array([1200.5, 0.02], "float32")):
        pq.write_table(
            pa.table({"REF": ["ab12", "Zürich-7"], "amount": amounts, "date": days}), path
        )
        assert read(path)[0] == ROWS


def test_what_is_ambiguous_needs_its_option(path):
    path.write_text('ref,amount,date\na,"1,200",10/01/2026\nb,7,02/02/2026\n')
    with pytest.raises(UsageError, match=r"row 2: '1,200' .* --decimal point or --decimal comma"):
        read(path)
    with pytest.raises(UsageError, match=r"'10/01/2026' .* --date-order dmy or --date-order mdy"):
        read(path, decimal="point")
    assert read(path, decimal="point", date_order="mdy")[0][0] == ("a", "1200", "2026-10-01")
    assert read(path, decimal="comma", date_order="dmy")[0][0] == ("a", "1.2", "2026-01-10")


@pytest.mark.parametrize(
    ("content", "saying"),
    [
        ("", "is empty"),
        (
            "Title\nreference,amount\na,1\n",
            "no header has the column ref; .* 'reference', 'amount'",
        ),
        ("ref,amount,Amount\na,1,2\n", "two columns"),
        ("ref,amount\na,1,200.50\n", "row 2 has more cells"),
        ("ref;amount\na;1,5\nb;2.5\n", "different ways"),
        ("ref,amount\na,1\nb,about 5\n", "row 3: 'about 5' is not an amount"),
        ("ref,amount\na,1e30\n", "row 2: .* at most 20 digits"),
        ("ref,amount,date\na,1,2026-02-30\n", "row 2: '2026-02-30' is not a date"),
        ('ref,amount,memo\na,1,"open\nb,2,x\n', "row 2: a quote is left open"),
        (b"PK\3\4 cut off", "as a workbook"),
        (b"PAR1 cut off", "as Parquet"),
    ],
)
def test_a_bad_ledger_is_refused_with_its_cause(path, content, saying):
    with pytest.raises(UsageError, match=saying):
        read(path, content)


def test_only_a_row_that_adds_up_passes_for_a_total(path):
    rows, told = read(path, "payee,ref,amount\nx,a,5\nTotal,,70\ny,,6\n")
    assert rows == [("a", "5", None), (None, "6", None)]
    assert [(t["stated"], t["added"], t["ties"]) for t in told["own_totals"]] == [(70, 5, False)]


def test_a_workbooks_error_is_refused_as_it_is_in_csv(path):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ("ref", "amount", "date"))
        sheet.write_row(1, 0, ("a", 1))
        sheet.write_formula(1, 2, "=NA()", None, "#N/A")
    with pytest.raises(UsageError, match="row 2: '#N/A' is not a date"):
        read(path)


def test_a_long_cell_is_a_row_like_any_other(path):
    rows, told = read(path, f"ref,amount\n{'x' * 130_000}\nsee note 2\n")
    assert (rows, told["notes"]) == ([("x" * 130_000, None, None)], 1)


def test_a_ledger_in_a_bucket(monkeypatch, path):
    pq.write_table(pa.table(list(zip(*ROWS, strict=True)), ["ref", "amount", "date"]), path)
    with xlsxwriter.Workbook(workbook := path.with_name("book")) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([("ref", "amount", "date"), *ROWS]):
            sheet.write_row(number, 0, row)
    with Mock().serving(monkeypatch) as mock:
        mock.objects = {
            "a": SAVED["German Excel"],
            "b": path.read_bytes(),
            "c": workbook.read_bytes(),
        }
        assert [read(f"s3://{mock.name}/{key}")[0] for key in "abc"] == [ROWS] * 3
