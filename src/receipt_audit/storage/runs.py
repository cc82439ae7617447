"""The output folder: its chain of runs, and how a new run joins it."""

import os
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from hashlib import sha256

import msgspec

from receipt_audit.core import instants
from receipt_audit.core.clock import Clock
from receipt_audit.errors import AuditError, LedgerError, UsageError
from receipt_audit.schemas.manifest import FORMAT_VERSION, Manifest, Predecessor
from receipt_audit.storage import current, files

MANIFEST, PRUNED, DELIVERED = "manifest.json", "pruned", "delivered"

_RUN_ID = re.compile(r"\d{6}-\d{8}T\d{6}Z-[0-9a-f]{6}")
_PART = re.compile(r"[a-z]+/[\w.-]+\.parquet|(?:trust|handovers)\.json")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_DIGEST = re.compile(r"[0-9a-f]{64}")


class _Versioned(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class Run:
    """A published run."""

    out: str
    manifest: Manifest
    #: The SHA-256 of its manifest, which covers all its parts and every earlier run.
    sha256: str
    #: What to write into `delivered` once its alert is out. Only the run's own process has it.
    delivery: bytes = field(default=b"", repr=False, compare=False)

    @property
    def id(self) -> str:
        return self.manifest.run_id

    @property
    def folder(self) -> str:
        return run_folder(self.out, self.id)

    @cached_property
    def paths(self) -> dict[str, str]:
        """The path of each part in the run's folder, by its digest."""
        return {digest: path for path, digest in self.manifest.parts.items()}

    @cached_property
    def paths_made_from(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path, digest in self.manifest.made_from.items():
            found.setdefault(digest, []).append(path)
        return found

    def paths_of(self, table: str) -> list[str]:
        return [path for path in self.manifest.parts if path.startswith(f"{table}/")]

    @property
    def clock(self) -> Clock:
        manifest, looked = self.manifest, self.manifest.looked_time
        if manifest.format_version == 1:
            looked = next(run.manifest.time for run in chain(self) if run.manifest.command == "run")
        now, settled = map(
            instants.from_datetime, (manifest.time, manifest.settled_time or manifest.time)
        )
        earlier = (
            None if at is None else instants.from_datetime(at)
            for at in (manifest.previous_time, looked)
        )
        return Clock(now, settled, *earlier)

    @property
    def is_pruned(self) -> bool:
        return files.exists(files.join(self.folder, PRUNED))

    def parts(self, table: str) -> dict[str, str]:
        """Return the addresses of a table's parts, with their digests."""
        return {files.join(self.folder, p): self.manifest.parts[p] for p in self.paths_of(table)}


def run_folder(out: str, run_id: str) -> str:
    return files.join(out, "runs", run_id)


def facts_address(out: str, digest: str) -> str:
    return files.join(out, "facts", f"{digest}.parquet")


def read_checked(address: str, digest: str) -> bytes:
    """Read a part of an earlier run, and refuse it unless it is what the manifest says."""
    try:
        data = files.read(address)
    except files.NotFoundError:
        raise LedgerError(f"{address} is gone; restore it from a backup") from None
    if sha256(data).hexdigest() != digest:
        raise LedgerError(
            f"{address} is not what its run's manifest says; restore it from a backup"
        )
    return data


def run_ids(out: str) -> list[str]:
    """List the run folders, oldest first, published or not."""
    return [name for name in files.names(files.join(out, "runs")) if _RUN_ID.fullmatch(name)]


def load(out: str, run_id: str) -> Run | None:
    """Return a run, or None where it has no manifest."""
    address = files.join(run_folder(out, run_id), MANIFEST)
    try:
        data = files.read(address)
        if (found := msgspec.json.decode(data, type=_Versioned).format_version) > FORMAT_VERSION:
            raise UsageError(f"{out} has format version {found}, which needs a newer receipt-audit")
        manifest = msgspec.json.decode(data, type=Manifest)
    except files.NotFoundError:
        return None
    except ValueError as error:
        raise LedgerError(f"{address} is no manifest: {error}") from None
    previous = manifest.previous
    if not (
        manifest.run_id == run_id
        and (previous is None or (_RUN_ID.fullmatch(previous.run_id) and previous.run_id < run_id))
        and all(map(_PART.fullmatch, manifest.parts))
        and all(map(_DIGEST.fullmatch, manifest.facts))
    ):
        raise LedgerError(f"{address} names runs or files that cannot be its own")
    return Run(out, manifest, sha256(data).hexdigest())


def _named_in(address: str) -> str | None:
    try:
        return files.read(address).decode(errors="replace").strip()
    except files.NotFoundError:
        return None


def latest(out: str) -> str | None:
    return _named_in(files.join(out, "latest"))


def kept_address(out: str, name: str) -> str:
    """Return the file that holds the id of the run which is kept under that name."""
    if not _NAME.fullmatch(name) or _RUN_ID.fullmatch(name):
        raise UsageError("give a name of letters, digits, dots and dashes, such as 2026-Q4")
    return files.join(out, "kept", name)


def kept(out: str) -> dict[str, str]:
    """Return the ids of the runs that `prune` spares, by their names."""
    folder = files.join(out, "kept")
    names = filter(_NAME.fullmatch, files.names(folder))
    return {name: _named_in(files.join(folder, name)) or "" for name in names}


def head(out: str) -> Run | None:
    """Return the newest run. One that was killed between its manifest and `latest` is complete."""
    named, newest = latest(out), None
    if (
        named is not None
        and (newest := load(out, named) if _RUN_ID.fullmatch(named) else None) is None
    ):
        raise LedgerError(
            f"{files.join(out, 'latest')} names a run that is not there; restore it from a backup"
        )
    for run_id in run_ids(out):
        if sequence(run_id) == sequence(newest.id if newest else None) + 1 and (
            run := load(out, run_id)
        ):
            if run.manifest.previous != predecessor(newest):
                raise LedgerError(
                    f"run {run_id} does not follow from the run before it; see `receipt-audit check`"
                )
            newest = run
    return newest


def open_run(out: str, run_id: str | None = None) -> Run:
    """Return the newest run, or the one with that id or name, with its tables."""
    if run_id is not None and not _RUN_ID.fullmatch(run_id):
        run_id = kept(out).get(run_id) or run_id
    run = head(out) if run_id is None else load(out, run_id) if _RUN_ID.fullmatch(run_id) else None
    if run is None:
        raise UsageError(f"{out} holds no run{f' {run_id}' if run_id else ''}")
    if run_id is not None and run.is_pruned:
        raise UsageError(f"run {run_id} was pruned: only its manifest is left")
    return run


def chain(run: Run | None) -> Iterator[Run]:
    """Yield a run and all before it, newest first. Raises where a link does not hold."""
    while run is not None:
        yield run
        if (link := run.manifest.previous) is None:
            return
        later, run = run, load(run.out, link.run_id)
        if run is None or run.sha256 != link.sha256:
            raise LedgerError(
                f"the manifest of run {link.run_id} is {'altered' if run else 'gone'}: run {later.id} names another"
            )


def predecessor(run: Run | None) -> Predecessor | None:
    return None if run is None else Predecessor(run.id, run.sha256)


def next_run_id(previous: Run | None) -> str:
    number = sequence(previous.id if previous else None) + 1
    return f"{number:06}-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}"


def publish(out: str, manifest: Manifest, sign: Callable[[str, bytes], None]) -> Run:
    """Write the manifest, `current` and `latest`. `sign` takes the run's folder and manifest.

    Of two runs over one predecessor, at most one succeeds. Object stores have no lock, so each run
    writes its manifest first and then looks for a rival.
    """
    data = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    address = files.join(run_folder(out, manifest.run_id), MANIFEST)
    parts = [files.join(run_folder(out, manifest.run_id), path) for path in manifest.parts]
    parts += [facts_address(out, digest) for digest in manifest.facts]
    with ThreadPoolExecutor(8) as pool:  # A power cut must not leave a manifest without its parts.
        list(pool.map(files.sync, [*parts, *set(map(os.path.dirname, parts))]))
    refuse_rivals(out, manifest.run_id)
    sign(run_folder(out, manifest.run_id), data)
    switched = False
    try:
        files.write(address, data, durable=True)
        refuse_rivals(out, manifest.run_id)
        switched = True
        current.point(out, manifest)
        files.write(files.join(out, "latest"), f"{manifest.run_id}\n".encode(), durable=True)
    except AuditError:
        files.remove(address)
        if switched:
            with suppress(AuditError):
                before = manifest.previous and load(out, manifest.previous.run_id)
                current.point(out, before.manifest) if before else current.withdraw(out)
        raise
    return Run(out, manifest, sha256(data).hexdigest())


def refuse_rivals(out: str, own_id: str) -> None:
    for run_id in run_ids(out):
        if run_id != own_id and sequence(run_id) >= sequence(own_id) and load(out, run_id):
            raise AuditError(
                f"run {run_id} was published into {out} meanwhile, so this one was not; run again"
            )


@contextmanager
def locked(out: str) -> Iterator[None]:
    """Keep other commands from changing a local output folder. The lock ends with the process."""
    if files.is_remote(out):
        yield
        return
    if os.path.exists(out) and not os.path.isdir(out):
        raise UsageError(f"{out} is not a folder")
    with files.translated("write", out):
        os.makedirs(out, exist_ok=True)
        descriptor = os.open(out, os.O_RDONLY)
    try:
        files.lock(descriptor, out)  # Where there is no lock, `publish` still notices a rival.
        yield
    finally:
        os.close(descriptor)


def sequence(run_id: str | None) -> int:
    """Return a run's place in the chain, from 1. Anything but a run id gives 0."""
    return int(run_id[:6]) if run_id and _RUN_ID.fullmatch(run_id) else 0
