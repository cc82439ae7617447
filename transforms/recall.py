"""Bring the last run's history to the buckets, and pair it with tonight's facts."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit import columns
from receipt_audit.columns import LABEL, NEVER, Ints, Mask
from receipt_audit.core import history, memory
from receipt_audit.core.facts import Case
from receipt_audit.core.format import Formats
from receipt_audit.core.memory import Standing, Version
from receipt_audit.errors import LedgerError
from receipt_audit.schemas.tables import COUNT, FLAG, TIME, layout
from receipt_audit.storage import history as stored
from receipt_audit.transforms.shuffle import Notes, Rows, Task

#: The address of a part of the last run's history, or one of these two.
PARTS = Notes("history parts", str)
FROM_ROWS, FROM_EXCEPTIONS = "rebuilt from rows", "rebuilt from exceptions"

#: `place` is the number of a row's part and its row there, and is -1 where no part that stays has
#: it. `outdated` says that the row must be written again, whatever becomes of it.
_PLACE = layout(place=COUNT, outdated=FLAG)
REMEMBERED = Rows("remembered", pa.schema([*stored.VERSIONS, *_PLACE, *layout(rebuilt=FLAG)]))
#: The versions of the ids that are not simply as they were: lost, changed, or stored twice.
ENTANGLED = Rows("entangled versions", REMEMBERED.schema)
#: What a bucket tells a fact's shard. An unentangled fact is new, or has one version just like it.
#: An entangled one has the `standing` of an owed version with its signed content, if there is one.
PAIRING = pa.schema(
    [
        *layout(first_seen_at=TIME, absent_at=TIME, entangled=FLAG, standing=LABEL, rested_at=TIME),
        *_PLACE,
    ]
)
PART_BITS = 32
_AT_ONCE = 20_000


def ids_of(facts: pa.Table, formats: Formats) -> Any:
    """Return what each fact is remembered by: its id or, for evidence that has none, its event's."""
    if "event_id" not in facts.column_names or not facts["id"].null_count:
        return facts["id"]
    case_of, cases = columns.decoded(facts["case"], Case)
    evidence = columns.each(cases, lambda case: formats.is_evidence(case.kind))[case_of]
    return pc.coalesce(facts["id"], columns.only(columns.whole(facts["event_id"]), evidence))


def remember(task: Task) -> None:
    (address,), run, clock = task.notes(PARTS), task.job.previous, task.layout.clock
    assert run is not None
    if address in (FROM_ROWS, FROM_EXCEPTIONS):
        for table in _rebuilt(task, address):
            numbers, standings = columns.decoded(table["standing"], Standing)
            given = {name: table[name] for name in table.column_names}
            given["standing"] = columns.encoded([s.as_of(clock) for s in standings], numbers)
            flags = dict.fromkeys(("outdated", "rebuilt"), np.ones(table.num_rows, np.bool_))
            task.deal(
                REMEMBERED, given | flags | {"place": np.full(table.num_rows, -1)}, "receipt_id"
            )
        return
    table = stored.read(run, address, task.job.policy.formats)
    numbers, standings = stored.standings(table)
    corrected = [standing.as_of(clock) for standing in standings]
    outdated = np.array([a != b for a, b in zip(standings, corrected, strict=True)], np.bool_)[
        numbers
    ]
    places = np.arange(table.num_rows) + (list(run.parts("history")).index(address) << PART_BITS)
    if run.manifest.format_version == 1:
        outdated[:], places[:] = True, -1
    given = {name: table[name] for name in stored.CONTENT.names}
    given |= {
        "standing": columns.encoded(corrected, numbers),
        "place": places,
        "outdated": outdated,
    }
    task.deal(REMEMBERED, given, "receipt_id")


def _rebuilt(task: Task, source: str) -> Iterator[pa.Table]:
    run = task.job.previous
    assert run is not None
    damaged = sorted(run.parts("history").keys() & task.layout.damaged)
    try:
        if source == FROM_EXCEPTIONS:
            yield from stored.rebuilt_from_exceptions(run, losses=bool(damaged))
        else:
            for name in ("receipts", "evidence"):
                yield from stored.rebuilt_from_rows(run, name, task.job.policy.formats)
    except LedgerError as error:
        earlier = run.manifest.previous
        back = (
            f", or move {run.folder} away and write {earlier.run_id} into `latest` to go on from the run before"
            if earlier
            else ""
        )
        raise LedgerError(
            f"the history of run {run.id} cannot be rebuilt from its other tables: {error}{back}. "
            "A new --out also works, and starts first-seen times afresh"
        ) from None


