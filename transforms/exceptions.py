"""Write `exceptions` and `closed`: what is wrong, whether it is new or waived, and what has ended."""

from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit import columns
from receipt_audit.archives.selection import Selection, matches
from receipt_audit.columns import NEVER
from receipt_audit.core import alerts
from receipt_audit.core.alerts import InForce, Waivers
from receipt_audit.schemas.tables import CLOSED, COUNT, EXCEPTIONS, TEXT, TIME, layout
from receipt_audit.storage import files, history, parts, tables
from receipt_audit.transforms.channels import ENDED, LABELLED_EXCEPTIONS, RAISED
from receipt_audit.transforms.shuffle import Notes, Rows, Task

#: The path of a part of the last run's `exceptions`, and the rows of those parts.
EARLIER_PARTS = Notes("earlier exceptions", str)
REPORTED = Rows("reported", LABELLED_EXCEPTIONS)
#: Parts of the last run's `closed`, which become one of this run's.
CLOSED_PARTS = Notes("closed parts", list[str])
#: For each shard and issuer, the time of the newest valid receipt. It is dealt by issuer.
NEWEST = Rows("newest", layout(issuer=TEXT, time=COUNT))
#: The findings that the history says are no exception.
EXCUSED = Rows("excused", layout(subject=TEXT, code=TEXT, receipt_id=TEXT))
CHANNELS = (RAISED, EXCUSED, REPORTED, ENDED, CLOSED_PARTS, NEWEST)


def deal_earlier(task: Task) -> None:
    (path,), run = task.notes(EARLIER_PARTS), task.job.previous
    assert run is not None
    table = history.earlier_exceptions(run, path, REPORTED.schema, task.job.policy.formats)
    task.deal(REPORTED, table, "subject")


def send_newest(task: Task, issuers: pa.Array, times: columns.Ints) -> None:
    """An issuer whose receipts are expected gets a row with no time, as it may have no other."""
    task.deal(NEWEST, {"issuer": issuers, "time": times}, "issuer")
    if task.key == 0:
        expected = [n for n, own in task.job.policy.issuers.items() if own.receipts_every_hours]
        task.deal(NEWEST, pa.table({"issuer": pa.array(expected, TEXT)}), "issuer")


def _silent_feeds(task: Task) -> pa.Table:
    """An issuer's name is the subject of its exception, so both fall into one bucket."""
    rows, clock, raised = task.rows(NEWEST), task.layout.clock, []
    looked = (clock.looked or clock.settled) if task.job.backfill else clock.settled
    by_issuer = rows.group_by("issuer", use_threads=False).aggregate([("time", "max")])
    for issuer, newest in zip(
        *(by_issuer[n].to_pylist() for n in ("issuer", "time_max")), strict=True
    ):
        if newest is not None:
            task.tally.count("newest", issuer, newest)
        hours = task.job.policy.issuers[issuer].receipts_every_hours
        if (finding := alerts.silence(issuer, hours, newest, looked)) is not None:
            inputs = task.job.selection.inputs
            store = inputs[0] if len(inputs) == 1 else "the store"
            about = {"issuer": issuer, "subject": issuer, "archive": store, "retry": False}
            raised.append(msgspec.structs.asdict(finding) | about)
    return pa.Table.from_pylist(raised, RAISED.schema)


def _unexcused(task: Task) -> pa.Table:
    """Many receipts may have evidence of one content, so the id counts too, where the row has one."""
    raised, excused = task.rows(RAISED), task.rows(EXCUSED)
    if not excused.num_rows:
        return raised
    given = [
        columns.codes(columns.joined(raised[n].cast(TEXT), excused[n]))
        for n in excused.column_names
    ]
    by_content, by_id = (
        np.isin(groups[: raised.num_rows], groups[raised.num_rows :])
        for groups in (columns.combined(*given[:2]), columns.combined(*given))
    )
    return raised.filter(~np.where(columns.present(raised["receipt_id"]), by_id, by_content))


