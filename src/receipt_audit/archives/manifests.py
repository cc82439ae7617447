"""Hold a zip's members against its own `manifest.json`, as a bundle of receipts has one.

Whether that manifest is genuine is for its format to say, which audits it as a record.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated

import msgspec

from receipt_audit.archives import framing
from receipt_audit.archives.streams import DamageError
from receipt_audit.core import limits
from receipt_audit.core.text import shown

if TYPE_CHECKING:
    from zipfile import ZipInfo

_NAME = "manifest.json"


class _File(msgspec.Struct):
    path: str
    sha256: Annotated[str, msgspec.Meta(pattern="^sha256:")]
    size: int


class _Manifest(msgspec.Struct):
    """Other tools' manifests, whose paths may mean something else, lack some of this."""

    content_hash: str
    files: list[_File]


def check(entries: list["ZipInfo"], content: Callable[["ZipInfo"], Iterator[bytes]]) -> None:
    """A member that is not listed is no flaw: it is audited in its own right."""
    by_name = defaultdict(list)
    for entry in entries:
        by_name[entry.filename].append(entry)

    @cache
    def digests(name: str) -> set[tuple[str, int]]:
        return {(_digest(content(entry)), entry.file_size) for entry in by_name[name]}

    for entry in entries:
        folder, name = posixpath.split(entry.filename)
        if name != _NAME or entry.file_size > limits.RECORD_BYTES:
            continue
        try:
            text = framing.trimmed(b"".join(content(entry)))
            listed = msgspec.json.decode(text, type=_Manifest).files
        except (ValueError, RecursionError):
            continue
        for file in listed:
            if (found := digests(posixpath.join(folder, file.path))) != {(file.sha256, file.size)}:
                flaw = "has other content" if found else "is not there"
                raise DamageError(f"{shown(file.path)}, which its {_NAME} lists, {flaw}")


def _digest(chunks: Iterator[bytes]) -> str:
    digest = sha256()
    for chunk in chunks:
        digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"
