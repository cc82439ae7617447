"""Which files are read, skipped and refused."""

import gzip
import io
import os
import random
import tarfile

import pytest
from archive_forms import LINES, RECORDS, TEXTS, avro, parquet, read, table_text, zipped

from receipt_audit.archives.selection import Selection

import issuer as make
from issuer import line
from support import cli, refused


def linked():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        header = tarfile.TarInfo("a.jsonl")
        header.type, header.linkname = tarfile.SYMTYPE, "elsewhere"
        archive.addfile(header)
    return buffer.getvalue()


PROSE = "Les reçus des agents, with a {brace}.\n".encode() * 9000
NOT_READ = {
    "a.json": (LINES.decode().encode("utf-16-be"), "unreadable", "UTF-16-BE"),
    "a.gz": (b"<html>Access denied</html>", "unreadable", "not of the format"),
    "a.7z": (b"7z\xbc\xaf\x27\x1c" + LINES, "unreadable", "7z"),
    "a.bin": (bytes(range(128, 256)) * 40, "unreadable", "binary"),
    "noise.json": (random.Random(0).randbytes(9000), "unreadable", "binary"),
    "late.txt": (PROSE + gzip.compress(LINES), "unreadable", "binary"),
    "hex.csv": (b"doc\n\\x" + LINES.hex().encode(), "unreadable", "like a receipt"),
    "a.xlsx": (zipped(("[Content_Types].xml", b"")), "unreadable", "Office"),
    "a.db-wal": (b"\x37\x7f\x06\x82" + LINES, "unreadable", "write-ahead"),
    "link.tar": (linked(), "unreadable", "link"),
    "loop.avro": (avro([None], kind=["null", "row"]), "unreadable", "recursive"),
    "nulls.avro": (avro([[]], kind={"type": "array", "items": "null"}), "unreadable", "empty"),
    "a.jsonl.sha256": (b"0" * 64 + b"  a.jsonl", "skipped", "no receipt"),
    "README.md": (PROSE + b'Use\n{"level": 1}\n', "skipped", "no receipt"),
    "latin.txt": (PROSE.decode().encode("latin-1"), "skipped", "no receipt"),
    "_SUCCESS": (b"", "skipped", "empty"),
    ".part.crc": (b"crc\0\0\0\2\0\x9a\1", "skipped", "checksum"),
    "_committed_1": (b'{"added":["part-0.json"]}', "skipped", "no receipt"),
    "ledger.csv": (table_text(["1.50", "2"]), "skipped", "no receipt"),
    "ledger.parquet": (parquet(n=[1], id=[bytes(range(16))]), "skipped", "no receipt"),
}


@pytest.mark.parametrize("name", NOT_READ)
def test_only_what_can_hold_no_receipt_is_skipped(store, name):
    data, status, saying = NOT_READ[name]
    found, reader = read(store, name, data)
    assert (len(found), [(p.status, saying in p.detail) for p in reader.problems]) == (
        0,
        [(status, True)],
    )


HIDING = {
    "notes.txt": PROSE + line(RECORDS[1]) + b"\n",
    "._a.json": b"\x00\x05\x16\x07\n" + line(RECORDS[1]),
    "_committed_1": b'{"added":[]}\n' + line(RECORDS[1]),
    "late.csv": table_text([*["none"] * 500, TEXTS[1]]),
    "hole.jsonl": bytes(17 << 20) + line(RECORDS[1]) + b"\n",
    "column.parquet": parquet(doc=TEXTS[:1], other=TEXTS[1:2]),
}


@pytest.mark.parametrize("name", HIDING)
def test_a_forgery_has_nowhere_to_hide(store, name):
    found, _ = read(store, name, HIDING[name], "/doc")
    assert [report.receipt_id for report in found if report.integrity == "invalid"] == ["b"]


def test_verify_names_what_it_did_not_read_and_a_failure_outranks_retry(store):
    def verify(*more, expect):
        return cli("verify", store.archive, "--trust", store.policy, *more, expect=expect).stderr

    (store.archive / "app.log").write_bytes(b"started\n09:00 " + line(RECORDS[0]) + b"\n")
    (store.archive / "logo.bin").write_bytes(NOT_READ["a.bin"][0])
    assert "unreadable" in verify("--log", "*.log", expect=4)
    told = verify("--log", "*.log", "--exclude", "*.bin", expect=0)
    assert "chatter: 1" in told and "excluded" in told
    (store.archive / "gone.jsonl").symlink_to("nowhere")
    verify("--log", "*.log", "--exclude", "*.bin", expect=1)
    store.put("z.jsonl", RECORDS[1])
    assert "gone.jsonl" in verify(expect=3)
    refused("verify", "a", "--trust", store.policy, "--receipt-at", "doc", saying="such as /doc")


def test_globs_are_relative_to_the_input():
    selection = Selection(["/srv/tmp/a", "s3://b/p/*/x.json"], ["tmp", "old/*.gz"], ["d/**/e"])
    names = {"/srv/tmp/a/r": False, "/srv/tmp/a/q/tmp/r": True, "/srv/tmp/a/q/old/r.gz": False}
    assert {name: selection.excludes(name) for name in names} == names
    assert selection.excludes("s3://b/p/old/r.gz") and selection.is_log("/srv/tmp/a/d/e/r")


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