def write_exceptions(task: Task) -> None:
    """An exception is known by its code and its content, so moving a file does not make it new."""
    for paths in task.notes(CLOSED_PARTS):
        _keep_closed(task, paths)
    raised, reported = _unexcused(task), task.rows(REPORTED)
    if (silent := _silent_feeds(task)).num_rows:
        raised = pa.concat_tables([raised, silent]).unify_dictionaries()
    subjects, kinds, ids = (
        columns.joined(raised[n], reported[n]) for n in ("subject", "code", "receipt_id")
    )
    by_id = columns.where(kinds, lambda code: code is not None and alerts.is_told_by_id(code))
    groups = columns.combined(
        columns.codes(subjects), columns.codes(kinds), np.where(by_id, columns.codes(ids), 0)
    )
    now, before, size = groups[: raised.num_rows], groups[raised.num_rows :], columns.count(groups)
    _close(task, reported.filter(~columns.any_in(now, now >= 0, size)[before]))
    if not raised.num_rows:
        return
    first = columns.minimum(before, columns.ints(reported["first_reported_at"]), size)
    told = [
        [alerts.was_alerted(new, waived, task.job.delivered) for waived in (False, True)]
        for new in (False, True)
    ]
    was_new, was_waived = columns.flags(reported["new"]), columns.present(reported["waiver"])
    alerted = columns.any_in(before, np.array(told)[was_new * 1, was_waived * 1], size)[now]
    first = np.minimum(first[now], task.layout.clock.now)
    waiver_of, waivers = _covering(task, raised, first)
    waived = columns.each(waivers, lambda waiver: waiver is not None)[waiver_of]

    def of_waiver(read: Any, kind: pa.DataType = columns.LABEL) -> Any:
        return pa.array([entry and read(entry.waiver) for entry in waivers], kind).take(waiver_of)

    since = np.array([NEVER if entry is None else entry.since for entry in waivers])[waiver_of]
    decided = {
        "new": ~alerted & ~waived,
        "first_reported_at": columns.times(first),
        "waiver": of_waiver(lambda waiver: waiver.reason),
        "waived_until": of_waiver(alerts.expiry, TIME),
        "waived_at": columns.times(np.maximum(since, first)),
        **{n: of_waiver(partial(_read, n)) for n in ("owner", "approver", "ticket")},
    }
    given = {name: raised[name] for name in raised.column_names} | decided
    tables.write(task.job, task.tally, "exceptions", f"{task.key:05}", given)

    retry, every = columns.flags(raised["retry"]), np.ones(raised.num_rows, np.bool_)
    for subject, column, mask in (
        ("exceptions", "result", ~waived),
        ("new_exceptions", "result", decided["new"]),
        ("waived_exceptions", "result", waived),
        ("retry_exceptions", "result", retry & ~waived),
        ("new_retry_exceptions", "result", retry & decided["new"]),
        ("open_codes", "code", every & ~waived),
        ("new_codes", "code", decided["new"]),
    ):
        for entry in raised[column].filter(mask).cast(TEXT).value_counts().to_pylist():
            task.tally.count(subject, entry["values"], entry["counts"])


def _read(name: str, waiver: object) -> Any:
    return getattr(waiver, name)


def _names(selection: Selection, pattern: str, archive: str) -> bool:
    return pattern == archive or matches(pattern, selection.relative(archive))


def _covering(
    task: Task, raised: pa.Table, first: columns.Ints
) -> tuple[columns.Ints, list[InForce | None]]:
    """Ask once for each combination of what a waiver can select by."""
    job = task.job
    waivers = Waivers(
        alerts.decisions(job.policy.rules),
        job.waivers_seen,
        task.layout.clock.now,
        partial(_names, job.selection),
    )
    if not waivers.by_receipt:
        return np.zeros(raised.num_rows, np.int64), [None]
    ids = columns.whole(raised["receipt_id"])
    is_named = columns.flags(pc.is_in(ids, pa.array(list(waivers.by_receipt), TEXT)))
    named, subjects = (columns.only(c, is_named) for c in (ids, columns.whole(raised["subject"])))
    selectors = pa.table(
        [raised["code"], named, raised["key_id"], raised["archive"], first, subjects],
        list("abcdef"),
    )
    groups = columns.combined(*map(columns.codes, selectors.columns))
    asked = selectors.take(columns.firsts(groups))
    found = [
        waivers.covering(*row) for row in zip(*map(columns.values, asked.columns), strict=True)
    ]
    for covering, rows in zip(found, np.bincount(groups).tolist(), strict=True):
        for entry in covering:
            task.tally.count("waivers", alerts.waiver_id(entry.waiver), rows)
    return groups, [covering[0] if covering else None for covering in found]


def _close(task: Task, ended: pa.Table) -> None:
    if not ended.num_rows:
        return
    notices = task.rows(ENDED)
    # The subject of a rewrite also says what stood in its place.
    subjects = pc.list_element(pc.split_pattern(ended["subject"], " now ", max_splits=1), 0)
    told = columns.pick(
        columns.whole(notices["closed_as"]), columns.index_in(subjects, notices["subject"])
    )
    causes = pa.table([ended["code"], ended["profile"], told, _audited(task, ended)], list("abcd"))
    groups = columns.combined(*map(columns.codes, causes.columns))
    asked = zip(*map(columns.values, causes.take(columns.firsts(groups)).columns), strict=True)
    closed = {
        "closed_at": columns.times(np.full(ended.num_rows, task.layout.clock.now)),
        "closed_as": columns.spread(
            [alerts.ended_as(*cause, accepted=task.job.accepted) for cause in asked],
            groups,
        ),
    }
    tables.write(
        task.job, task.tally, "closed", None, {n: ended[n] for n in EXCEPTIONS.names} | closed
    )


def _audited(task: Task, ended: pa.Table) -> Any:
    """Look the archives up in this run's table, where an exception about one has ended."""
    names, audited = columns.whole(ended["archive"]).cast(TEXT), np.zeros(ended.num_rows, np.bool_)
    if columns.where(ended["code"], alerts.OF_AN_ARCHIVE.__contains__).any():
        folder = files.join(task.job.run_dir, "archives")
        for name in files.names(folder):
            data = pa.BufferReader(files.read(files.join(folder, name)))
            table = parts.read_parquet(data, layout(archive=TEXT, status=columns.LABEL))
            read = table["archive"].filter(
                columns.where(table["status"], ("read", "reused").__contains__)
            )
            audited |= columns.flags(pc.is_in(names, columns.whole(read)))
    return pa.array(audited)


def _keep_closed(task: Task, paths: list[str]) -> None:
    run = task.job.previous
    assert run is not None
    if len(paths) == 1:
        tables.take_over(task.job, task.tally, paths[0])
        return
    read = (
        parts.read_earlier(files.join(run.folder, p), run.manifest.parts[p], CLOSED) for p in paths
    )
    tables.write(task.job, task.tally, "closed", None, pa.concat_tables(read))
