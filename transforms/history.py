"""Compare the store with what earlier runs saw: write `history` and `changes`, and raise what is lost.

`core.history` has every rule. It is asked once for each group of like facts, and for each id that
is not simply new or as it was.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit import columns
from receipt_audit.columns import LABEL, NEVER, Ints
from receipt_audit.core import history, memory
from receipt_audit.core.chains_keys import AdoptedKeys
from receipt_audit.core.history import Night, Outcome, Unread
from receipt_audit.core.memory import Seen, Sighting, Standing, Version
from receipt_audit.schemas.tables import CHANGES, COUNT, TIME, layout
from receipt_audit.storage import files, handovers, parts, tables
from receipt_audit.storage import history as stored
from receipt_audit.transforms import recall
from receipt_audit.transforms.channels import CONCLUDED_SHARDS, ENDED, RAISED, UNREAD
from receipt_audit.transforms.exceptions import EXCUSED
from receipt_audit.transforms.shuffle import Each, Notes, Rows, Shuffle, Stage, Task

_SIGHTINGS = Rows(
    "entangled sightings",
    pa.schema([*stored.CONTENT, *layout(seen=LABEL, first_seen_at=TIME, absent_at=TIME)]),
)
#: The parts of the last run's history that stay, the rows that leave them, and rows too few for a part.
KEPT = Notes("kept history", list[str])
_DROPPED, _LOOSE = Rows("dropped", layout(place=COUNT)), Rows("loose history", stored.VERSIONS)
_CHANGES = parts.with_labels(
    CHANGES, *(n for n in CHANGES.names if n not in ("receipt_id", "since"))
)
_FROM_FACTS = ["case", "id", "event_id", "record_sha256", "signed_sha256", "signed_at"]
_FROM_FACTS += ["unsigned", "anchor_tx", "agent", "amount", "asset", "valid_until"]
_AT_ONCE = 20_000
_TASKS_FOR_EACH_LOOSE_PART = 16


class CompareWithHistory(Stage):
    def expand(self, batches: Any) -> Any:
        job = self.job
        return (
            batches
            | Each(job, compare_shard, CONCLUDED_SHARDS)
            | Shuffle(job, compare_entangled, recall.ENTANGLED, _SIGHTINGS, UNREAD)
            | Shuffle(job, file_history, KEPT, _DROPPED, _LOOSE)
        )


def filing(task: Task) -> dict[str, int]:
    """Give each part of the last run's history that stays its task. Small ones share one, to be merged."""
    run = task.job.previous
    if run is None or run.manifest.format_version == 1:
        return {}
    paths = [
        p
        for p in run.paths_of("history")
        if run.manifest.rows[p] and tables.is_intact(task.job, task.tally, p)
    ]
    keys = {path: number for number, path in enumerate(paths)}
    for group in parts.to_merge({path: run.manifest.rows[path] for path in paths}):
        keys |= dict.fromkeys(group, keys[group[0]])
    return keys


def _night(task: Task, unread: dict[str, Unread]) -> Night:
    policy = task.job.policy
    keys = {(key.id, key.fingerprint) for key in policy.keys.values()}
    clock, remembered = task.layout.clock, handovers.earlier(task.job, task.tally)
    adopted = AdoptedKeys([], (), policy, clock, excerpt=True, remembered=remembered).fingerprints
    return Night(policy, clock, keys, unread, task.job.accepted, adopted)