def pair(task: Task, new: pa.Table) -> dict[str, Any]:
    """Date tonight's facts, and set apart the ids that need more than a look at one version."""
    old, clock = task.rows(REMEMBERED).combine_chunks(), task.layout.clock
    new, split = new.combine_chunks(), old.num_rows
    ids = columns.codes(columns.joined(old["receipt_id"], new["receipt_id"]))
    names = columns.combined(ids, columns.codes(columns.joined(old["profile"], new["profile"])))
    old_name, new_name, size = names[:split], names[split:], columns.count(names)
    tracked = columns.present(new["receipt_id"]) & columns.present(new["profile"])
    versions, sightings = (np.bincount(n, minlength=size) for n in (old_name, new_name))
    version = columns.firsts(old_name, size)[new_name]
    alike = _alike(old, new, version) & (versions[new_name] == 1) if split else version >= 0
    entangled = tracked & ((sightings[new_name] > 1) | ((version >= 0) & ~alike))
    version = np.where(tracked & ~entangled, version, -1)

    standing_of, standings = columns.decoded(old["standing"], Standing)
    closed = columns.each(standings, history.is_closed)[standing_of] & ~columns.flags(
        old["outdated"]
    )
    at_rest = closed & (sightings[old_name] == 0)
    at_rest[version[version >= 0]] = True
    task.send(ENTANGLED, old.filter(~at_rest), task.key)

    # Like facts get like dates, so one of each group is asked. Each entangled one is asked itself.
    groups = columns.combined(
        columns.at(standing_of, version, len(standings)),
        columns.codes(new["key_sha256"]),
        np.where(entangled & (versions[new_name] > 0), np.arange(len(version)) + 1, 0),
    )
    asked = columns.firsts(groups)
    dates = np.full((len(asked), 2), NEVER)
    for start in range(0, len(asked), _AT_ONCE):
        rows = asked[start : start + _AT_ONCE]
        known = _versions_of(old, old_name, new_name[rows], size)
        facts = new.select(["signed_sha256", "key_sha256", "record_sha256"]).take(rows)
        for n, (name, digest, key, record) in enumerate(
            zip(new_name[rows].tolist(), *map(columns.values, facts.columns), strict=True)
        ):
            dates[start + n] = [
                NEVER if at is None else at
                for at in history.first_seen(digest, key, record, known[name], clock)
            ]

    paired = columns.pick(old.select(["rests_at", "place", "outdated"]), version)
    owed = columns.each(standings, lambda s: s.owed)[standing_of] & ~columns.flags(old["rebuilt"])
    owed &= columns.any_in(new_name, entangled, size)[old_name]
    own = version.copy()
    own[entangled] = _same_content(old, owed, new, entangled, names)
    moved = ~columns.same(columns.pick(old["archive"], version), new["archive"])
    return {
        "shared": np.bincount(ids[split:], minlength=1)[ids[split:]] > 1,
        "twin": sightings[new_name] > 1,
        "first_seen_at": columns.times(dates[groups, 0]),
        "absent_at": columns.times(dates[groups, 1]),
        "entangled": entangled,
        "standing": columns.pick(old["standing"], own),
        "rested_at": paired["rests_at"],
        "place": paired["place"],
        "outdated": columns.flags(paired["outdated"]) | moved,
    }


def _same_content(old: pa.Table, among: Mask, new: pa.Table, asked: Mask, names: Ints) -> Ints:
    """For each fact that is asked about, find one of those versions with its name and digest, or -1."""
    digests = columns.joined(old["signed_sha256"].filter(among), new["signed_sha256"].filter(asked))
    groups = columns.combined(names[np.concatenate([among, asked])], columns.codes(digests))
    rows = np.flatnonzero(among)
    first = columns.firsts(groups[: len(rows)], columns.count(groups))
    return columns.at(rows, first[groups[len(rows) :]], -1)


def _alike(old: pa.Table, new: pa.Table, version: Ints) -> Mask:
    """Tell whether each fact has all the content of its version, so that it can stand for both."""
    alike: Mask = (version >= 0) & ~columns.at(columns.flags(old["rebuilt"]), version, False)
    for name in ("signed_sha256", "signed_at", "unsigned", "anchor_tx"):
        alike &= columns.same(columns.pick(old[name], version), new[name])
    record = columns.pick(old["unverified_record"], version)
    return alike & (~columns.present(record) | columns.same(record, new["record_sha256"]))


def _versions_of(old: pa.Table, old_name: Ints, names: Ints, size: int) -> dict[int, list[Version]]:
    wanted = np.zeros(size, np.bool_)
    wanted[names] = True
    rows = np.flatnonzero(wanted[old_name])
    own = old.take(rows)
    found: dict[int, tuple[list[Version], list[Version]]] = defaultdict(lambda: ([], []))
    listed = zip(
        old_name[rows].tolist(),
        columns.flags(own["rebuilt"]).tolist(),
        stored.versions(own),
        strict=True,
    )
    for name, rebuilt, version in listed:
        found[name][rebuilt].append(version)
    return defaultdict(list, {name: memory.completed(*lists) for name, lists in found.items()})
