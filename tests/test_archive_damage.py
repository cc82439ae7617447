"""Archives that are cut off, corrupt or past a limit."""

import bz2
import gzip
import os
import signal
import subprocess
import sys
import zlib

import lz4.block
import lz4.frame
import pytest
from archive_forms import (
    EXPECTED,
    EXPORTS,
    FILES,
    FORMS,
    LINES,
    RECORDS,
    TEXTS,
    avro,
    read,
    table_text,
    tar,
    zipped,
    zstd,
)

from receipt_audit.archives import orc_process
from receipt_audit.errors import StorageError

from issuer import line
from support import CLI, KEY


@pytest.mark.parametrize(
    "junk", [b"{", b'{"a":1,', b"[1,2]", b"\x00\x00\x00\x00\x00", b"header", b'{"cut":"off']
)
def test_a_broken_first_line_does_not_swallow_the_rest(store, junk):
    found, _ = read(store, "a.jsonl", junk + b"\n\n" + LINES)
    assert [(report.position, report.integrity) for report in found[1:]] == list(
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
    "after.zip": (zipped(*FILES) + LINES, 4),
    "unlisted.zip": (zipped(*FILES)[:-30] + zipped(FILES[0]), 1),
    "cut.jsonl.lz4": (lz4.frame.compress(LINES)[:-2], 4),
    "cut.snappy": (FORMS["hadoop-snappy"][:-2], 4),
    "cut.avro": (avro(TEXTS)[:-5], 0),
    "cut.orc": (EXPORTS["a.orc"][0][:-5], 0),
    "cut.db": (EXPORTS["a.db"][0][:5000], 0),
    "cut.csv": (table_text(TEXTS)[:-99], 3),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named_and_what_came_before_is_kept(store, name):
    found, reader = read(store, name, DAMAGED[name][0])
    assert (reader.problems[0].status, len(found)) == ("damaged", DAMAGED[name][1])


@pytest.mark.parametrize("form", [b'{"a":"%b"}\n%b', b'["%b",\n%b]'])
def test_a_huge_record_meets_the_limit_and_the_reading_goes_on(store, form):
    found, _ = read(store, "a.jsonl", form % (b"x" * (17 << 20), line(RECORDS[0])))
    assert [report.reason for report in found] == ["RECORD_TOO_LARGE", "SIGNATURE_VALID"]


@pytest.mark.slow
@pytest.mark.parametrize("filling", [b"x", b"\n", b" ", b"{}\n"])
def test_a_bomb_meets_a_limit_under_a_memory_cap(store, filling):
    (store.archive / "bomb.jsonl.zst").write_bytes(zstd(LINES) + zstd(filling * (16 << 20)) * 100)
    process = subprocess.Popen([CLI, *store.command()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert (os.waitstatus_to_exitcode(status), usage.ru_maxrss < 1 << 20) == (3, True)
    assert "limit" in store.table("archives")[0]["detail"]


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


def test_a_crash_of_the_orc_reader_costs_one_file(store):
    """The bytes that crash it differ between releases of Arrow, so a signal stands in for them."""

    def outcome(signalled=None):
        if signalled:
            orc_process._READERS[os.getpid()].send_signal(signalled)
        found, reader = read(store, "a.orc", EXPORTS["a.orc"][0])
        return len(found), [problem.detail for problem in reader.problems]

    assert outcome() == (4, [])
    assert outcome(signal.SIGSEGV) == (0, ["it is corrupt (it crashes Arrow's ORC reader)"])
    assert outcome() == (4, [])
    with pytest.raises(StorageError, match="ended with -9"):
        outcome(signal.SIGKILL)
