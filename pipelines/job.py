"""What every stage of a run is told, and what each adds to its totals."""

import hmac
import os
import pickle
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TypeVar

import msgspec

from receipt_audit.archives.selection import Selection
from receipt_audit.core.clock import Clock
from receipt_audit.core.text import Path
from receipt_audit.errors import UsageError
from receipt_audit.pipelines.runners.spill import Handle, Spill
from receipt_audit.schemas.manifest import Counts, FactsPart
from receipt_audit.storage import files
from receipt_audit.storage.runs import Run
from receipt_audit.storage.trust_files import Trust
from receipt_audit.trust.policy import Policy
from receipt_audit.verification import pointer_path

T = TypeVar("T")

_SEAL_BYTES = 32


@dataclass(frozen=True)
class Job:
    """One audit. For a pipeline of your own, make it with `Job.of`."""

    trust: Trust
    selection: Selection
    #: The output folder, and the folder that the tables go to.
    out: str
    run_dir: str
    #: Where new facts go, and the marks from which a killed run resumes. A dry run has its own.
    scratch: str
    receipt_at: Path = ()
    workers: int = 1
    previous: Run | None = None
    #: Keep the store of the run before, and only judge it again.
    backfill: bool = False
    full: bool = False
    #: Seals the marks. In a signed run, whoever can write to the output folder does not know it,
    #: and so can plant neither a fact nor a time.
    mark_key: bytes = field(default=b"", repr=False)
    #: Trust got looser, by a recorded decision.
    accepted: bool = False
    #: The alert of the run before was delivered.
    delivered: bool = False
    #: When a run first saw each waiver, by its id.
    waivers_seen: dict[str, int] = field(default_factory=dict)
    spill: Spill = field(default_factory=Spill)
    #: Tells this run's marks from those of killed ones.
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    @classmethod
    def of(
        cls,
        paths: Iterable[str | os.PathLike[str]],
        trust: Trust,
        folder: str | os.PathLike[str],
        *,
        receipt_at: str | None = None,
        workers: int = 16,
    ) -> "Job":
        """Audit these paths into `folder/TABLE/`, planning for that many workers."""
        out = files.absolute(folder)
        if files.names(out):
            raise UsageError(f"{out} is not empty, and old parts would pass for this audit's")
        selection = Selection(map(files.absolute, paths))
        return cls(trust, selection, out, out, out, pointer_path(receipt_at), workers)

    @property
    def policy(self) -> Policy:
        return self.trust.policy

    @property
    def is_published(self) -> bool:
        return self.scratch == self.out

    @property
    def marks(self) -> str:
        return files.join(self.scratch, "work", "marks")

    @property
    def is_users_own(self) -> bool:
        """Such a pipeline has no driver to resume it, watch it or tidy up after it."""
        return self.run_dir == self.out

    def leave_mark(self, name: str, data: bytes = b"") -> None:
        if not self.is_users_own:
            name = f"{self.token}.{name}"
            files.write(files.join(self.marks, name), self._seal(name, data) + data)

    def mark(self, name: str, kind: type[T]) -> T | None:
        """Return what this very run has noted. A runner that loses a worker runs its tasks again."""
        return self.any_mark(f"{self.token}.{name}", kind)

    def any_mark(self, name: str, kind: type[T]) -> T | None:
        """Return a mark of this run or of a killed one, if it is whole and has this run's seal."""
        try:
            sealed = files.read(files.join(self.marks, name))
        except files.NotFoundError:
            return None
        seal, data = sealed[:_SEAL_BYTES], sealed[_SEAL_BYTES:]
        if not hmac.compare_digest(seal, self._seal(name, data)):
            return None
        return msgspec.msgpack.decode(data, type=kind)

    def _seal(self, name: str, data: bytes) -> bytes:
        return hmac.digest(self.mark_key, os.fsencode(name) + b"\0" + data, "sha256")

    @cached_property
    def packed(self) -> "PackedJob":
        return PackedJob(self.token, self.spill, self.spill.put(pickle.dumps(self)))


@dataclass(frozen=True)
class PackedJob:
    """A job, pickled once. Beam would pickle and compress all of it again for every stage."""

    token: str
    spill: Spill = field(compare=False)
    handle: Handle = field(compare=False)

    def load(self) -> Job:
        return _load(self)


@lru_cache(maxsize=1)
def _load(packed: PackedJob) -> Job:
    job: Job = pickle.loads(packed.spill.get(packed.handle))
    return job


class Layout(msgspec.Struct, frozen=True, array_like=True):
    """What is known once the archives have been read. Every later batch carries it."""

    clock: Clock
    shards: int
    buckets: int
    #: The kinds of fact in the store, and of witness in the policy.
    kinds: tuple[str, ...]
    #: The files of the run before that are not what its manifest says.
    damaged: tuple[str, ...]


class Part(msgspec.Struct, frozen=True, array_like=True):
    sha256: str
    rows: int = 0
    #: A digest of all that it was made from. A later run with the same takes the part over.
    made_from: str | None = None


class Tally(msgspec.Struct):
    """The counts and the parts of one task. A run's totals are the sum of its tallies."""

    numbers: Counts = {}
    #: By their paths in the run's folder.
    parts: dict[str, Part] = {}
    facts: dict[str, FactsPart] = {}
    layout: Layout | None = None

    def count(self, subject: str, value: str, amount: int = 1) -> None:
        values = self.numbers.setdefault(subject, {})
        values[value] = values.get(value, 0) + amount

    def add(self, other: "Tally") -> None:
        for subject, values in other.numbers.items():
            for value, amount in values.items():
                self.count(subject, value, amount)
        self.parts |= other.parts
        self.facts |= other.facts

    def totals(self) -> Counts:
        rows: defaultdict[str, int] = defaultdict(int)
        for path, part in self.parts.items():
            rows[path.partition("/")[0]] += part.rows
        subjects = sorted((self.numbers | {"rows": rows}).items())
        return {name: dict(sorted((+Counter(values)).items())) for name, values in subjects}
