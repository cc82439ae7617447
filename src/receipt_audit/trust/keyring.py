"""Merge the listings of keys into one keyring, with the history that the policy gives each key."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

from msgspec.structs import replace

from receipt_audit.core import instants
from receipt_audit.core.facts import Signature
from receipt_audit.crypto.signatures import EIP712, ES256K
from receipt_audit.schemas.policy import Issuer, KeyHistory
from receipt_audit.trust.keys import EVERY_KEY, NOTICE, SPELLING_CHARS, Key, Window, last_part
from receipt_audit.trust.policy_file import blaming

#: By issuer, format and key id.
Keyring = dict[tuple[str, str, str], Key]

_DERIVED_ID = re.compile(r"\w+-[0-9a-f]{16}")


class Listing(NamedTuple):
    """The keys that one file gives to one format."""

    settings: Issuer
    keys: list[Key]
    bare: bool


class KeyIndex:
    """Finds the keys of one format that a signature may mean."""

    def __init__(self, keys: list[Key]) -> None:
        self._all, self._unnamed = keys, [key for key in keys if not key.named]
        self._by_name: dict[str, list[Key]] = defaultdict(list)
        self._by_fingerprint: dict[str, list[Key]] = defaultdict(list)
        for key in keys:
            self._by_fingerprint[key.fingerprint].append(key)
            for name in {
                key.id,
                *key.aliases,
                *(spelling[:SPELLING_CHARS] for spelling in key.spellings),
            }:
                self._by_name[name].append(key)

    def find(self, signature: Signature) -> list[Key]:
        if signature.fingerprint is not None:
            # No id says which listing is meant, so the restrictions of each hold.
            same = self._by_fingerprint.get(signature.fingerprint, [])
            keys = [reduce(_restricted_by, same, key) for key in same]
            if signature.algorithm == EIP712:  # A secp256k1 key also stands for its address.
                keys = [replace(k, algorithm=EIP712) if k.algorithm == ES256K else k for k in keys]
            return keys
        if signature.key_id is None:
            return self._all
        part = last_part(signature.key_id)
        for name in (signature.key_id, part, part[:SPELLING_CHARS]):
            keys = [k for k in self._by_name.get(name, ()) if k.named and k.is_named_by(signature)]
            if keys:
                # A withdrawn id must not pass under a copy of its key that has no id.
                return keys if keys[0].algorithm == NOTICE else keys + self._unnamed
        return self._unnamed


def rules_of(settings: Issuer) -> Issuer:
    return replace(settings, name="", key_file="", key_history=())


def merge(listings: list[Listing], by_format: dict[str, dict[str, Issuer]]) -> Keyring:
    """One key under one id is one key, whichever issuers list it. It is the first one's."""
    listings = _with_notices(listings)
    owned: dict[str, list[Key]] = defaultdict(list)
    for listing in listings:
        owned[listing.settings.name] += listing.keys
    histories: dict[tuple[str, tuple[KeyHistory, ...]], dict[str, KeyHistory]] = {}
    keys: Keyring = {}
    holders: dict[tuple[str, str, str], str] = {}
    for settings, listed, bare in listings:
        with blaming(f"issuer {settings.name}"):
            if (name := (settings.name, settings.key_history)) not in histories:
                histories[name] = _history(settings, owned[settings.name])
            for key in _with_history(listed, histories[name]):
                holder = holders.setdefault((key.format, key.id, key.fingerprint), key.issuer)
                if (other := keys.get((holder, key.format, key.id))) is not None:
                    if not bare and rules_of(by_format[key.format][holder]) != rules_of(settings):
                        raise ValueError(f"key {key.id} is also {holder}'s, with other settings")
                    key = _merged(other, key)
                keys[holder, key.format, key.id] = key
    return _spread(keys)


