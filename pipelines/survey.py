"""List the store. The driver does this before anything is written, or Beam is loaded."""

from collections.abc import Container

from receipt_audit.archives import listing
from receipt_audit.archives.listing import Entry
from receipt_audit.archives.selection import Selection
from receipt_audit.core.limits import MIB
from receipt_audit.core.text import printable
from receipt_audit.storage import files, paging
from receipt_audit.storage.catalogue import TRUST_FILE, Archive
from receipt_audit.storage.paging import Pages
from receipt_audit.storage.trust_files import Trust

#: A smaller file that grows is simply read again, which spares opening each as it is listed.
_TAIL_FROM = MIB // 2


def survey(selection: Selection, out: str, trust: Trust, own: Container[str] = ()) -> Pages:
    entries = listing.find(selection.inputs, out, selection.excludes)
    return paging.pack(
        _listed(entry, selection, trust) for entry in entries if entry.address not in own
    )


def _listed(entry: Entry, selection: Selection, trust: Trust) -> Archive:
    path = entry.address
    is_text = path.isascii() or path == path.encode(errors="replace").decode()
    archive = Archive(path if is_text else printable(path))
    if path in trust.digests:
        archive.status, archive.detail = "skipped", TRUST_FILE
    elif selection.excludes(path):
        archive.status, archive.unread, archive.why_unread = "excluded", True, "outside"
    elif not is_text:
        archive.fail("its name is not UTF-8; rename it")
    elif entry.problem is not None:
        archive.fail(printable(entry.problem))
    else:
        archive.size, archive.version, archive.modified = (
            entry.size,
            entry.version,
            int(entry.modified),
        )
        if entry.size >= _TAIL_FROM and not files.is_remote(path):
            archive.tail = files.tail(path, entry.size)
    return archive
