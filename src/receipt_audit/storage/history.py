"""The `history` table as rows of `core.memory`, and how it is migrated and rebuilt."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit import columns
from receipt_audit.columns import LABEL, Ints
from receipt_audit.core import instants
from receipt_audit.core.format import Formats
from receipt_audit.core.history import dated
from receipt_audit.core.judge import adopted_id
from receipt_audit.core.memory import NOT_KNOWN, Content, Standing, State, Version, stays_open
from receipt_audit.errors import LedgerError
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Code, meaning
from receipt_audit.schemas.findings import CLAIMS, Finding, Findings
from receipt_audit.schemas.tables import EVIDENCE, EXCEPTIONS, FLAG, HISTORY, RECEIPTS
from receipt_audit.storage import files, handovers, parts, runs
from receipt_audit.storage.runs import Run
from receipt_audit.trust.keys import fingerprint

STORED = parts.with_labels(
    HISTORY,
    *("profile", "unsigned", "archive", "key_id", "agent", "amount", "asset", "state", "issuer"),
    *("key_sha256", "failures", *CLAIMS),
)
CONTENT = pa.schema([STORED.field(name) for name in Content.__struct_fields__])
#: In flight, all of a row's standing is one label.
VERSIONS = CONTENT.append(pa.field("standing", LABEL))

_STANDING = [name for name in HISTORY.names if name not in CONTENT.names]
_PLAIN = [name for name in _STANDING if name not in (*CLAIMS, "copies", "failures")]
_LOSSES: dict[str, State] = {
    Code.RECEIPT_UNREAD.name: "unread",
    **dict.fromkeys((Code.RECEIPT_MISSING.name, Code.EVIDENCE_GONE.name), "missing"),
    **dict.fromkeys((Code.RECEIPT_REWRITTEN.name, Code.EVIDENCE_REPLACED.name), "rewritten"),
}


class _Open(NamedTuple):
    """The column `failures`."""

    failures: Findings = ()
    carried: Findings = ()
    lacks: tuple[str, ...] = ()


def contents(table: pa.Table) -> Iterator[Content]:
    return map(Content, *(columns.values(table[name]) for name in CONTENT.names))


def versions(table: pa.Table) -> list[Version]:
    numbers, standings = columns.decoded(
        columns.compacted(table.select(["standing"]), 0)[0], Standing
    )
    return list(map(Version, contents(table), map(standings.__getitem__, numbers.tolist())))


def table_of(listed: Sequence[Version]) -> pa.Table:
    given = {
        f.name: pa.array([getattr(v.content, f.name) for v in listed], f.type) for f in CONTENT
    }
    return pa.table(given | {"standing": columns.encoded_rows(v.standing for v in listed)})


def to_store(table: pa.Table) -> pa.Table:
    """Spell each row's standing out in the columns of `history`."""
    numbers, standings = columns.decoded(table["standing"], Standing)
    values: dict[str, list[Any]] = {name: [getattr(s, name) for s in standings] for name in _PLAIN}
    values |= {claim: [s.results[n] for s in standings] for n, claim in enumerate(CLAIMS)}
    values["copies"] = [s.copies for s in standings]
    values["failures"] = [
        msgspec.json.encode(own).decode() if any(own) else None
        for own in (_Open(s.failures, s.carried, s.lacks) for s in standings)
    ]
    spelt = {
        name: pa.array(values[name], STORED.field(name).type).take(numbers) for name in _STANDING
    }
    return columns.conformed({name: table[name] for name in CONTENT.names} | spelt, STORED)


def standings(table: pa.Table) -> tuple[Ints, list[Standing]]:
    """Read the different standings of stored rows, and which each row has."""
    numbers = columns.combined(
        *(
            columns.codes(pc.binary_join(table[name], "\0") if name == "copies" else table[name])
            for name in _STANDING
        )
    )
    distinct = table.select(_STANDING).take(columns.firsts(numbers))
    return numbers, list(map(_standing, columns.records(distinct)))


def _standing(row: dict[str, Any]) -> Standing:
    return Standing(
        **{name: row[name] for name in _PLAIN},
        results=tuple(row[claim] for claim in CLAIMS),
        copies=tuple(row["copies"] or ()),
        **msgspec.json.decode(row["failures"] or "[]", type=_Open)._asdict(),
    )


def read(run: Run, address: str, formats: Formats) -> pa.Table:
    digest = run.parts("history")[address]
    if run.manifest.format_version > 1:
        return parts.read_earlier(address, digest, STORED)
    return _from_format_1(
        run, parts.read_earlier(address, digest, STORED.append(pa.field("sound", FLAG))), formats
    )


