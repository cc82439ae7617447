"""The package format: a zip file that is sealed with its own digest, and may be signed."""

import io
import zipfile
import zlib
from datetime import datetime
from hashlib import sha256
from typing import Any, Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from receipt_audit.core.chains_keys import Remembered
from receipt_audit.core.limits import MIB
from receipt_audit.core.text import Path
from receipt_audit.errors import UsageError
from receipt_audit.schemas.manifest import Verifier
from receipt_audit.schemas.policy import Instant
from receipt_audit.storage import signing

INDEX, WITNESSES = "package.json", "trust/witnesses.jsonl"
#: Over the index, which holds the digest of every other file.
SIGNATURE = f"{INDEX}.sig"
#: The `file` of a row that is no receipt, and that could not be packed without those of others.
WITHHELD = "a flawed line"
PACKAGE_BYTES = 1024 * MIB
_SEAL_BYTES = 64


class PackedRecord(msgspec.Struct, omit_defaults=True):
    file: str
    at: Path = ()
    rebuilt: bool = False


class PackedReceipt(msgspec.Struct):
    """One receipt, with what our run concluded."""

    file: str
    slot: int
    receipt_id: str | None
    verdicts: dict[str, str | None]
    findings: list[dict[str, Any]]


class PackedIssuer(msgspec.Struct):
    settings: dict[str, Any]
    bare: bool


class Index(msgspec.Struct, kw_only=True):
    package_version: Literal[1] = 1
    verifier: Verifier = Verifier()
    run_id: str
    run_time: datetime
    #: The digest of the run's manifest, as its report shows it.
    head: str
    selection: dict[str, Any]
    issuers: list[PackedIssuer]
    plugins: tuple[str, ...] = ()
    records: list[PackedRecord]
    receipts: list[PackedReceipt]
    #: When our runs first saw each signed content. An auditor can only take our word for these.
    first_seen: dict[str, Instant]
    #: Likewise the handovers that an adopted key rests on, where their records have left the store.
    handovers: list[Remembered] = []
    #: The SHA-256 of every other file.
    files: dict[str, str] = {}
    #: The Ed25519 public key, in hex, that signed the package. `unpack` keeps it only if that holds.
    signed_by: str | None = None


class AlteredError(Exception):
    """The package is not as it was exported."""


def pack(index: Index, content: dict[str, bytes], key: Ed25519PrivateKey | None = None) -> bytes:
    index.files = {name: sha256(data).hexdigest() for name, data in content.items()}
    index.signed_by = signing.signer(key)
    own = {INDEX: msgspec.json.format(msgspec.json.encode(index))}
    if key is not None:
        own[SIGNATURE] = key.sign(own[INDEX])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in (own | content).items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, data)
        archive.comment = bytes(_SEAL_BYTES)
    # The zip's comment is its last bytes. It seals all before it, the zip's own headers too.
    body = buffer.getvalue()[:-_SEAL_BYTES]
    if len(body) > PACKAGE_BYTES:
        raise UsageError("the package would be larger than 1 GiB; choose fewer receipts")
    return body + sha256(body).hexdigest().encode()


def signed(data: bytes, key: Ed25519PrivateKey) -> bytes:
    index, content, _ = unpack(data)
    return pack(index, content, key)


def unpack(data: bytes) -> tuple[Index, dict[str, bytes], list[str]]:
    """Return the index, the files, and each way in which the package is not as it was exported."""
    problems = []
    if sha256(data[:-_SEAL_BYTES]).hexdigest().encode() != data[-_SEAL_BYTES:]:
        problems.append("the package's seal does not match its content")
    try:
        content, unreadable = _members(data)
        problems += [f"{name} is altered" for name in unreadable]
        index = msgspec.json.decode(text := content.pop(INDEX), type=Index)
    except (zipfile.BadZipFile, KeyError, ValueError, NotImplementedError, RecursionError) as error:
        raise AlteredError(
            "; ".join([*problems, f"it cannot be read as a package ({error})"])
        ) from None
    signature = content.pop(SIGNATURE, b"")
    if (signature or index.signed_by) and not signing.verifies(
        index.signed_by or "", signature, text
    ):
        problems.append("the package's signature is gone or does not match its content")
        index.signed_by = None
    for name in sorted((content.keys() | index.files.keys()) - set(unreadable)):
        if name not in content or name not in index.files:
            problems.append(f"{name} was {'added' if name in content else 'removed'}")
        elif sha256(content[name]).hexdigest() != index.files[name]:
            problems.append(f"{name} is altered")
    return index, content, problems


def _members(data: bytes) -> tuple[dict[str, bytes], list[str]]:
    content, unreadable = {}, []
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if sum(entry.file_size for entry in entries) > PACKAGE_BYTES:
            raise ValueError("it expands past 1 GiB")
        for entry in entries:
            if (
                entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                or entry.filename in content
            ):
                raise ValueError(f"{entry.filename} is packed in a way that export never uses")
            try:
                with archive.open(entry) as file:
                    content[entry.filename] = file.read(entry.file_size + 1)
            except (zipfile.BadZipFile, RuntimeError, EOFError, zlib.error):
                unreadable.append(entry.filename)
    return content, unreadable
