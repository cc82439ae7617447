"""Four receipts in every form of archive, and the means to write more."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sqlite3
import struct
import tarfile
import zipfile
import zlib
from decimal import Decimal

import cramjam
import fastavro
import lz4.block
import lz4.frame
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from receipt_audit.archives.reader import ArchiveReader
from receipt_audit.core.examine import examine
from receipt_audit.verification import pointer_path, reports

import issuer as make
from issuer import edited, line
from support import CALCULATOR, GATEWAY, KEY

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


def table_text(cells, delimiter=",", header=(("n", "doc"),), **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **dialect).writerows([*header, *enumerate(cells)])
    return text.getvalue().encode()


def orc_file(**columns):
    sink = pa.BufferOutputStream()
    orc.write_table(pa.table(columns), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def avro(cells, codec="null", kind="string"):
    schema = {"type": "record", "name": "row", "fields": [{"name": "doc", "type": kind}]}
    fastavro.writer(sink := io.BytesIO(), schema, [{"doc": cell} for cell in cells], codec)
    return sink.getvalue()


def sqlite(cells):
    database = sqlite3.connect(":memory:")
    database.executescript(
        'CREATE TABLE "a""b" (n, doc); CREATE VIEW again AS SELECT * FROM "a""b"'
    )
    database.executemany('INSERT INTO "a""b" VALUES (?, ?)', enumerate(cells))
    database.commit()
    return database.serialize()


def hadoop(compress, data):
    """One block of two chunks."""
    chunks = (bytes(compress(part)) for part in (data[:999], data[999:]))
    return struct.pack(">I", len(data)) + b"".join(struct.pack(">I", len(c)) + c for c in chunks)


def long_window(data):
    """The header of a frame that `zstd --long=31` writes to a pipe, and one raw block."""
    return b"\x28\xb5\x2f\xfd\x00\xa8" + (len(data) << 3 | 1).to_bytes(3, "little") + data


def cri(data, size):
    """A container's log, with the other stream's lines between the pieces."""
    for text in data.split(b"\n")[:-1]:
        for start in range(0, len(text), size):
            tag = b"P" if start + size < len(text) else b"F"
            yield b"2026-08-03T09:00:01.1Z stdout %b %b\n" % (tag, text[start : start + size])
            yield b"2026-08-03T09:00:01.1Z stderr F \n"


def docker(data):
    """Docker's json-file log. It cuts a line at 16 KiB, and replaces each byte that is then no UTF-8."""
    for text in data.split(b"\n")[:-1]:
        for start in range(0, len(text) + 1, 16384):
            piece = (text + b"\n")[start : start + 16384].decode(errors="surrogateescape")
            entry = {"log": re.sub("[\udc80-\udcff]", "\ufffd", piece), "stream": "stdout"}
            yield line(entry | {"time": "2026-08-03T09:00:01.1Z"}) + b"\n"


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
    "joined.zip": zipped(*FILES[2:]) + zipped(*FILES[:2]),
    "zip-in.tar": tar(("in.zip", zipped(*FILES))),
    "frames.jsonl.lz4": lz4.frame.compress(LINES[:999]) + lz4.frame.compress(LINES[999:]),
    "hadoop.json.lz4": hadoop(lambda data: lz4.block.compress(data, store_size=False), LINES),
    "hadoop-snappy": hadoop(cramjam.snappy.compress_raw, LINES) + bytes(4),
    "framed.sz": bytes(cramjam.snappy.compress(LINES)),
    "part.deflate": zlib.compress(LINES[:999]) + zlib.compress(LINES[999:]),
    "long.jsonl.zst": long_window(LINES),
    "wide.txt": LINES.decode().encode("utf-16"),
    "split.log": b"".join(cri(LINES, 700)),
    "pretty-split.log": b"".join(cri(b"".join(data + b"\n" for _, data in FILES), 700)),
    "pretty.log": b"".join(b"[09:00] got " + data + b"\n" for _, data in FILES),
    "suffixed.log": LINES.replace(b"\n", b" [ok\n"),
    "files.zip": zipped(*FILES, ("__MACOSX/._0.json", b"\x00\x05\x16\x07\x00\x02")),
}
EXPORTS = {
    "text.parquet": (parquet(n=range(4), doc=TEXTS), "/doc"),
    "json.parquet": (parquet(doc=pa.array(TEXTS, pa.json_())), "/doc"),
    "nested.parquet": (parquet(doc=[f'{{"a/b":{text}}}' for text in TEXTS]), "/doc/a~1b"),
    "excel.CSV": (BOM + table_text([data.decode() for _, data in FILES], ";"), "/doc"),
    "one-column.tsv": ("\n".join(["doc", *TEXTS]).encode(), "/doc"),
    "dump.csv.gz": (gzip.compress(table_text(map(jsonb, RECORDS))), "/doc"),
    "titled.csv": (b"sep=;\r\nAugust;\r\n;\r\n" + table_text(TEXTS, ";"), "/doc"),
    "joined.csv": (table_text(TEXTS[:2]) + table_text(TEXTS[2:]), "/doc"),
    "unicode.txt": (table_text(TEXTS, "\t").decode().encode("utf-16"), "/doc"),
    "spark.csv": (table_text(TEXTS, header=(), doublequote=False, escapechar="\\"), "/#2"),
    "a.orc": (orc_file(n=range(4), doc=TEXTS), "/doc"),
    "a.db": (sqlite([*TEXTS[:3], TEXTS[3].encode()]), "/doc"),
    "beside.parquet": (parquet(doc=TEXTS, note=['{"a":1}'] * 4, tags=[["x"]] * 4), "/doc"),
    "parquet-in.tgz": (gzip.compress(tar(("a.parquet", parquet(doc=TEXTS)))), "/doc"),
    **{f"{c}.avro": (avro(TEXTS, c), "/doc") for c in ("null", "deflate", "snappy", "xz")},
    "objects.jsonl": (b"\n".join(line({"row": {"doc": r}}) for r in RECORDS), "/row/doc"),
    "texts.json": (json.dumps([{"doc": text} for text in TEXTS]).encode(), "/doc"),
}


def read(store, name, data, at=None):
    """Return the reports of a file's receipts in the order of their places, and its reader."""
    (store.archive / name).write_bytes(data)
    reader, trust = ArchiveReader(str(store.archive / name), pointer_path(at)), store.trust
    found = reports(examine(reader, trust.policy), [], trust)[0]
    return sorted(found, key=lambda report: (report.member or "", report.position)), reader
