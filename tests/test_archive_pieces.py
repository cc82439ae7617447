"""Files that grow, that are shared among workers, and that are packed together."""

import gzip
import os
import random

import pytest
from archive_forms import LINES, RECORDS

from receipt_audit.archives.reader import ArchiveReader, Piece, splits_by_bytes
from receipt_audit.storage import files

import issuer as make
from issuer import line
from support import CALCULATOR, KEY, comparable


@pytest.mark.parametrize("prefix", [b"", b"09:00 INFO "])
def test_a_last_line_that_is_cut_at_any_byte_is_unfinished(tmp_path, prefix):
    path, last = tmp_path / "a.log", prefix + line(RECORDS[2])
    for cut in range(1, len(last) + 1):
        path.write_bytes(last + b"\n" + last[:cut])
        reader = ArchiveReader(str(path))
        found = len(list(reader)), [problem.status for problem in reader.problems]
        assert found == ((2, []) if cut == len(last) else (1, ["unfinished"])), cut


def replaced(path):
    path.with_name("new").write_bytes(path.read_bytes() + LINES)
    path.with_name("new").replace(path)


def appended(path):
    with path.open("ab") as file:
        file.write(LINES)


@pytest.mark.parametrize("piece", [Piece(), Piece(0, 2), Piece(1, 2, True), Piece(2, 2, True)])
@pytest.mark.parametrize(
    "change",
    [
        appended,
        replaced,
        lambda path: path.write_bytes(LINES[:-9]),
        lambda path: path.write_bytes(LINES.upper() * 3),
    ],
)
def test_a_file_may_grow_while_it_is_read_and_change_in_no_other_way(
    tmp_path, monkeypatch, piece, change
):
    (path := tmp_path / "a.jsonl").write_bytes(LINES * 2 + LINES[:99])
    assert splits_by_bytes(str(path))
    expected, reader = (ArchiveReader(str(path), piece=piece) for _ in range(2))
    records, version = list(expected), files.version
    monkeypatch.setattr(files, "version", lambda address: (change(path), version(address))[1])
    if change is appended:
        assert (list(reader), reader.grew) == (records, True)
        assert (reader.problems, reader.sha256) == (expected.problems, expected.sha256)
    else:
        with pytest.raises(files.ChangedError):
            list(reader)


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


def test_many_small_files_are_packed_and_reused_one_by_one(store):
    for number in range(300):
        store.put(f"{number % 7}/{number}.json", CALCULATOR.receipt(str(number)))
    assert (store.run().valid, len(os.listdir(store.out / "facts"))) == (300, 1)
    store.put("0/0.json", RECORDS[0])
    (store.archive / "1/1.json").unlink()
    assert (store.run().valid, store.last.reused, len(store.changes())) == (299, 298, 2)
