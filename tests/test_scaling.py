"""What only a large store or a cluster would reach, brought about on a small one."""

import os

import pytest

import receipt_audit
from receipt_audit.storage import paging, parts, pieces, runs
from receipt_audit.transforms import gather, shuffle, verify

import issuer as make
from support import GATEWAY, KEY, comparable


@pytest.fixture
def many(store):
    """One receipt to a file, with its evidence in another, around one large file."""
    for number in range(40):
        store.put(f"{number:02}.json", KEY.gsr(f"g{number}"))
        store.put(f"{number:02}-output.json", make.output_evidence(f"g{number}"))
    store.put("20.jsonl", *(KEY.gsr(f"large{number}") for number in range(60)))
    steps = make.leaves("run", ["g1", "g2", "large3"])
    store.put("acr.jsonl", KEY.acr("run", steps), steps, *make.proofs(["g1", "g2", "g3"]))
    store.put("mandate.json", GATEWAY.mandate(limits={"max_calls": 2}))
    for name in "abc":
        store.put(f"{name}.jsonl", GATEWAY.receipt(name), *GATEWAY.sources(name))
    return store


def shrink(monkeypatch):
    monkeypatch.setattr(paging, "_PAGE_ITEMS", 7)
    monkeypatch.setattr(pieces, "_LEAST_COST", 20_000)
    monkeypatch.setattr(pieces, "_MOST_COST", 160_000)
    monkeypatch.setattr(gather, "_BUCKET_BYTES", 20_000)


def test_many_pages_tasks_and_buckets_give_the_rows_of_one(many, monkeypatch):
    plain = receipt_audit.run(many.archive, many.trust, many.folder / "plain")
    shrink(monkeypatch)
    paged = many.run()
    assert comparable(paged.run_dir) == comparable(plain.run_dir)
    for name in ("archives", "receipts"):
        assert len(list(many.out.glob(f"runs/*/{name}/*.parquet"))) > 2

    (many.archive / "03.json").rename(many.archive / "zz.json")
    (many.archive / "31.json").unlink()
    many.put("17a.json", KEY.gsr("new"))
    assert (many.run().reused, many.changes()) == (plain.receipts - 1, [("g31", "missing")])
    full = receipt_audit.run(many.archive, many.trust, many.folder / "plain", full=True)
    assert comparable(many.last.run_dir) == comparable(full.run_dir)
    assert comparable(many.backfill().run_dir) == comparable(full.run_dir)


@pytest.mark.parametrize("finished", [1, 3])
def test_a_failed_run_resumes_across_pages(many, monkeypatch, finished):
    plain = receipt_audit.run(many.archive, many.trust, many.folder / "plain")
    shrink(monkeypatch)
    read, left = verify._verify, iter(range(finished, -1, -1))
    with monkeypatch.context() as patch:
        patch.setattr(verify, "_verify", lambda *task: read(*task) if next(left) else 1 / 0)
        with pytest.raises(Exception, match="division by zero"):
            many.run()
    assert 0 < many.run().reused < 100
    assert comparable(many.last.run_dir) == comparable(plain.run_dir)


def test_a_task_that_runs_twice_changes_nothing(many, monkeypatch):
    """As when a cluster loses a worker just after it has written its parts."""
    twin, ran = many.folder / "twin", set()

    def nights(out):
        receipt_audit.run([many.archive / "20.jsonl", many.archive / "a.jsonl"], many.trust, out)
        return receipt_audit.run(many.archive, many.trust, out)

    plain, begin = nights(twin), shuffle.Shuffle.__init__

    def twice(self, job, work, *channels, name=""):
        def again(task):
            first = shuffle.Task(task.job, "lost", task.key)
            first._inbox, first._layout = task._inbox, task._layout
            first.tally.layout = task.tally.layout
            work(first)
            work(task)

        ran.add(name or work.__name__)
        begin(self, job, again, *channels, name=name or work.__name__)

    monkeypatch.setattr(shuffle.Shuffle, "__init__", twice)
    repeated = nights(many.out)
    assert len(ran) > 5
    assert (comparable(repeated.run_dir), repeated.counts["rows"]) == (
        comparable(plain.run_dir),
        plain.counts["rows"],
    )


def test_small_parts_are_merged_so_that_nights_do_not_pile_up(store):
    for night in range(10):
        store.put(f"{night}.jsonl", KEY.gsr(f"g{night}"))
        store.run()
    first = store.column("first_seen_at")
    assert (store.run().reused, store.column("first_seen_at")) == (10, first)
    assert len(set(first.values())) == 10
    for name in ("history", "receipts"):
        assert len(os.listdir(f"{store.last.run_dir}/{name}")) <= 5


def test_parts_of_few_large_facts_are_not_merged_into_a_huge_one(store, monkeypatch):
    monkeypatch.setattr(parts, "SMALL_ROWS", 8)
    for night in "abcde":
        steps = make.leaves(night, list(map(str, range(50))))
        store.put(f"{night}.jsonl", KEY.acr(night, steps), steps)
        store.run()
    assert len(runs.head(str(store.out)).manifest.facts) == 5


def test_a_run_leaves_no_batches_behind(many, monkeypatch, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    many.cli_run("--workers", 2, expect=3)
    assert (os.listdir(scratch), "work" in os.listdir(many.out)) == ([], False)
