"""Key files of a general kind, as people save them."""

import base64
import json

import base58
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import mldsa
from tokens import Signer, b64, bare, one, policy

from receipt_audit import UsageError, load_trust

from issuer import anchor_witness, edited, outcome_witness, write_policy
from support import CALCULATOR, KEY, cli

ED, OTHER = Signer(), Signer("key-2", seed="two")
DID = "did:web:a.example"
BEFORE, AFTER = "2026-01-01T00:00:00Z", "2026-12-01T00:00:00Z"
RSA = {"kty": "RSA", "kid": "key-1", "n": "AQAB", "e": "AQAB"}


def multibase(signer):
    prefix = {"EdDSA": "ed01", "ES256": "8024", "ES256K": "e701"}[signer.alg]
    short = signer.raw if signer.alg == "EdDSA" else signer.public("X962", "CompressedPoint")
    return "z" + base58.b58encode(bytes.fromhex(prefix) + short).decode()


@pytest.mark.parametrize("alg", ["EdDSA", "ES256", "ES256K"])
def test_every_way_to_save_a_key(tmp_path, alg):
    signer = Signer(f"{DID}#key-1", alg)
    digits, der = signer.raw.hex(), signer.public("DER", "SubjectPublicKeyInfo")
    files = [
        signer.jwks(),
        signer.jwks(kid="key-1", use="sig", alg=alg),
        {"keys": [RSA, 7, {"kty": "OKP", "crv": "X25519", "x": "AA"}, signer.jwk()]},
        [signer.jwk()],
        signer.jwk(kid=None),
        signer.did(DID),
        {"didDocument": signer.did(DID)},
        {
            "id": DID,
            "assertionMethod": [{"id": signer.kid, "publicKeyMultibase": multibase(signer)}],
        },
        signer.pem,
        "\ufeff" + signer.pem.replace("\n", "\r\n"),
        f"The old key:\n{OTHER.pem}\nand the new one:\n{signer.pem}",
        json.dumps(signer.pem),
        digits,
        f"# seller\r\n{digits.upper()}  # since May\r\n{OTHER.raw.hex()}\r\n",
        f"{digits[:60]}\n{digits[60:]}\n",
        base64.b64encode(der).decode(),
        b64(signer.raw),
        f"did:key:{multibase(signer)}\n",
    ]
    for content in files:
        assert one(signer.x402(), bare(tmp_path, content)).integrity == "valid", content


def test_an_ml_dsa_key_is_the_same_in_each_form(tmp_path):
    key = mldsa.MLDSA65PrivateKey.from_seed_bytes(bytes(32)).public_key()
    raw = key.public_bytes_raw()
    pem = key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    for content in (pem.decode(), raw.hex(), {"kty": "AKP", "alg": "ML-DSA-65", "pub": b64(raw)}):
        assert {k.material for k in bare(tmp_path, content).policy.keys.values()} == {raw}


def test_a_private_key_is_refused_and_not_quoted(tmp_path):
    pem = ED.key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
    files = [
        pem,
        ED.pem + pem,
        pem.splitlines()[1],
        ED.jwk(d=b64(ED.secret)),
        {"keys": [OTHER.jwk(), {"kty": "oct", "k": b64(ED.secret)}]},
        ED.did(DID, privateKeyHex=ED.secret.hex()),
        ED.secret.hex(),
        f"0x{ED.raw.hex()}",
        (ED.secret + ED.raw).hex(),
    ]
    for content in files:
        with pytest.raises(UsageError, match="private key") as refusal:
            bare(tmp_path, content)
        assert ED.secret.hex() not in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "saying"),
    [
        ("", "empty"),
        (ED.pem[:-20], "cut off"),
        ({"keys": [RSA]}, "no Ed25519"),
        (ED.jwks(use="enc"), "no Ed25519"),
        (ED.jwks(alg="ES256"), "no Ed25519"),
        (f"{ED.raw.hex()}\n<html>", "line 2"),
        (f"// from the seller\n{json.dumps(ED.jwks())}", "other text stands before its JSON"),
        ("version =\u00a01", "column 10.: U.00A0 no-break space"),
        ("version = 1\rplugins = []\r", "CR alone"),
        ({"keys": [ED.jwk(), OTHER.jwk(kid=ED.kid)]}, "two different keys"),
    ],
)
def test_a_flawed_key_file_is_refused(tmp_path, content, saying):
    with pytest.raises(UsageError, match=saying):
        bare(tmp_path, content)


