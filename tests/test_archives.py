"""Archives as people keep them, and as they get damaged."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys
import tarfile
import zipfile
import zlib
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from receipt_audit.archives.reader import ArchiveReader, Piece

import issuer as make
from issuer import edited, line
from support import CALCULATOR, CLI, GATEWAY, KEY, cli, comparable, refused

RECORDS = [
    KEY.gsr("a", note='line\u2028separator, "quotes" ]} and \\', small=1e-7, large=1e21, whole=2.0),
    edited(KEY.gsr("b"), "/payment/asset", "DAI"),
    CALCULATOR.receipt("c"),
    GATEWAY.receipt("d", **make.purchase()),
]
EXPECTED = ["valid", "invalid", "valid", "valid"]
LINES = b"".join(line(record) + b"\n" for record in RECORDS)
BOM = b"\xef\xbb\xbf"


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def tar(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def zipped(*members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return buffer.getvalue()


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def table_text(cells, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("n", "doc"), *enumerate(cells)])
    return text.getvalue().encode()


def jsonb(value):
    """What PostgreSQL gives back: members by length, spaces, and numbers with no exponent."""
    if isinstance(value, dict):
        names = sorted(value, key=lambda name: (len(name), name))
        return "{" + ", ".join(f"{jsonb(name)}: {jsonb(value[name])}" for name in names) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(jsonb, value))}]"
    return (
        f"{Decimal(repr(value)):f}"
        if isinstance(value, float)
        else json.dumps(value, ensure_ascii=False)
    )


FILES = [(f"{n}.json", json.dumps(record, indent=2).encode()) for n, record in enumerate(RECORDS)]
TEXTS = [line(record).decode() for record in RECORDS]
FORMS = {
    "windows.jsonl": BOM + b"\r\n" + LINES.replace(b"\n", b"\r\n\r\n").rstrip(),
    "joined.jsonl": b"".join(BOM + line(record) + b"\n" for record in RECORDS),
    "UPPER.JSONL.GZ": gzip.compress(LINES),
    "lines.json": LINES,
    "no-extension": LINES,
    "jsonb.ndjson": "\n".join(map(jsonb, RECORDS)).encode(),
    "pretty.jsonl": b"\n".join(data for _, data in FILES),
    "glued.json": LINES.replace(b"\n", b""),
    "glued.jsonl": LINES.replace(b"\n", b"\r"),
    "rotated.jsonl.1": LINES,
    "array.json": json.dumps(RECORDS).encode(),
    "array.jsonl": BOM + json.dumps(RECORDS, indent="\t").encode().replace(b"\n", b"\r\n"),
    "element-a-line.json": b"[\n" + LINES.strip().replace(b"\n", b",\n") + b"\n]\n",
    "members.jsonl.gz": gzip.compress(LINES[:999]) + gzip.compress(LINES[999:]),
    "frames.jsonl.zst": zstd(LINES[:999]) + zstd(LINES[999:]),
    "streams.jsonl.bz2": bz2.compress(LINES[:999]) + bz2.compress(LINES[999:]),
    "a.jsonl.xz": lzma.compress(LINES),
    "files.tar": tar(*FILES),
    "joined.tar": tar(*FILES[:2]) + tar(*FILES[2:]),
    "same-name.tgz": gzip.compress(tar(*(("r.json", data) for _, data in FILES))),
    "nested.tar.zst": zstd(tar(("../../escape.jsonl.gz", gzip.compress(LINES)))),
    "nameless.zip": zipped((zipfile.ZipInfo(""), LINES)),
    "files.zip": zipped(*FILES, ("__MACOSX/._0.json", b"\x00\x05\x16\x07\x00\x02")),
}
EXPORTS = {
    "text.parquet": (parquet(n=range(4), doc=TEXTS), "/doc"),
    "json.parquet": (parquet(doc=pa.array(TEXTS, pa.json_())), "/doc"),
    "nested.parquet": (parquet(doc=[f'{{"a/b":{text}}}' for text in TEXTS]), "/doc/a~1b"),
    "excel.CSV": (BOM + table_text([data.decode() for _, data in FILES], ";"), "/doc"),
    "one-column.tsv": ("\n".join(["doc", *TEXTS]).encode(), "/doc"),
    "dump.csv.gz": (gzip.compress(table_text(map(jsonb, RECORDS))), "/doc"),
    "objects.jsonl": (b"\n".join(line({"row": {"doc": r}}) for r in RECORDS), "/row/doc"),
    "texts.json": (json.dumps([{"doc": text} for text in TEXTS]).encode(), "/doc"),
}


def audited(store, name, data, **options):
    (store.archive / name).write_bytes(data)
    store.run(**options)
    rows = sorted(store.table("receipts"), key=lambda row: (row["member"] or "", row["position"]))
    return rows, store.table("archives")


@pytest.mark.parametrize("name", [*FORMS, *EXPORTS])
def test_every_form_gives_the_same_verdicts(store, name):
    data, at = EXPORTS.get(name) or (FORMS[name], None)
    rows, archives = audited(store, name, data, receipt_at=at)
    assert [row["integrity"] for row in rows] == EXPECTED
    assert len({row["record_id"] for row in rows}) == 4
    assert [archives[0][n] for n in ("status", "records", "bytes", "sha256")] == [
        "read",
        4,
        len(data),
        make.sha(data),
    ]
    assert sorted(path.name for path in store.folder.iterdir()) == ["archive", "out", "trust"]


@pytest.mark.parametrize(
    "junk", [b"{", b'{"a":1,', b"[1,2]", b"\x00\x00\x00\x00\x00", b"header", b'{"cut":"off']
)
def test_a_broken_first_line_does_not_swallow_the_rest(store, junk):
    rows, _ = audited(store, "a.jsonl", junk + b"\n\n" + LINES)
    assert [(row["position"], row["integrity"]) for row in rows[1:]] == list(
        zip(range(3, 7), EXPECTED, strict=True)
    )


def test_a_cut_off_gzip_keeps_every_record_before_the_cut(store):
    whole = gzip.compress(b"".join(line(KEY.gsr(f"g{n}")) + b"\n" for n in range(90)))
    cut = whole[: len(whole) * 7 // 8]
    (store.archive / "a.jsonl.gz").write_bytes(cut)
    for reused in (False, True):
        summary = store.cli_run(expect=3)
        assert (
            summary["receipts"]
            == summary["valid"]
            == zlib.decompressobj(31).decompress(cut).count(b"\n")
        )
        assert (bool(summary["reused"]), store.table("archives")[0]["status"]) == (
            reused,
            "damaged",
        )


def swallowing(data):
    """Give the directory's first entry a comment so long that it takes in the other entries."""
    place = data.index(b"PK\x01\x02") + 32
    return data[:place] + b"\xff" + data[place + 1 :]


