"""Chains as three shuffles: members meet by hash, are cut into stretches, and are judged by family.

Only the second sees a whole chain, as a few numbers for each member. The rules are the core's.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from receipt_audit import columns
from receipt_audit.columns import LABEL, Ints
from receipt_audit.core import chains, chains_ends
from receipt_audit.core.chains import Meeting, Member, Placed
from receipt_audit.core.chains_ends import ChainRow, Stretch
from receipt_audit.core.facts import Link
from receipt_audit.core.joins import Answer
from receipt_audit.core.judge import Judgement
from receipt_audit.core.memory import Standing
from receipt_audit.schemas.tables import CHAINS, COUNT, FLAG, TEXT, layout
from receipt_audit.storage import tables
from receipt_audit.transforms.chains_keys import is_chained, with_links
from receipt_audit.transforms.channels import ANSWERS, JUDGED_SHARDS
from receipt_audit.transforms.judge import cases_of
from receipt_audit.transforms.shuffle import Each, Notes, Rows, Shuffle, Stage, Task, refs_of

_AT_ONCE = 16_384
_PACKED = pa.large_binary()

_VISITS = Rows("chain visits", layout(key=TEXT, dialect=LABEL, member=_PACKED))
#: These two are Arrow batches, sent as notes so that a task can take them one at a time.
_SHAPES, _PLACED = Notes("chain shapes", bytes), Notes("chain members", bytes)
#: A member with no parent is its own. `family` is 0 where the chain has no id.
_SHAPE = layout(node=COUNT, parent=COUNT, family=COUNT, notable=FLAG)
#: The first and the last member of each stretch, which is known by the node of the first.
_ENDS = Rows("chain ends", layout(family=COUNT, stretch=COUNT, length=COUNT, placed=_PACKED))

_pack = msgspec.msgpack.Encoder().encode
_links = msgspec.msgpack.Decoder(tuple[Link, ...]).decode
_member, _placed = msgspec.msgpack.Decoder(Member).decode, msgspec.msgpack.Decoder(Placed).decode


class ProveChains(Stage):
    """Rebuild every chain from its members, wherever they lie, and write the `chains` table."""

    def expand(self, batches: Any) -> Any:
        job = self.job
        if not chains.kinds_of(job.policy):
            return batches
        return (
            batches
            | Each(job, visit, JUDGED_SHARDS)
            | Shuffle(job, meet, _VISITS)
            | Shuffle(job, cut, _SHAPES, _PLACED)
            | Shuffle(job, settle, _ENDS)
        )


def visit(task: Task) -> None:
    """Send each member to the bucket of the hash that it names, and of each hash that it has."""
    (rows,), policy = task.notes(JUDGED_SHARDS), task.job.policy
    if not is_chained(task, rows.shard):
        return
    names = ["links", "id", "signed_sha256", "signed_at"]
    facts, judged = rows.shard.read([*names, "case"], policy.formats), rows.table(task)
    case_of, cases = cases_of(facts["case"], judged["adopted"])
    judgement_of, judgements = columns.decoded(judged["judgement"], Judgement)
    standing_of, standings = columns.labels(judged["standing"])
    group_of, groups = columns.combined(case_of, judgement_of, standing_of), []
    for row in columns.firsts(group_of).tolist():
        case, text = cases[case_of[row]], standings[standing_of[row]]
        standing = None if text is None else msgspec.json.decode(text, type=Standing)
        footing = chains.footing_of(case, judgements[judgement_of[row]], policy)
        groups.append((footing, chains.was_held(standing)))
    kinds, refs = chains.kinds_of(policy), refs_of(task.key, facts.num_rows)
    for own in _batches(with_links(facts["links"], case_of, cases)):
        visits = []
        values = map(columns.values, facts.select(names).take(own).columns)
        for ref, group, links, *identity in zip(
            refs[own].tolist(), group_of[own].tolist(), *values, strict=True
        ):
            footing, held = groups[group]
            for link in _links(links):
                if link.kind in kinds:
                    member = chains.member_of(ref, footing, link, *identity, held=held)
                    packed = _pack(member)
                    visits += [(*place, packed) for place in chains.places(member)]
        if visits:
            task.deal(_VISITS, _table(visits, _VISITS.schema), "key")


def meet(task: Task) -> None:
    policy, answers, placed = task.job.policy, list[Answer](), list[Placed]()
    visits = task.rows(_VISITS)
    keys = columns.codes(visits["key"])
    # Most hashes of a format with several dialects are named by nobody.
    named = columns.any_in(keys, ~columns.present(visits["dialect"]), columns.count(keys))[keys]
    for rows in _grouped(visits.select(["dialect", "member"]).filter(named), keys[named]):
        meeting = Meeting([], [])
        for _, dialect, packed in rows:
            meeting.add(_member(packed), dialect)
        for outcome in chains.meet(meeting, policy):
            if isinstance(outcome, Answer):
                answers.append(outcome)
            else:
                placed.append(outcome)
        if len(answers) >= _AT_ONCE:
            _pass_on(task, answers, placed)
    _pass_on(task, answers, placed)


def _pass_on(task: Task, answers: list[Answer], placed: list[Placed]) -> None:
    """Send all the members that may be of one family to one task, and empty both lists."""
    _answer(task, answers)
    rows = []
    for entry in placed:
        node, link = entry.member.node, entry.member.link
        place = chains.family_of(link.kind, link.chain or "")
        parent = node if entry.parent is None else entry.parent
        family = 0 if link.chain is None else place
        rows.append(
            (node, parent, family, entry.notable, _pack(entry), place % task.layout.buckets)
        )
    if rows:
        table = _table(rows, pa.schema([*_SHAPE, *layout(placed=_PACKED, bucket=COUNT)]))
        buckets = columns.ints(table["bucket"])
        for bucket in np.unique(buckets).tolist():
            own = table.filter(buckets == bucket)
            for channel, names in ((_SHAPES, _SHAPE.names), (_PLACED, ["node", "placed"])):
                task.note(channel, task.packed(own.select(names)).to_pybytes(), bucket)
    answers.clear()
    placed.clear()


class _Ends(NamedTuple):
    """The members that start or end a stretch, in the order of their nodes."""

    node: Ints
    family: Ints
    stretch: Ints
    length: Ints


def cut(task: Task) -> None:
    """Do on arrays what `chains_ends.families` does, and send the ends of each stretch on."""
    if not task.has(_SHAPES):
        return
    ends = _ends(*_shapes(task))
    for batch in map(columns.from_ipc, task.notes(_PLACED)):
        nodes = columns.ints(batch["node"])
        place = np.searchsorted(ends.node, nodes).clip(max=len(ends.node) - 1)
        rows = np.flatnonzero(ends.node[place] == nodes)
        given = {name: values[place[rows]] for name, values in ends._asdict().items()}
        buckets = given["family"] % task.layout.buckets
        task.scatter(_ENDS, given | {"placed": batch["placed"].take(rows)}, buckets)


def _shapes(task: Task) -> list[NDArray[Any]]:
    """Return the columns of all shapes, sorted by node. It holds one column twice, and no more."""
    size = sum(columns.from_ipc(data).num_rows for data in task.notes(_SHAPES))
    shapes, start = [np.empty(size, field.type.to_pandas_dtype()) for field in _SHAPE], 0
    for batch in map(columns.from_ipc, task.notes(_SHAPES)):
        for whole, column in zip(shapes, batch.columns, strict=True):
            whole[start : start + len(column)] = column.to_numpy()
        start += batch.num_rows
    order = np.argsort(shapes[0])
    for whole in shapes:
        whole[:] = whole[order]
    return shapes


def _ends(node: Ints, parent: Ints, family: Ints, notable: NDArray[np.bool_]) -> _Ends:
    up = np.searchsorted(node, parent).astype(np.int32)
    itself = np.arange(len(node), dtype=np.int32)
    branches = np.bincount(up[up != itself], minlength=len(node)) > 1
    starts = notable | (up == itself) | branches[up]
    continued = np.zeros(len(node), np.bool_)
    continued[up[~starts]] = True
    rows = np.flatnonzero(starts | ~continued)
    first = _tops(np.where(starts, itself, up))
    lengths = np.bincount(first, minlength=len(node))[first[rows]]
    roots = _tops(first[up])[rows]
    families = np.where(family[rows] == 0, node[roots], family[rows])
    return _Ends(node[rows], families, node[first[rows]], lengths)


def _tops(up: NDArray[np.int32]) -> NDArray[np.int32]:
    """Follow each index to one that points at itself. Each round doubles the distance covered."""
    for _ in range(len(up).bit_length()):
        if np.array_equal(higher := up[up], up):
            break
        up = higher
    return up


def settle(task: Task) -> None:
    ends, answers, rows = task.rows(_ENDS), list[Answer](), list[ChainRow]()
    for family in _grouped(ends.drop_columns("family"), columns.ints(ends["family"])):
        stretches: dict[int, Stretch] = {}
        for _, node, length, packed in family:
            placed = _placed(packed)
            stretch = stretches.setdefault(node, Stretch(placed, placed, length))
            if placed.member.node == node:
                stretch.first = placed
            else:
                stretch.last = placed
        for outcome in chains_ends.settle(
            [*stretches.values()], task.job.policy, task.layout.clock
        ):
            if isinstance(outcome, Answer):
                answers.append(outcome)
            else:
                rows.append(outcome)
                task.tally.count("chains", outcome.result)
    _answer(task, answers)
    if rows:
        tables.write(task.job, task.tally, "chains", f"{task.key:05}", _table(rows, CHAINS))


def _answer(task: Task, answers: list[Answer]) -> None:
    if answers:
        refs, findings, _ = zip(*answers, strict=True)
        last = np.full(len(refs), len(task.job.policy.joins))
        given = {"findings": columns.encoded_rows(findings), "join": last}
        task.answer(ANSWERS, given, np.array(refs, np.int64))


def _grouped(table: pa.Table, groups: Ints) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Yield the rows of each group, led by its number. Only a few are Python values at once."""
    table = table.combine_chunks()
    rows = (
        row
        for own in _batches(np.argsort(groups, kind="stable"))
        for row in zip(groups[own].tolist(), *map(columns.values, table.take(own)), strict=True)
    )
    return (group for _, group in groupby(rows, itemgetter(0)))


def _batches(rows: Ints) -> Iterator[Ints]:
    return (rows[start : start + _AT_ONCE] for start in range(0, len(rows), _AT_ONCE))


def _table(rows: list[Any], schema: pa.Schema) -> pa.Table:
    return pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema)