@pytest.mark.parametrize(
    ("stated", "reason"),
    [
        ({"valid_from": BEFORE, "valid_until": AFTER}, "SIGNATURE_VALID"),
        ({"valid_from": AFTER}, "KEY_NOT_YET_EFFECTIVE"),
        ({"valid_until": "2026-01-01"}, "KEY_RETIRED"),
        ({"exp": 1_780_000_000}, "KEY_RETIRED"),
        ({"valid_until": "soon"}, "KEY_RECORD_DEFECTIVE"),
        ({"revoked_at": BEFORE}, "KEY_REVOKED"),
        ({"revoked_at": AFTER}, "REVOKED_LATER"),
        ({"status": "revoked"}, "KEY_REVOKED"),
        ({"status": "retired"}, "KEY_INACTIVE_UNDATED"),
    ],
)
def test_a_jwks_dates_count_even_beside_a_copy_with_no_id(tmp_path, stated, reason):
    assert one(ED.peac(), bare(tmp_path, ED.jwks(**stated))).reason == reason
    assert (
        one(Signer("other id").peac(), bare(tmp_path, ED.pem, ED.jwks(**stated))).reason == reason
    )


def test_a_failure_is_a_forgery_only_under_the_key_that_it_names(tmp_path):
    def forged(kid):
        return Signer(kid, seed="thief").peac()

    assert one(forged("key-1"), bare(tmp_path, ED.jwks())).integrity == "invalid"
    assert one(forged("key-9"), bare(tmp_path, ED.jwks())).reason == "KEY_UNKNOWN"
    assert one(forged("key-1"), bare(tmp_path, ED.pem)).reason == "SIGNATURE_UNMATCHED"
    assert one(forged("key-1"), policy(tmp_path, ED.pem, keys_complete=True)).integrity == "invalid"
    for derived in (f"did:key:{multibase(ED)}", ED.raw.hex()):
        assert one(forged(derived), bare(tmp_path, ED.pem)).integrity == "invalid"


def test_only_an_assertion_method_signs_for_a_did(tmp_path):
    trust = bare(tmp_path, ED.did(DID, assertionMethod=[], authentication=["#key-1"]))
    assert one(Signer(f"{DID}#key-1").x402(), trust).integrity == "unknown"


def test_which_formats_a_general_key_serves(tmp_path):
    served = {key.format for key in bare(tmp_path, ED.pem).policy.keys.values()}
    assert {"peac", "x402"} <= served
    assert not served & {"oati", "stratalize", "scorecompute"}
    narrow = policy(tmp_path, ED.jwks(), CALCULATOR.keys(), formats=["x402"])
    assert (one(ED.x402(), narrow).integrity, one(ED.peac(), narrow).integrity) == (
        "valid",
        "unknown",
    )
    for formats, saying in ((["oati"], "cannot serve oati"), (["x402", "pecan"], "pecan")):
        with pytest.raises(UsageError, match=saying):
            policy(tmp_path, ED.jwks(), formats=formats)


def test_history_finds_a_key_that_has_no_id(tmp_path):
    (derived,) = {key.id for key in bare(tmp_path, ED.pem).policy.keys.values()}

    def compromised(name, *files):
        return policy(tmp_path, *files, key_history=[{"key_id": name, "compromised_at": BEFORE}])

    for name, files in ((derived, [OTHER.pem]), (ED.raw.hex(), [OTHER.pem]), (ED.kid, [])):
        assert one(ED.peac(), compromised(name, ED.pem, *files)).reason == "KEY_COMPROMISED"
    for name, files in ((derived, [OTHER.pem]), (ED.kid, [ED.pem, OTHER.pem])):
        with pytest.raises(UsageError, match="which is not in"):
            compromised(name, *files)


def test_a_key_is_listed_and_compared_once(tmp_path):
    old = write_policy(tmp_path, {"s": (ED.jwks(), {})}, "old")
    both = {"keys": [ED.jwk(), OTHER.jwk()]}
    new = write_policy(tmp_path, {"s": (both, {"formats": ["peac"]})}, "new")
    assert len(load_trust(old).policy.keys) > 1
    assert len(json.loads(cli("keys", "list", "--trust", old, "--json", expect=0).stdout)) == 1
    changes = json.loads(cli("keys", "diff", old, new, "--json", expect=3).stdout)
    assert [(c["key_id"], c["change"]) for c in changes] == [
        ("key-1", "vanished"),
        ("key-2", "added"),
    ]


def test_the_ends_of_the_calendar_in_any_time_zone(store):
    first, last = "0001-01-01T00:00:00+01:00", "9999-12-31T23:59:59-05:00"
    receipt, forged = KEY.gsr("g"), edited(KEY.gsr("f"), "/payment/asset", "DAI")
    store.trusting(
        key_history=[{"key_id": KEY.id, "effective_at": first, "retired_at": last}],
        top={"waivers": [{"reason": "Known", "receipt_id": "f", "expires": last}]},
        witnesses=[
            anchor_witness(receipt) | {"time": first},
            outcome_witness("g") | {"time": last},
        ],
    ).put("a.jsonl", receipt, forged)
    assert (store.run().valid, store.exceptions()) == (1, [])
    assert "9999-12-31" in cli("keys", "list", store.out, expect=0).stdout
    cli("explain", store.out, "f", expect=0)
    cli("report", store.out, "--to", store.folder / "report", expect=0)
    cli("export", store.out, "--id", "g", "--to", store.folder / "p.zip", expect=0)
