"""Thirty-two bare bytes may be a private key, so a run keeps them only once they have verified."""

import base64
import zipfile
from itertools import count

import pytest
from tokens import Signer, bare

from receipt_audit import UsageError
from receipt_audit.crypto.signatures import is_weak_ed25519
from receipt_audit.trust import bare_keys
from receipt_audit.trust.policy import build_policy

from issuer import sha, write_policy
from support import cli, refused, snapshot

ISSUER, NEXT = Signer(), Signer("key-2", seed="two")
#: The one private key in sixteen that is also a public key.
SECRET = next(s for n in count() if not is_weak_ed25519(s := Signer(seed=str(n)).secret))
DIGITS, BASE64 = SECRET.hex(), base64.b64encode(SECRET).decode()


@pytest.mark.parametrize(
    "content",
    [
        f"{DIGITS}\n",
        f"{DIGITS[:60]}\r\n{DIGITS[60:]}\r\n",
        f'# ours\n"ed25519:{DIGITS.upper()}", {ISSUER.raw.hex()}',
        BASE64,
        [BASE64.rstrip("="), ISSUER.jwk()],
        f"{ISSUER.pem}{DIGITS}\n",
        f"{ISSUER.pem}{DIGITS}".replace("\n", "\\n"),
        f"{ISSUER.raw.hex()} # was {DIGITS}\n#{NEXT.secret.hex()}",
    ],
)
def test_the_copy_has_the_same_keys_and_none_of_the_bytes(tmp_path, content):
    policy = bare(tmp_path, content).policy
    (kept,) = bare_keys.kept_sources(policy, {sha(ISSUER.raw)})
    text = kept.key_document.lower()
    assert not any(s.lower()[:16] in text for s in (DIGITS, BASE64, NEXT.secret.hex()))
    copy = build_policy([kept])
    assert {name: key.fingerprint for name, key in copy.keys.items()} == {
        name: key.fingerprint for name, key in policy.keys.items()
    }


def test_a_key_is_kept_from_its_first_signature_on(store):
    def trusting(**history):
        settings = {"key_file": "keys", "key_history": [{"key_id": DIGITS} | history]}
        store.policy = write_policy(store.folder / "trust", {"seller": ({}, settings)})

    def exported(key):
        return (
            "keys",
            "export",
            store.out,
            f"ed25519-{sha(key)[:16]}",
            "--to",
            store.folder / "kept",
        )

    lines = [key.hex() for key in (ISSUER.raw, NEXT.raw, SECRET)]
    (store.folder / "trust" / "keys").write_text("\n".join(lines))
    trusting(retired_at="2026-01-01")
    store.put("a.jsonl", ISSUER.peac("a"), Signer(seed="stranger").peac("b"))
    store.run()
    refused(*exported(NEXT.raw), saying="verified nothing")
    package = store.folder / "package.zip"
    cli("export", store.out, "--sample", 2, "--seed", 1, "--to", package, expect=0)
    cli("reperform", package, expect=0)
    with zipfile.ZipFile(package) as packed:
        contents = [packed.read(name) for name in packed.namelist()]
        with pytest.raises(UsageError, match="a run's copy"):
            bare(store.folder, packed.read("trust/keys-1.json").decode())

    trusting()
    with pytest.raises(UsageError, match="looser"):
        store.backfill()
    trusting(retired_at="2025-01-01")
    store.put("b.jsonl", NEXT.peac("c"))
    assert store.run().valid == 2
    (store.archive / "b.jsonl").unlink()
    store.run()
    cli(*exported(NEXT.raw), expect=0)
    assert (store.folder / "kept").read_text().split() == lines[:2]
    for data in (*contents, *snapshot(store.out).values()):
        assert DIGITS.encode() not in data and SECRET not in data
