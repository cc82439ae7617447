"""What only a large store would reach, brought about on a small one: pages, buckets and the queue."""

import threading
from types import SimpleNamespace

import pytest

import receipt_audit
from receipt_audit.engine import exchange, gathering, paging, planning, queue, verifying

import issuer as make
from support import KEY, comparable


@pytest.fixture
def many(store):
    """One receipt to a file, with its evidence in another, around one large file."""
    for number in range(40):
        store.put(f"{number:02}.json", KEY.gsr(f"g{number}"))
        store.put(f"{number:02}-output.json", make.output_evidence(f"g{number}"))
    store.put("20.jsonl", *(KEY.gsr(f"large{number}") for number in range(60)))
    return store


def shrink(monkeypatch):
    monkeypatch.setattr(paging, "_PAGE_ITEMS", 7)
    monkeypatch.setattr(planning, "_LEAST_COST", 20_000)
    monkeypatch.setattr(planning, "_MOST_COST", 160_000)
    monkeypatch.setattr(gathering, "_BUCKET_BYTES", 20_000)
    monkeypatch.setattr(exchange, "_SHORT_DICTIONARY", 1)


def test_many_pages_tasks_and_buckets_give_the_rows_of_one(many, monkeypatch):
    plain = receipt_audit.run(many.archive, many.trust, many.folder / "plain")
    shrink(monkeypatch)
    paged = many.run()
    assert comparable(paged.run_dir) == comparable(plain.run_dir)
    for name in ("archives", "receipts", "history"):
        assert len(list(many.out.glob(f"runs/*/{name}/*.parquet"))) > 2

    (many.archive / "03.json").rename(many.archive / "zz.json")
    (many.archive / "31.json").unlink()
    many.put("17a.json", KEY.gsr("new"))
    assert (many.run().reused, many.changes()) == (99, [("g31", "missing")])
    full = receipt_audit.run(many.archive, many.trust, many.folder / "plain", full=True)
    assert comparable(many.last.run_dir) == comparable(full.run_dir)
    assert comparable(many.backfill().run_dir) == comparable(full.run_dir)


@pytest.mark.parametrize("finished", [1, 5])
def test_a_failed_run_resumes_across_pages(many, monkeypatch, finished):
    plain = receipt_audit.run(many.archive, many.trust, many.folder / "plain")
    shrink(monkeypatch)
    verify = verifying.verify_task
    with monkeypatch.context() as patch:
        patch.setattr(
            verifying, "verify_task", lambda job, n: verify(job, n) if n < finished else 1 / 0
        )
        with pytest.raises(Exception, match="division by zero"):
            many.run()
    assert 0 < many.run().reused < 100
    assert comparable(many.last.run_dir) == comparable(plain.run_dir)


def test_the_queue_gives_each_task_to_one_worker(tmp_path):
    job, taken = SimpleNamespace(queue=tmp_path), []
    workers = [
        threading.Thread(target=queue.serve, args=(job, "stage", ticket, 5000, taken.append))
        for ticket in range(8)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert sorted(taken) == list(range(5000))


def test_after_a_failure_the_queue_hands_out_no_more(tmp_path):
    job, taken = SimpleNamespace(queue=tmp_path), []
    with pytest.raises(ZeroDivisionError):
        queue.serve(job, "stage", 0, 10, lambda task: 1 / (task - 3))
    queue.serve(job, "stage", 1, 10, taken.append)
    assert taken == []
