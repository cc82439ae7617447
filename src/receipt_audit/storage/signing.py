"""Ed25519 signatures on runs, reports and packages.

A signature is 64 raw bytes over a file's exact bytes, which `openssl pkeyutl -rawin` can check.
A manifest holds the digest of the one before it, so its signature covers every earlier run.
"""

import hmac
from hashlib import sha256

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from receipt_audit.errors import LedgerError, UsageError
from receipt_audit.storage import files
from receipt_audit.storage.runs import DELIVERED, MANIFEST, Run, read_checked

SIGNATURE = f"{MANIFEST}.sig"


def private_key(address: str) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(_read(address), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UsageError(
            f"{address} is not an Ed25519 private key in PEM with no passphrase; `openssl genpkey -algorithm ed25519` makes one"
        )
    return key


def public_key(address: str) -> str:
    try:
        key = serialization.load_pem_public_key(_read(address))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise UsageError(
            f"{address} is not an Ed25519 public key in PEM; `openssl pkey -pubout` makes one from the private key"
        )
    return key.public_bytes_raw().hex()


def _read(address: str) -> bytes:
    with files.given(address):
        return files.read(files.absolute(address))


def signer(key: Ed25519PrivateKey | None) -> str | None:
    """Return the public half as a manifest or package names it: 32 bytes in hex."""
    return None if key is None else key.public_key().public_bytes_raw().hex()


def fingerprint(signed_by: str) -> str:
    """The same as `openssl pkey -pubin -outform DER | sha256sum`."""
    der = Ed25519PublicKey.from_public_bytes(bytes.fromhex(signed_by)).public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return sha256(der).hexdigest()


def verifies(signed_by: str, signature: bytes, data: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(signed_by)).verify(signature, data)
    except (InvalidSignature, ValueError):
        return False
    return True


def sign_manifest(folder: str, data: bytes, key: Ed25519PrivateKey | None) -> None:
    """Call before the manifest is written, so that no published run lacks its signature."""
    if key is not None:
        files.write(files.join(folder, SIGNATURE), key.sign(data), durable=True)


def mark_key(key: Ed25519PrivateKey | None) -> bytes:
    """Derive the key that seals a run's marks. Workers get this, and never the signing key."""
    if key is None:
        return b""
    return hmac.digest(key.private_bytes_raw(), b"receipt-audit marks", "sha256")


def delivery(run: Run, key: Ed25519PrivateKey | None) -> bytes:
    return b"" if key is None else key.sign(_delivered(run))


def is_delivered(run: Run) -> bool:
    """Tell whether its new exceptions were alerted on. Format 1 took that for granted.

    Of a signed run only its key can say so, or a writer of the folder could use an alert up.
    """
    if run.manifest.format_version == 1:
        return not run.manifest.counts["archives"].get("unreadable")
    try:
        signature = files.read(files.join(run.folder, DELIVERED))
    except files.NotFoundError:
        return False
    signed_by = run.manifest.signed_by
    return signed_by is None or verifies(signed_by, signature, _delivered(run))


def _delivered(run: Run) -> bytes:
    return f"receipt-audit delivered {run.sha256}".encode()


def signer_of(run: Run) -> str | None:
    """Return the key that signed a run, whoever holds it. Raises where its signature does not hold."""
    data = read_checked(files.join(run.folder, MANIFEST), run.sha256)
    signed_by = run.manifest.signed_by
    try:
        signature = files.read(files.join(run.folder, SIGNATURE))
    except files.NotFoundError:
        if signed_by is None:
            return None
        raise LedgerError(
            f"run {run.id} was signed, and its signature is gone; restore it from a backup"
        ) from None
    if signed_by is None or not verifies(signed_by, signature, data):
        raise LedgerError(
            f"the manifest of run {run.id} does not match its signature; restore both from a backup"
        )
    return signed_by


def require_signer(run: Run, expected: str | None) -> str | None:
    """As `signer_of`, and refuse a run that the expected key, if there is one, did not sign."""
    found = signer_of(run)
    if expected not in (None, found):
        raise LedgerError(f"run {run.id} is {standing(found)}")
    return found


def require_predecessor(
    previous: Run | None, key: Ed25519PrivateKey | None, sign_from: str | None = None
) -> None:
    """Refuse to carry on first-seen times that the key's holder did not vouch for.

    A chain that was never signed looks just like a forged one with its signatures left off. So
    only the operator can take one up, or change the key, by naming its head in `sign_from`.
    That names one manifest, so it opens nothing if it stays in a job file.
    """
    if key is None and sign_from is not None:
        raise UsageError("--sign-from needs --sign-key")
    if previous is None or (sign_from or "").lower() == previous.sha256:
        return
    if (found := signer_of(previous)) == signer(key):
        return
    if key is None:
        raise UsageError(f"the runs in {previous.out} are signed; give --sign-key")
    raise UsageError(
        f"run {previous.id} is {standing(found)}. If this key signed the runs so far, the folder was rewritten: "
        "restore it from a backup. To start signing, or to change the key, give --sign-from with the head digest that `receipt-audit check` prints"
    )


def standing(signed_by: str | None) -> str:
    if signed_by is None:
        return "not signed"
    return f"signed by another key, with the fingerprint {fingerprint(signed_by)}"
