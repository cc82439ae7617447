"""The handovers of keys that runs have seen, kept beside the tables since retention takes the records."""

from collections.abc import Iterable
from hashlib import sha256

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit import columns
from receipt_audit.core.chains_keys import Remembered
from receipt_audit.pipelines.job import Job, Part, Tally
from receipt_audit.schemas.tables import FLAG, TEXT, layout
from receipt_audit.storage import files, parts, runs, tables
from receipt_audit.storage.runs import Run

FILE = "handovers.json"

_VERIFIED = layout(signed_sha256=TEXT, key_sha256=TEXT, adopted=FLAG)


def of(run: Run) -> list[Remembered]:
    if (digest := run.manifest.parts.get(FILE)) is None:
        return []
    data = runs.read_checked(files.join(run.folder, FILE), digest)
    return msgspec.json.decode(data, type=list[Remembered])


def earlier(job: Job, tally: Tally) -> list[Remembered]:
    return of(job.previous) if job.previous and tables.is_intact(job, tally, FILE) else []


def store(job: Job, tally: Tally, remembered: Iterable[Remembered]) -> None:
    if (listed := list(remembered)) and not job.is_users_own:
        data = msgspec.json.encode(listed)
        tables.store(job, tally, FILE, Part(sha256(data).hexdigest()), data)


def verified(job: Job, tally: Tally, keys: set[str]) -> set[tuple[str | None, str | None]]:
    """Return the digest and the key of each record for which one of these keys counted by a handover."""
    found: set[tuple[str | None, str | None]] = set()
    for address, digest in job.previous.parts("history").items() if job.previous else ():
        if tally.layout is not None and address not in tally.layout.damaged:
            table = parts.read_earlier(address, digest, _VERIFIED)
            table = table.filter(table["adopted"]).drop_columns("adopted")
            table = table.filter(pc.is_in(table["key_sha256"], pa.array(keys, TEXT)))
            found.update(zip(*map(columns.values, table.columns), strict=True))
    return found
