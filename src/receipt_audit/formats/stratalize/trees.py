"""Merkle roots: the candidate constructions of an ACR tree, and the path of a synthesis proof."""

from binascii import hexlify, unhexlify
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import get_args

import orjson

from receipt_audit.crypto.hashes import keccak
from receipt_audit.formats.stratalize.settings import AcrTree

CONSTRUCTIONS: tuple[str, ...] = get_args(AcrTree)
TREES = ("steps", "scopes")
EMPTY_ROOT = sha256(b"").hexdigest()


def acr_root(leaves: Sequence[str], construction: str) -> str:
    """Return the root of lower-case hex leaves. `docs/formats/stratalize.md` defines each construction."""
    if not leaves:
        return EMPTY_ROOT
    as_hex, prefix = construction.startswith("hex"), b""
    level = list(map(str.encode if as_hex else unhexlify, leaves))
    if construction == "rfc6962":  # Moving an odd node up gives the RFC's unbalanced tree.
        level, prefix = [sha256(b"\x00" + leaf).digest() for leaf in level], b"\x01"
    duplicate, ordered = "duplicate" in construction, construction.endswith("sorted")
    while len(level) > 1:
        if duplicate and len(level) % 2:
            level.append(level[-1])
        parents = [
            sha256(right + left if ordered and right < left else prefix + left + right).digest()
            for left, right in zip(level[::2], level[1::2], strict=False)
        ]
        level = (list(map(hexlify, parents)) if as_hex else parents) + level[2 * len(parents) :]
    return level[0].decode() if as_hex else level[0].hex()


class Trees:
    """The leaves that one piece of evidence offers for an ACR's trees, and the roots built from them.

    A root takes a hash for each leaf. So those that `examine` has built are kept with the facts, and
    a night builds only the others, such as those that a new pin asks for.
    """

    def __init__(self, body: Mapping[str, list[str] | None], built: str | None = None) -> None:
        self.leaves = {tree: own for tree in TREES if (own := body[tree]) is not None}
        self._roots: dict[str, str] = orjson.loads(built or "{}")

    @property
    def built(self) -> str | None:
        return orjson.dumps(self._roots).decode() if self._roots else None

    def root(self, tree: str, construction: str) -> str:
        if (name := f"{tree} {construction}") not in self._roots:
            self._roots[name] = acr_root(self.leaves[tree], construction)
        return self._roots[name]

    def matched(self, signed: Mapping[str, str | None], pinned: str | None) -> dict[str, str]:
        """Name a construction for each tree that has its signed root: one that fits both, if there is one."""
        matched: dict[str, str] = {}
        for name in (pinned,) if pinned else CONSTRUCTIONS:
            fitting = [
                tree
                for tree, leaves in self.leaves.items()
                # The empty root is published, and no lone leaf may stand in for it.
                if bool(leaves) != (signed.get(tree) == EMPTY_ROOT)
                and self.root(tree, name) == signed.get(tree)
            ]
            if len(fitting) == len(self.leaves):
                return dict.fromkeys(self.leaves, name)
            matched = dict.fromkeys(fitting, name) | matched
        return matched


@lru_cache(maxsize=4096)
def no_decision_leaf(step_index: int) -> str:
    return sha256(f"ACR-NO-SCOPE-DECISION:{step_index}".encode()).hexdigest()


def root_from_path(leaf: str, siblings: Iterable[str]) -> str:
    node = bytes.fromhex(leaf)
    for sibling in map(bytes.fromhex, siblings):
        node = keccak(node + sibling if node < sibling else sibling + node)
    return node.hex()
