"""Gather the chosen receipts' exact bytes, evidence and trust material, and nothing about others."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit.analysis.database import Database, Row, connect
from receipt_audit.archives.reader import ArchiveReader
from receipt_audit.core import limits, strict_json
from receipt_audit.core.chains_keys import Remembered
from receipt_audit.core.facts import Fact
from receipt_audit.core.joins import Join
from receipt_audit.core.record import Record
from receipt_audit.core.text import Path, split_pointer
from receipt_audit.errors import StorageError, UsageError
from receipt_audit.reperformance import package
from receipt_audit.reperformance.choosing import Selection, choose
from receipt_audit.reperformance.cutting import Cutter
from receipt_audit.reperformance.package import Index, PackedIssuer, PackedReceipt, PackedRecord
from receipt_audit.schemas.codes import Code, meaning
from receipt_audit.schemas.findings import CLAIMS
from receipt_audit.schemas.tables import TEXT
from receipt_audit.storage import facts, handovers, runs, trust_snapshot, upkeep
from receipt_audit.storage.runs import Run
from receipt_audit.trust.policy import Policy, is_key_document

_PLACE = "archive, record_sha256, signed_sha256, slot"
_OWN_EVIDENCE = f"""
    SELECT {_PLACE} FROM evidence e WHERE EXISTS (
        FROM chosen c WHERE c.receipt_id = e.receipt_id AND list_contains($pairs::TEXT[], c.profile || ' ' || e.kind)
    ) OR EXISTS (
        FROM chosen c WHERE c.event_id = e.event_id AND list_contains($pairs::TEXT[], c.profile || ' ' || e.kind)
    ) ORDER BY ALL
"""
#: The records that hand a chain over to the adopted key of a chosen receipt, or may do so.
_HANDOVERS = f"""
    WITH adopted AS (FROM chosen WHERE record_id IN (SELECT record_id FROM findings WHERE code = '{Code.KEY_ADOPTED.name}')),
    handing AS (SELECT record_id FROM findings WHERE code = '{Code.CHAIN_HANDED_OVER.name}')
    SELECT {_PLACE} FROM receipts r SEMI JOIN handing USING (record_id) WHERE EXISTS (
        FROM adopted a WHERE (a.profile, a.issuer) = (r.profile, r.issuer)
        AND (a.chain_id IS NULL OR a.chain_id = r.chain_id AND a.sequence > r.sequence)
    ) UNION SELECT {_PLACE} FROM evidence SEMI JOIN handing USING (record_id)
    WHERE issuer IN (SELECT issuer FROM adopted) ORDER BY ALL
"""
#: Standing evidence serves many receipts, so one piece for each key and issuer will do.
_MET = f"""
    SELECT {_PLACE} FROM evidence JOIN met USING (record_sha256, slot)
    WHERE list_contains($kinds::TEXT[], kind) QUALIFY NOT list_contains($standing::TEXT[], kind) OR (
        status = 'matched' AND issuer IN (SELECT issuer FROM chosen)
        AND row_number() OVER (PARTITION BY key, issuer, status ORDER BY record_id) = 1
    ) ORDER BY ALL
"""
_WITNESSES = """
    SELECT DISTINCT text FROM witnesses WHERE CASE WHEN witness = 'outcome'
        THEN subject IN (SELECT receipt_id FROM chosen)
        ELSE subject IN (SELECT coalesce(anchor_root, signed_sha256) FROM chosen UNION SELECT unnest($sources::TEXT[])) END
    ORDER BY text