class _Results:
    """What a task's comparisons come to."""

    def __init__(self, task: Task, name: str) -> None:
        self._task, self._name = task, name
        self._versions: list[pa.Table] = []
        self._changes: list[pa.Table] = []
        self._dropped: list[Ints] = []

    def add(
        self, outcomes: list[Outcome], outcome_of: Ints, content: Any, write: columns.Mask
    ) -> None:
        """Row i has `outcomes[outcome_of[i]]`. `content` gives the content of some rows."""
        task, standings = self._task, [outcome.version.standing for outcome in outcomes]
        for outcome, rows in zip(
            outcomes, np.bincount(outcome_of, minlength=len(outcomes)).tolist(), strict=True
        ):
            for line in outcome.counted:
                task.tally.count("completeness", line, rows)
            for change in outcome.changes:
                task.tally.count("changes", change.change, rows)
            if outcome.version.standing.state == "unread":
                task.tally.count("receipts", "unread", rows)
        if len(
            rows := np.flatnonzero(write & columns.each(outcomes, lambda o: o.kept)[outcome_of])
        ):
            self._versions.append(
                content(rows).append_column(
                    "standing", columns.encoded(standings, outcome_of[rows])
                )
            )

        def table(items: list[list[dict[str, Any]]], schema: pa.Schema) -> pa.Table:
            """Make a row for each item of each row's outcome, beside that row's content."""
            rows, nth = columns.exploded(list(map(len, items)), outcome_of)
            flat = [item for own in items for item in own]
            own = pa.table(
                {n: pa.array([i[n] for i in flat], schema.field(n).type) for n in flat[0]}
            ).take(nth)
            given = content(rows)
            merged = {n: t[n] for t in (given, own) for n in t.column_names}
            if "subject" in merged:
                merged["subject"] = pc.coalesce(own["subject"], given["signed_sha256"])
            return columns.conformed(merged, schema)

        now = task.layout.clock.now
        if any(outcome.changes for outcome in outcomes):
            self._changes.append(table([list(_changes(o, now)) for o in outcomes], _CHANGES))
        if any(outcome.raised for outcome in outcomes):
            task.deal(RAISED, table([list(_raised(o)) for o in outcomes], RAISED.schema), "subject")
        if any(outcome.excused for outcome in outcomes):
            excused = [[{"code": code, "subject": None} for code in o.excused] for o in outcomes]
            task.deal(EXCUSED, table(excused, EXCUSED.schema), "subject")
        if ended := {subject: how for o in outcomes for subject, how in o.ended.items()}:
            task.deal(
                ENDED,
                {"subject": pa.array(ended), "closed_as": pa.array(ended.values())},
                "subject",
            )

    def add_each(self, compared: Iterable[tuple[list[Outcome], list[Version], list[int]]]) -> None:
        """Take for each id its outcomes, and its stored versions with their places. -1 is outdated."""
        outcomes, write = list[Outcome](), list[bool]()
        for own, versions, places in compared:
            for number, outcome in enumerate(own):
                same = number < len(versions) and outcome.version == versions[number]
                write.append(not (same and outcome.kept and places[number] >= 0))
            self.drop(
                np.array(
                    [p for p, w in zip(places, write[len(outcomes) :], strict=False) if w], np.int64
                )
            )
            outcomes += own
        if outcomes:
            table = stored.table_of([outcome.version for outcome in outcomes]).drop_columns(
                "standing"
            )
            self.add(outcomes, np.arange(len(outcomes)), table.take, np.array(write))

    def drop(self, places: Ints) -> None:
        if len(places):
            self._dropped.append(places)

    def finish(self) -> None:
        task, job = self._task, self._task.job
        if self._changes:
            tables.write(job, task.tally, "changes", self._name, _joined(self._changes))
        keys = filing(task) if self._dropped or self._versions else {}
        if self._versions and (versions := _joined(self._versions)).num_rows >= parts.SMALL_ROWS:
            tables.write(job, task.tally, "history", None, stored.to_store(versions))
        elif self._versions:
            task.send(_LOOSE, versions, len(keys) + task.key // _TASKS_FOR_EACH_LOOSE_PART)
        if self._dropped and job.previous is not None:
            places = np.concatenate(self._dropped)
            places = places[(places >= 0) & (places != NEVER)]
            task_of = np.array(
                [keys.get(path, 0) for path in job.previous.paths_of("history")], np.int64
            )
            task.scatter(_DROPPED, {"place": places}, task_of[places >> recall.PART_BITS])


def _joined(pieces: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(pieces).unify_dictionaries().combine_chunks()


def _changes(outcome: Outcome, now: int) -> Iterator[dict[str, Any]]:
    standing = outcome.version.standing
    for change in outcome.changes:
        since = standing.since if change.change == standing.state else now
        yield change._asdict() | {"key_id": standing.key_id, "since": since}


def _raised(outcome: Outcome) -> Iterator[dict[str, Any]]:
    standing = outcome.version.standing
    about = {name: getattr(standing, name) for name in ("issuer", "key_id", "first_seen_at")}
    for finding, subject, retry in outcome.raised:
        found = {
            name: getattr(finding, name) for name in ("claim", "check", "result", "code", "detail")
        }
        yield about | found | {"subject": subject, "retry": retry}


def _sightings(table: pa.Table) -> list[Sighting]:
    numbers, seen = columns.decoded(columns.compacted(table.select(["seen"]), 0)[0], Seen)
    dates = (columns.values(table[name]) for name in ("first_seen_at", "absent_at"))
    return list(
        map(Sighting, stored.contents(table), map(seen.__getitem__, numbers.tolist()), *dates)
    )


def compare_shard(task: Task) -> None:
    (shard_rows,), formats = task.notes(CONCLUDED_SHARDS), task.job.policy.formats
    concluded, facts = shard_rows.table(task), shard_rows.shard.read(_FROM_FACTS, formats)
    ids = recall.ids_of(facts, formats)
    seen_of, seen = columns.decoded(concluded["seen"], Seen | None)
    kind_of, kinds = columns.decoded(facts["case"], _Kind)
    profiles = [formats.profiles.get(case.kind) for case in kinds]
    unverified = columns.each(seen, lambda s: s is not None and s.key_sha256 is None)[seen_of]
    unverified &= columns.each(profiles, lambda profile: profile is not None and profile.signed)[
        kind_of
    ]
    rests, rested = (columns.ints(concluded[name]) for name in ("rests_at", "rested_at"))
    later = (rests != NEVER) & ((rested == NEVER) | (rests > rested))
    given = {name: table[name] for table in (facts, concluded) for name in table.column_names} | {
        "profile": columns.spread([case.kind for case in kinds], kind_of),
        "receipt_id": ids,
        "unverified_record": columns.only(columns.whole(facts["record_sha256"]), unverified),
        "rests_at": columns.times(np.where(later, rests, rested)),
    }
    sighted = _SIGHTINGS.table(given).combine_chunks()
    entangled = columns.flags(concluded["entangled"])
    task.deal(_SIGHTINGS, sighted.filter(entangled), "receipt_id")

    tracked = columns.present(ids) & columns.each(seen, lambda s: s is not None)[seen_of]
    rows = np.flatnonzero(tracked & ~entangled)
    standing_of, standings = columns.decoded(
        concluded["standing"].fill_null("null"), Standing | None
    )
    places, outdated = (
        columns.ints(concluded["place"]),
        columns.flags(concluded["outdated"]) | later,
    )
    night, results = _night(task, {}), _Results(task, f"{task.key:05}")

    def compared(rows: Ints) -> Iterator[tuple[list[Outcome], list[Version], list[int]]]:
        for row, sighting in zip(rows.tolist(), _sightings(sighted.take(rows)), strict=True):
            standing = standings[standing_of[row]]
            versions = [] if standing is None else [Version(sighting.content, standing)]
            yield history.compare(versions, [sighting], night), versions, [-1] * len(versions)

    dates = (columns.codes(concluded[name]) for name in ("first_seen_at", "absent_at"))
    named = (columns.present(sighted[name]) for name in ("anchor_tx", "rests_at"))
    groups = columns.combined(*(n[rows] for n in (kind_of, seen_of, standing_of, *named, *dates)))
    answers = [outcomes for outcomes, *_ in compared(rows[columns.firsts(groups)])]
    # Where the fact turns out to replace its version, the answer speaks of that very receipt.
    shared = columns.each(answers, lambda outcomes: len(outcomes) == 1)[groups]
    results.drop(places[rows[~shared]])
    for start in range(0, len(apart := rows[~shared]), _AT_ONCE):
        results.add_each(compared(apart[start : start + _AT_ONCE]))

    outcomes = [own[0] if len(own) == 1 else Outcome(own[0].version) for own in answers]
    before = [standings[n] for n in standing_of[rows[columns.firsts(groups)]].tolist()]
    changed = np.array(
        [o.version.standing != old for o, old in zip(outcomes, before, strict=True)], np.bool_
    )
    rows, groups = rows[shared], groups[shared]
    write, contents = changed[groups] | outdated[rows], sighted.select(stored.CONTENT.names)
    results.drop(places[rows[write]])
    results.add(outcomes, groups, lambda own: columns.taken(contents, rows[own]), write)
    results.finish()


class _Kind(msgspec.Struct):
    kind: str | None


def compare_entangled(task: Task) -> None:
    old, new = task.rows(recall.ENTANGLED).combine_chunks(), task.rows(_SIGHTINGS).combine_chunks()
    if not old.num_rows and not new.num_rows:
        return
    night, results = (
        _night(task, next(task.notes(UNREAD), {})),
        _Results(task, f"bucket-{task.key:05}"),
    )
    names = columns.combined(
        *(columns.codes(columns.joined(old[n], new[n])) for n in ("receipt_id", "profile"))
    )
    places, outdated = columns.ints(old["place"]), columns.flags(old["outdated"])
    results.drop(places[outdated])
    places, rebuilt = np.where(outdated, -1, places), columns.flags(old["rebuilt"])

    def compared(
        old_rows: Ints, new_rows: Ints
    ) -> Iterator[tuple[list[Outcome], list[Version], list[int]]]:
        groups: dict[int, tuple[list[Any], ...]] = defaultdict(lambda: ([], [], [], []))
        for row, version in zip(
            old_rows.tolist(), stored.versions(old.take(old_rows)), strict=True
        ):
            groups[names[row]][int(rebuilt[row])].append(version)
            if not rebuilt[row]:
                groups[names[row]][2].append(int(places[row]))
        for row, sighting in zip(new_rows.tolist(), _sightings(new.take(new_rows)), strict=True):
            groups[names[old.num_rows + row]][3].append(sighting)
        for kept, extra, own_places, sightings in groups.values():
            yield history.compare(memory.completed(kept, extra), sightings, night), kept, own_places

    for start in range(0, columns.count(names), _AT_ONCE):
        wanted = (names >= start) & (names < start + _AT_ONCE)
        results.add_each(
            compared(np.flatnonzero(wanted[: old.num_rows]), np.flatnonzero(wanted[old.num_rows :]))
        )
    results.finish()


def file_history(task: Task) -> None:
    """A part from which no row left is taken over as it is, so a night adds little to the folder."""
    job, paths = task.job, next(task.notes(KEPT), [])
    dropped, pieces = columns.ints(task.rows(_DROPPED)["place"]), []
    if job.previous is not None and len(paths) == 1 and not len(dropped):
        tables.take_over(job, task.tally, paths.pop())
    for path in paths:
        assert job.previous is not None
        table = stored.read(job.previous, files.join(job.previous.folder, path), job.policy.formats)
        own = dropped[dropped >> recall.PART_BITS == job.previous.paths_of("history").index(path)]
        stays = np.ones(table.num_rows, np.bool_)
        stays[own & (1 << recall.PART_BITS) - 1] = False
        pieces.append(table.filter(stays))
    if task.has(_LOOSE):
        pieces.append(stored.to_store(task.rows(_LOOSE)))
    if pieces:
        tables.write(job, task.tally, "history", None, columns.compacted(_joined(pieces)))