DAMAGED = {
    "crc.jsonl.gz": (gzip.compress(LINES)[:-8] + bytes(8), 4),
    "trailing.jsonl.gz": (gzip.compress(LINES) + LINES, 4),
    "trailing.jsonl.bz2": (bz2.compress(LINES) + b"{}", 4),
    "cut.jsonl.zst": (zstd(LINES) + zstd(LINES)[:99], 4),
    "cut.jsonl.bz2": (bz2.compress(LINES) + bz2.compress(LINES)[:99], 4),
    "empty.jsonl.gz": (b"", 0),
    "in-member.tar": (tar(("a.jsonl", LINES))[: 512 + len(LINES) - 9], 3),
    "at-header.tar": (tar(*FILES)[: len(tar(FILES[0]).rstrip(b"\0")) // 512 * 512 + 512], 1),
    "directory.zip": (swallowing(zipped(*FILES)), 1),
    "cut.zip": (zipped(*FILES)[:-30], 0),
    "cut.parquet": (EXPORTS["text.parquet"][0][:-9], 0),
    "cut.json": (FORMS["array.json"][:-1], 4),
    "cut.csv": (table_text(TEXTS)[:-99], 3),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named_and_what_came_before_is_kept(store, name):
    store.put("z.jsonl", KEY.gsr("beside"))
    rows, archives = audited(store, name, DAMAGED[name][0], receipt_at="/doc")
    assert (archives[0]["status"], archives[0]["records"], len(rows) - 1) == (
        "damaged",
        *[DAMAGED[name][1]] * 2,
    )
    assert "ARCHIVE_DAMAGED" in {row["code"] for row in store.table("exceptions")}


@pytest.mark.parametrize(
    ("name", "data", "status", "saying"),
    [
        ("a.jsonl", LINES.decode().encode("utf-16"), "unreadable", "UTF-16"),
        ("a.json", LINES.decode().encode("utf-16-be"), "unreadable", "UTF-16-BE"),
        ("a.txt", LINES.decode().encode("utf-16"), "unreadable", "UTF-16"),
        ("a.zip", zipped(("in.jsonl", LINES.decode().encode("utf-32"))), "unreadable", "UTF-32"),
        ("a.tar", tar(("in.zip", zipped(*FILES))), "unreadable", "cannot be streamed"),
        ("a.gz", b"<html>Access denied</html>", "unreadable", "not of the format"),
        ("a.jsonl.lz4", b"\x04\x22\x4d\x18" + LINES, "unreadable", "lz4 is not supported"),
        ("a.jsonl.sha256", b"0" * 64 + b"  a.jsonl", "skipped", "not JSON"),
        ("README.md", b"# Notes", "skipped", "not JSON"),
        ("a.csv", table_text(TEXTS), "skipped", "--receipt-at"),
        ("a.parquet", EXPORTS["text.parquet"][0], "skipped", "--receipt-at"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_what_is_not_read_is_listed_with_the_reason(store, name, data, status, saying):
    (store.archive / name).write_bytes(data)
    refused(*store.command(), saying=saying)
    assert not store.out.exists()
    store.put("z.jsonl", RECORDS[0])
    assert store.run().exit_code() == (1 if status == "unreadable" else 0)
    assert [
        row["status"] for row in store.table("archives") if saying in (row["detail"] or "")
    ] == [status]


def test_a_wrong_column_is_named(store):
    (store.archive / "a.csv").write_bytes(table_text(TEXTS))
    refused(
        *store.command("--receipt-at", "/receipt"),
        saying="no single column 'receipt', only ['n', 'doc']",
    )
    refused(*store.command("--receipt-at", "doc"), saying="such as /doc")


def test_typed_columns_cannot_make_a_genuine_receipt_invalid(store):
    rows, _ = audited(
        store, "a.parquet", parquet(doc=[KEY.gsr("a", extra=1), KEY.gsr("b")]), receipt_at="/doc"
    )
    assert [(row["integrity"], row["reason"]) for row in rows] == [
        ("valid", "SIGNATURE_VALID"),
        ("unknown", "RECORD_REBUILT"),
    ]


@pytest.mark.parametrize("form", [b'{"a":"%b"}\n%b', b'["%b",\n%b]'])
def test_a_huge_record_meets_the_limit_and_the_run_goes_on(store, form):
    rows, _ = audited(store, "a.jsonl", form % (b"x" * (17 << 20), line(RECORDS[0])))
    assert [row["reason"] for row in rows] == ["RECORD_TOO_LARGE", "SIGNATURE_VALID"]


@pytest.mark.parametrize("filling", [b"x", b"\n", b" ", b"{}\n"])
def test_a_bomb_meets_a_limit_under_a_memory_cap(store, filling):
    (store.archive / "bomb.jsonl.zst").write_bytes(zstd(LINES) + zstd(filling * (16 << 20)) * 100)
    process = subprocess.Popen([CLI, *store.command()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert (os.waitstatus_to_exitcode(status), usage.ru_maxrss < 1 << 20) == (3, True)
    assert "limit" in store.table("archives")[0]["detail"]


@pytest.mark.parametrize("seed", range(20))
def test_pieces_of_a_file_hold_each_line_once(tmp_path, seed):
    chance = random.Random(seed)
    path = tmp_path / "a.jsonl"
    path.write_bytes(
        b'{"a":1}\n' + b"\n".join(b"7" * chance.choice([0, 1, 5, 90]) for _ in range(250))
    )
    whole = [(record.position, record.data) for record in ArchiveReader(str(path))]
    shares, by_bytes, found, before = chance.randint(2, 300), seed % 2 == 0, [], 0
    for number in range(shares):
        reader = ArchiveReader(str(path), piece=Piece(number, shares, by_bytes))
        found += [(before + record.position, record.data) for record in reader]
        before += reader.lines
    assert sorted(found) == whole


@pytest.mark.parametrize("name", ["big.jsonl", "big.jsonl.gz", "big.json"])
def test_one_large_file_is_shared_among_the_workers(store, name):
    lines = [line(KEY.gsr(f"g{number}")) for number in range(1200)]
    data = b"[%b]" % b",".join(lines) if name == "big.json" else b"\n\n".join(lines)
    (store.archive / name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    split = store.run(workers=2)
    assert (split.valid, len(os.listdir(store.out / "facts")) > 1) == (1200, True)
    assert store.table("archives")[0]["sha256"] == make.sha((store.archive / name).read_bytes())
    assert comparable(split.run_dir) == comparable(store.run(workers=1, full=True).run_dir)


def test_folders_globs_links_and_awkward_names(store):
    store.archive = store.archive / "our receipts [2026] été"
    store.out = store.archive / "out=1 'é' [x]"
    store.put("deep/ü 1.jsonl", RECORDS[0])
    make.write_lines(store.folder / "elsewhere" / "b.jsonl", [RECORDS[2]])
    (store.archive / "link").symlink_to(store.folder / "elsewhere")
    (store.archive / "loop").symlink_to(store.archive)
    for _ in range(2):
        assert store.cli_run("--workers", 2, expect=0)["receipts"] == 2
    assert (
        cli("query", store.out, "SELECT count(*) n FROM receipts", "--json").stdout == '{"n": 2}\n'
    )
    assert (
        store.run([f"{store.folder}/archive/*/d*/*1.jsonl", store.archive / "deep"]).receipts == 1
    )
    os.mkfifo(store.archive / "pipe.jsonl")
    (store.archive / "dangling.jsonl").symlink_to("nowhere")
    (store.archive / os.fsdecode(b"\xff.jsonl")).write_bytes(LINES)
    assert store.run().counts["archives"]["unreadable"] == 3


def test_many_small_files_are_packed_and_reused_one_by_one(store):
    for number in range(300):
        store.put(f"{number % 7}/{number}.json", CALCULATOR.receipt(str(number)))
    assert (store.run().valid, len(os.listdir(store.out / "facts"))) == (300, 1)
    store.put("0/0.json", RECORDS[0])
    (store.archive / "1/1.json").unlink()
    assert (store.run().valid, store.last.reused, len(store.changes())) == (299, 298, 2)


def test_a_damaged_parquet_page_header_takes_no_more_memory_than_the_file(tmp_path):
    script = """if True:
        import sys
        from receipt_audit.archives.reader import ArchiveReader
        data = open(sys.argv[1], "rb").read()
        for place in range(250):
            open(sys.argv[1], "wb").write(data[:place] + b"\\xfe\\xff\\xff\\xff\\x07" + data[place + 5 :])
            list(ArchiveReader(sys.argv[1], ("doc",)))
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    (tmp_path / "a.parquet").write_bytes(EXPORTS["text.parquet"][0])
    assert (
        int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.parquet"]))
        < 500_000
    )