"""


def export(run: Run, selection: Selection) -> tuple[bytes, Index]:
    upkeep.require_intact(run)
    policy = trust_snapshot.policy_of(run)
    shelf = _Shelf(policy, split_pointer(run.manifest.receipt_at or ""))
    pairs = [f"{r} {e}" for join in policy.joins for r in join.receipts for e in join.evidence]
    with connect(run, users_sql=selection.query is not None) as database:
        how = choose(database, selection)
        chosen = database.rows("FROM chosen ORDER BY archive, member, position, slot")
        if any(row["reason"] == Code.RECORD_TOO_LARGE.name for row in chosen):
            raise UsageError("a chosen record is past the size limit, so it cannot be packed")
        own = shelf.add(chosen, database.rows(_OWN_EVIDENCE, pairs=pairs))
        for join in (join for join in policy.joins if join.packed):
            shelf.add([], _met(database, run, policy, join, own))
        handing = shelf.add(database.rows(_HANDOVERS), [])
        _add_standing(database, shelf, {row["mandate_id"] for row in chosen})
        sources = [fact.signed_sha256 for fact in shelf.evidence]
        witnesses = [row["text"] for row in database.rows(_WITNESSES, sources=sources)]
        findings = defaultdict(list)
        for row in database.stream(
            "SELECT * EXCLUDE (receipt_id) FROM findings WHERE record_id IN (SELECT record_id FROM chosen)"
        ):
            meant = meaning(row["code"])
            if row["claim"] == "store" or (
                meant.check.across_store and meant.check.name == row["check"]
            ):
                row["detail"] = meant.explanation  # Its own detail tells of other receipts.
            findings[row.pop("record_id")].append(row)
        sightings = database.rows(
            "SELECT signed_sha256, min(first_seen_at) AS time FROM evidence WHERE signed_sha256 IN (SELECT unnest($sources::TEXT[])) GROUP BY ALL",
            sources=sources,
        )
    content = {name: record.data for name, record in shelf.records.items()}
    content[package.WITNESSES] = b"".join(
        msgspec.json.format(text.encode(), indent=-1) + b"\n" for text in witnesses
    )
    ids = {row["receipt_id"] for row in chosen} | {fact.id for fact in shelf.evidence}
    issuers = []
    for number, source in enumerate(policy.sources, 1):
        name = f"trust/keys-{number}.json"
        content[name] = _without_others(source.key_document, ids, policy).encode()
        issuers.append(PackedIssuer(source.settings | {"key_file": name}, source.bare))
    index = Index(
        run_id=run.id,
        run_time=run.manifest.time,
        head=run.sha256,
        selection=how,
        issuers=issuers,
        plugins=policy.rules.plugins,
        records=[
            PackedRecord(name, record.at, record.rebuilt) for name, record in shelf.records.items()
        ],
        receipts=[
            PackedReceipt(
                *shelf.places[row["record_sha256"], row["slot"]],
                row["receipt_id"],
                {name: row[name] for name in (*CLAIMS, "native_verdict")},
                findings[row["record_id"]],
            )
            for row in chosen
        ],
        first_seen={
            row["signed_sha256"]: row["first_seen_at"] for row in chosen if row["first_seen_at"]
        }
        | {row["signed_sha256"]: row["time"] for row in sightings if row["time"]},
        handovers=_bygone(
            run,
            handing,
            [
                fact
                for fact, row in zip(own, chosen, strict=True)
                if any(
                    found["code"] == Code.KEY_ADOPTED.name for found in findings[row["record_id"]]
                )
            ],
        ),
    )
    return package.pack(index, content), index


class _Shelf:
    """The records of the package, read again from their archives."""

    def __init__(self, policy: Policy, at: Path) -> None:
        self.policy, self.at = policy, at
        self.records: dict[str, Record] = {}
        self.evidence: list[Fact] = []
        #: The file and slot in the package of each object, by its record's digest and slot.
        self.places: dict[tuple[str, int], tuple[str, int]] = {}

    def add(self, receipts: list[Row], evidence: list[Row]) -> list[Fact]:
        """Return the facts of the receipts."""
        cutters = {
            digest: Cutter(record, self.policy)
            for digest, record in self._fetch([*receipts, *evidence])
        }
        for row in receipts:
            self._put(cutters[row["record_sha256"]], row)
        chosen = {row["signed_sha256"] for row in receipts}
        for row in evidence:
            cutter = cutters[row["record_sha256"]]
            fact = cutter.fact(row["slot"], row["signed_sha256"])
            packed = (row["record_sha256"], row["slot"]) in self.places
            if not packed and cutter.encloses_its_receipt(fact):
                continue
            # What travels with other content under the same id speaks only of that.
            if (carrier := fact.text("carrier")) is None or carrier in chosen:
                self.evidence.append(fact)
                if not packed:
                    self._put(cutter, row)
        return [cutters[r["record_sha256"]].fact(r["slot"], r["signed_sha256"]) for r in receipts]

    def _put(self, cutter: Cutter, row: Row) -> None:
        if (cut := cutter.cut(cutter.fact(row["slot"], row["signed_sha256"]))) is None:
            self.places[row["record_sha256"], row["slot"]] = package.WITHHELD, 0
            return
        record, slots = cut
        name = f"records/{sha256(record.data).hexdigest()}.json"
        self.records[name] = record
        for before, after in slots.items():
            self.places[row["record_sha256"], before] = name, after

    def _fetch(self, rows: list[Row]) -> Iterator[tuple[str, Record]]:
        """Find records by their digest, so that only the very bytes that were audited are packed."""
        by_archive = defaultdict(set)
        for row in rows:
            by_archive[row["archive"]].add(row["record_sha256"])
        for archive, wanted in by_archive.items():
            for record in ArchiveReader(archive, self.at):
                if (digest := sha256(record.data).hexdigest()) in wanted:
                    wanted.remove(digest)
                    yield digest, record
                if not wanted:
                    break
            if wanted:
                raise StorageError(
                    f"{archive} no longer holds a chosen record as it was audited; run again first"
                )


def _met(database: Database, run: Run, policy: Policy, join: Join, chosen: list[Fact]) -> list[Row]:
    """Find the evidence under the chosen receipts' keys. Only the stored facts have those."""
    keys = {key for f in chosen if f.case.kind in join.receipts for key in f.keys(join.key)}
    execute = database.connection.execute
    execute("CREATE OR REPLACE TEMP TABLE met (record_sha256 TEXT, slot BIGINT, key TEXT)")
    for digest, part in run.manifest.facts.items():
        if keys and not set(join.evidence).isdisjoint(part.kinds):
            table = facts.read(
                runs.facts_address(run.out, digest), ("record_sha256", "slot", join.key)
            )
            table, own = table.drop_columns(join.key), table[join.key].combine_chunks()
            if pa.types.is_list(own.type):
                table, own = table.take(pc.list_parent_indices(own)), own.flatten()
            table = table.append_column("key", own).filter(pc.is_in(own, pa.array(keys, TEXT)))
            database.connection.from_arrow(table).insert_into("met")
    standing = [kind for kind in join.evidence if policy.formats.profiles[kind].standing]
    return database.rows(_MET, kinds=list(join.evidence), standing=standing)