def _from_format_1(run: Run, table: pa.Table, formats: Formats) -> pa.Table:
    """It owed every receipt and no evidence, and kept neither unsigned members nor the run before."""
    signed = columns.where(
        table["profile"], lambda n: n not in formats.profiles or formats.profiles[n].signed
    )
    verified = np.where(
        signed, columns.present(table["first_seen_at"]), columns.flags(table["sound"])
    )
    evidence = columns.where(table["profile"], formats.is_evidence)
    there = columns.where(table["state"], ("present", "unread").__contains__)
    owed = columns.flags(table["owed"])
    looks = [
        instants.from_datetime(r.manifest.time)
        for r in runs.chain(run)
        if r.manifest.command == "run"
    ]
    before = np.searchsorted(looks[::-1], columns.ints(table["appeared_at"])) - 1
    keys = {key.sha256: key for key in run.manifest.keys}
    key_of, fingerprints = columns.labels(table["key_sha256"])
    changed = {
        "unsigned": columns.constant(NOT_KNOWN, table.num_rows),
        "owed": np.where(there, verified & (owed | evidence), owed),
        "adopted": np.zeros(table.num_rows, np.bool_),
        "anchoring": np.zeros(table.num_rows, np.int8),
        "absent_at": columns.times(columns.at(np.array(looks[::-1]), before, columns.NEVER)),
        "issuer": columns.spread(
            [keys[f].issuer if f in keys else None for f in fingerprints], key_of
        ),
        "key_id": columns.spread(
            [keys[f].key_id if f in keys else None for f in fingerprints], key_of
        ),
    }
    return columns.conformed({name: table[name] for name in STORED.names} | changed, STORED)


def earlier_exceptions(run: Run, path: str, schema: pa.Schema, formats: Formats) -> pa.Table:
    """Read a part of `exceptions`. Format 1 knew the loss of a repeated content without its time."""
    table = parts.read_earlier(files.join(run.folder, path), run.manifest.parts[path], schema)
    if run.manifest.format_version > 1:
        return table
    subjects = []
    for row in columns.records(table.select(["subject", "code", "profile", "signed_at"])):
        subject, profile = row["subject"], formats.profiles.get(row["profile"])
        if row["code"] in _LOSSES and profile is not None and profile.repeats:
            subject = dated(subject[:64], row["signed_at"]) + subject[64:]
        subjects.append(subject)
    given = {name: table[name] for name in schema.names}
    return columns.conformed(given | {"subject": pa.array(subjects, pa.string())}, schema)


def rebuilt_from_rows(run: Run, name: str, formats: Formats) -> Iterator[pa.Table]:
    """Yield the versions that a run's `receipts` or `evidence` table shows to have been present."""
    time = instants.from_datetime(run.manifest.time)
    keys = {(key.issuer, key.key_id): (key.sha256, False) for key in run.manifest.keys}
    with suppress(LedgerError):
        incoming = filter(None, (entry.link.handover for entry in handovers.of(run)))
        adopted = [(h.algorithm, fingerprint(h.material)) for h in incoming]
        issuers = {issuer for issuer, _ in keys}
        keys = {(i, adopted_id(*key)): (key[1], True) for i in issuers for key in adopted} | keys
    for address, digest in run.parts(name).items():
        table = parts.read_earlier(address, digest, RECEIPTS if name == "receipts" else EVIDENCE)
        for batch in table.to_batches(20_000):
            found = (_present(row, time, keys, formats) for row in columns.records(batch))
            yield table_of([version for version in found if version is not None])


def _present(
    row: dict[str, Any], time: int, keys: dict[Any, tuple[str, bool]], formats: Formats
) -> Version | None:
    kind, seen = row.get("profile") or row.get("kind", ""), row["first_seen_at"]
    identifier = (
        row["receipt_id"] or row.get("source_id") or (row["event_id"] if "kind" in row else None)
    )
    if kind not in formats.profiles or not identifier:
        return None
    # `evidence` does not say whether an unsigned piece matched a commitment. It is owed again once it does.
    content = Content(
        kind, identifier, row["signed_sha256"], row.get("signed_at"),
        NOT_KNOWN, row.get("anchor_tx"), None, row["archive"], row.get("agent"), row.get("amount"), row.get("asset"),
    )  # fmt: skip
    proved = not formats.profiles[kind].signed and row.get("integrity") == "valid"
    key, adopted = keys.get((row["issuer"], row["key_id"]) if seen else None, (None, False))
    standing = Standing(
        "present", time, seen or time, None, seen, seen is not None or proved, row["issuer"], row["key_id"],
        key, results=tuple(map(row.get, CLAIMS)), adopted=adopted,
    )  # fmt: skip
    return Version(content, standing)


def rebuilt_from_exceptions(run: Run, *, losses: bool) -> Iterator[pa.Table]:
    """Yield the open failures that a run's `exceptions` table shows, and the lost versions too."""
    for address, digest in run.parts("exceptions").items():
        for batch in parts.read_earlier(address, digest, EXCEPTIONS).to_batches(20_000):
            found = (_excepted(row, losses) for row in columns.records(batch))
            yield table_of([version for version in found if version is not None])


def _excepted(row: dict[str, Any], losses: bool) -> Version | None:
    meant, state = meaning(row["code"]), _LOSSES.get(row["code"])
    check = row["check"] or meant.check.name
    finding = Finding(
        row["claim"], check, row["result"], row["code"], row["detail"], None, meant.check.rule
    )
    carried = (finding,) if stays_open(finding) and meant.check != codes.HISTORY else ()
    wanted = losses if state else carried or meant.absence
    if not wanted or not row["profile"] or not row["receipt_id"]:
        return None
    content = Content(
        row["profile"], row["receipt_id"], row["subject"][:64], row["signed_at"], NOT_KNOWN, None, None,
        row["archive"], row["agent"], row["amount"], row["asset"],
    )  # fmt: skip
    since = row["first_reported_at"]
    standing = Standing(
        state or "superseded", since, row["first_seen_at"] or since, None, row["first_seen_at"] if state else None,
        state is not None, row["issuer"], row["key_id"], carried=carried, lacks=(check,) if meant.absence else (),
    )  # fmt: skip
    return Version(content, standing)