def _with_notices(listings: list[Listing]) -> list[Listing]:
    """Apply each notice to the keys that it means. One that means none stays, to fail its id."""
    notices = defaultdict(list)
    for listing in listings:
        for key in listing.keys:
            if key.algorithm == NOTICE:
                notices[key.id].append((key, listing.bare))
    applied = set()

    def amended(key: Key, bare: bool) -> Key:
        for notice, loose in notices.get(key.id, ()):
            # A file that is given on its own may be any issuer's.
            if notice.issuer == key.issuer or loose or bare:
                applied.add(notice)
                key = _restricted_by(key, notice)
        for notice, _ in notices.get(EVERY_KEY, ()):
            if notice.issuer == key.issuer:
                key = replace(
                    key, speaks_for=tuple(dict.fromkeys(key.speaks_for + notice.speaks_for))
                )
        return key

    listed = [
        [amended(k, bare) for k in keys if k.algorithm != NOTICE] for _, keys, bare in listings
    ]
    for keys, listing in zip(listed, listings, strict=True):
        left = (k for k in listing.keys if k.algorithm == NOTICE and k.id != EVERY_KEY)
        keys += [notice for notice in left if notice not in applied]
    return [listing._replace(keys=keys) for keys, listing in zip(listed, listings, strict=True)]


def _history(settings: Issuer, keys: list[Key]) -> dict[str, KeyHistory]:
    """Return the issuer's entries by the id of the key that each one means."""
    ids, entries = {key.id for key in keys}, dict[str, KeyHistory]()
    for entry in settings.key_history:
        meant = {entry.key_id} if entry.key_id in ids else _meant(entry.key_id, keys)
        if not meant:
            raise ValueError(
                f"key_history names {entry.key_id}, which is not in {settings.key_file}; "
                "`receipt-audit keys list --trust FILE` shows a key file's ids"
            )
        for name in meant:
            if entries.setdefault(name, entry) is not entry:
                raise ValueError(f"key_history names {entry.key_id} twice")
    return entries


def _meant(name: str, keys: list[Key]) -> set[str]:
    signatures = (Signature(name), Signature(name.lower()))
    if found := {key.id for key in keys if any(map(key.is_named_by, signatures))}:
        return found
    # An issuer's only key may go by the id that its receipts use, but not by another key's.
    alone = len({key.id for key in keys}) == 1 and not keys[0].named
    return {keys[0].id} if alone and not _DERIVED_ID.fullmatch(name) else set()


def _with_history(listed: Iterable[Key], entries: dict[str, KeyHistory]) -> Iterator[Key]:
    for key in listed:
        entry = entries.get(key.id, KeyHistory(key.id))
        start, end, compromised_at = (
            None if moment is None else instants.from_datetime(moment)
            for moment in (entry.effective_at, entry.retired_at, entry.compromised_at)
        )
        if start is not None and end is not None and end <= start:
            raise ValueError(f"key {key.id} is retired before it takes effect")
        windows = key.windows
        if (start, end) != (None, None):
            windows += (Window("key_history", start, end, published=False),)
        yield replace(key, windows=windows, compromised_at=compromised_at)


def _merged(first: Key, second: Key) -> Key:
    speakers = {key.speaks_for for key in (first, second) if key.speaks_for}
    if (first.algorithm, first.fingerprint) != (second.algorithm, second.fingerprint) or len(
        speakers
    ) > 1:
        raise ValueError(f"the id {first.id} stands for two different keys")
    return replace(
        _restricted_by(first, second),
        speaks_for=next(iter(speakers), ()),
        aliases=tuple(dict.fromkeys(first.aliases + second.aliases)),
    )


def _restricted_by(first: Key, second: Key) -> Key:
    compromises = [at for at in (first.compromised_at, second.compromised_at) if at is not None]
    return replace(
        first,
        objections=tuple(dict.fromkeys(first.objections + second.objections)),
        windows=tuple(dict.fromkeys(first.windows + second.windows)),
        revocations=tuple(dict.fromkeys(first.revocations + second.revocations)),
        inactive=first.inactive or second.inactive,
        revoked_undated=(second if first.revoked_undated is None else first).revoked_undated,
        compromised_at=min(compromises, default=None),
    )


def _spread(keys: Keyring) -> Keyring:
    """Let no second listing of a key escape what is held against the first.

    A thief holds the key, not its id, so a compromise holds for every id. A listing with no id
    answers to any id, so it shares all restrictions with the others of its format.
    """
    listings = defaultdict(list)
    for key in keys.values():
        listings[key.fingerprint].append(key)
    spread = {}
    for name, key in keys.items():
        same = listings[key.fingerprint] if key.material else [key]
        times = [other.compromised_at for other in same if other.compromised_at is not None]
        shared = [o for o in same if o.format == key.format and not (o.named and key.named)]
        merged = reduce(_restricted_by, shared, key)
        spread[name] = replace(merged, compromised_at=min(times, default=None))
    return spread