def _bygone(run: Run, packed: list[Fact], adopted: list[Fact]) -> list[Remembered]:
    """Return the handovers in the chains of these receipts whose records the store no longer has."""
    present = {fact.signed_sha256 for fact in packed}
    links = sorted((k for fact in adopted for k in fact.links), key=lambda k: k.sequence or 0)
    last = {(link.kind, link.chain): link.sequence or 0 for link in links}
    return [
        entry
        for entry in handovers.of(run)
        if ((link := entry.link).kind, link.chain) in last
        and (link.chain is None or (link.sequence or 0) < last[link.kind, link.chain])
        and entry.signed_sha256 not in present
    ]


def _add_standing(database: Database, shelf: _Shelf, ids: set[Any]) -> None:
    """Follow standing evidence, such as mandates, to all that it rests on."""
    seen: set[Any] = set()
    for _ in range(limits.CHAIN_STEPS + 2):
        if not (wanted := [name for name in ids - seen if type(name) is str]):
            return
        seen |= ids
        before = len(shelf.evidence)
        shelf.add(
            [],
            database.rows(
                f"SELECT {_PLACE} FROM evidence WHERE source_id IN (SELECT unnest($ids::TEXT[])) ORDER BY ALL",
                ids=wanted,
            ),
        )
        ids = {name for fact in shelf.evidence[before:] for name in fact.keys("rests_on")}


def _without_others(key_document: str, ids: Iterable[str | None], policy: Policy) -> str:
    """A key document may speak of single receipts. Keep only what bears on this package."""
    for entry in policy.formats.by_name.values():
        reader = entry.key_documents
        if reader is not None and reader.redact is not None and is_key_document(key_document):
            document = strict_json.parse(key_document.encode(), limits.TRUST_FILE_BYTES)[0]
            if reader.recognises(document):
                reduced = reader.redact(document, set(filter(None, ids)))
                return key_document if reduced == document else json.dumps(reduced, indent=2)
    return key_document
