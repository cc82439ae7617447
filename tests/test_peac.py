"""PEAC records: the SDK's own, the public vectors, bundles, parents and policies."""

import json
import zipfile
from hashlib import sha256

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokens import (
    FIXTURES,
    VECTORS,
    Signer,
    bare,
    changed_token,
    lines_of,
    needs_vectors,
    one,
    policy,
    through_every_command,
)

from receipt_audit import UsageError, load_trust, verify

from issuer import line, write_policy
from support import cli, codes

FOLDER = FIXTURES / "peac"
TRUST = load_trust(FOLDER / "jwks.json")
ISSUED = lines_of(FOLDER / "receipts.jsonl")
ISSUER = Signer()
PUBLISHED = VECTORS / "peac" / "specs" / "conformance" / "fixtures"
RULES = {"rule": "allow"}


def digest(data):
    return f"sha256:{sha256(data).hexdigest()}"


def child(jti, **links):
    return ISSUER.peac(jti, extensions={"org.peacprotocol/correlation": links})


def test_a_record_is_read_in_each_of_its_forms():
    carrier = ISSUED[0]
    token = carrier["receipt_jws"]
    forms = [
        carrier,
        token,
        f"{token}\r".encode(),
        f"PEAC-Receipt: {token}".encode(),
        f"{token},200".encode(),
        {"headers": {"peac-receipt": token}},
    ]
    assert {one(form, TRUST).integrity for form in forms} == {"valid"}
    assert one(carrier | {"receipt_ref": digest(b"")}, TRUST).reason == "DIGEST_MISMATCH"


@settings(max_examples=400)
@given(st.sampled_from(ISSUED), st.data())
def test_no_change_to_a_signed_value_stays_valid(carrier, data):
    token = changed_token(data, carrier["receipt_jws"])
    assume(token != carrier["receipt_jws"])
    for form in ({"receipt_jws": token}, token.encode()):
        assert "valid" not in {report.integrity for report in verify(line(form), TRUST)}


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b'"\\ud800"', "SCHEMA_INVALID"),
        (b'{"\\uffff":1}', "SCHEMA_INVALID"),
        (b"9007199254740992", "SCHEMA_INVALID"),
        (b'{"a":1,"a":2}', "RECORD_DUPLICATE_MEMBER"),
        (b"[" * 40 + b"]" * 40, "LIMIT_EXCEEDED"),
        (b'["\\u00e9",9007199254740991,true,null]', "SIGNATURE_VALID"),
    ],
)
def test_a_payload_must_be_i_json(tmp_path, value, reason):
    claims = (
        b'{"peac_version":"0.2","kind":"evidence","type":"a.b/c","iss":"did:x:y","iat":1,"jti":"j"'
    )
    token = ISSUER.token(
        claims + b',"extensions":{"a.b/c":%s}}' % value, typ="interaction-record+jwt"
    )
    assert one(token, bare(tmp_path, ISSUER.jwks())).reason == reason


def test_a_critical_field_is_looked_for_in_the_claims(tmp_path):
    trust = policy(tmp_path, ISSUER.jwks(), critical_fields=["/sub", "/payload/note"])
    records = (ISSUER.peac(), ISSUER.peac(sub="s"), ISSUER.x402(), ISSUER.x402(note="n"))
    assert [one(record, trust).integrity for record in records] == ["valid", "unknown"] * 2


def test_a_jti_belongs_to_its_iss(tmp_path):
    other = Signer(seed="two")
    trust = bare(tmp_path, ISSUER.jwks(), other.jwks())
    for signer in (ISSUER, other):
        assert (
            codes(one(ISSUER.peac(), trust, signer.peac(iss="https://b.example")), "fail") == set()
        )
    assert codes(one(ISSUER.peac(), trust, ISSUER.peac(iat=5)), "fail") == {"RECEIPT_ID_CONFLICT"}


def test_the_issuer_file_binds_and_revokes_keys(tmp_path):
    file = {"version": "peac-issuer/0.1", "issuer": "https://a.example"}
    for trust in (
        policy(tmp_path, ISSUER.jwks(), file),
        policy(tmp_path, ISSUER.pem, hosts=["a.example"]),
    ):
        assert one(ISSUER.peac(), trust).integrity == "valid"
        assert one(ISSUER.peac(iss="https://b.example"), trust).reason == "SIGNER_MISMATCH"
    file["revoked_keys"] = [{"kid": ISSUER.kid, "revoked_at": "2999-01-01T00:00:00Z"}]
    for keys in (ISSUER.jwks(), ISSUER.pem, Signer("new", seed="two").jwks()):
        for load in (bare, policy):
            assert one(ISSUER.peac(), load(tmp_path, keys, file)).reason == "KEY_REVOKED"


def test_a_missing_parent_is_noticed(tmp_path):
    trust, record = bare(tmp_path, ISSUER.jwks()), child("c", parent_jti="a", depends_on=["b"])
    a, b, forged = ISSUER.peac("a"), ISSUER.peac("b"), Signer(seed="thief").peac("b")
    found = [
        "PARENT_NOT_FOUND" in codes(one(record, trust, *rest))
        for rest in ([a, b], [a], [a, forged])
    ]
    assert found == [False, True, True]


def test_a_run_notices_a_missing_parent_and_a_reused_jti(store):
    store.policy = write_policy(store.folder / "trust", {"peac": (ISSUER.jwks(), {})})
    namesakes = [
        ISSUER.peac("d"),
        ISSUER.peac("d", iat=5),
        ISSUER.peac("d", iss="https://b.example"),
    ]
    store.put("a.jsonl", child("b", parent_jti="a"), child("c", parent_jti="b"), *namesakes)
    store.run()
    assert (store.found("PARENT_NOT_FOUND"), store.found("RECEIPT_ID_CONFLICT")) == (
        ["b"],
        ["d", "d"],
    )


def test_policy_and_content_digests(tmp_path):
    trust = bare(tmp_path, ISSUER.jwks())
    record = ISSUER.peac(
        policy={"digest": digest(line(RULES))}, representation={"content_hash": digest(b"hi")}
    )
    standing = {"evidence": "policy", "body": RULES}
    content = {"evidence": "content", "receipt_id": "r1", "text": "hi"}
    cases = [
        ([], "unknown"),
        ([standing], "unknown"),
        ([standing, content], "pass"),
        ([standing | {"receipt_id": "r1"}, content], "pass"),
        ([standing | {"body": {}}, content], "unknown"),
        ([standing | {"body": {}, "receipt_id": "r1"}, standing, content], "fail"),
        ([standing, content, content | {"text": "ho"}], "fail"),
    ]
    assert [one(record, trust, *given).binding for given, _ in cases] == [
        result for _, result in cases
    ]


def test_a_bundle_is_held_against_its_manifest(store):
    tokens = [ISSUER.peac("a"), ISSUER.peac("b")]
    manifest = {
        "files": [{"path": "policy/policy.yaml", "sha256": digest(b"allow: true"), "size": 11}],
        "receipts": [{"receipt_hash": digest(t)} for t in tokens],
        "version": "peac-bundle/0.1",
    }
    manifest["content_hash"] = digest(line(manifest))
    seal = ISSUER.token({"content_hash": manifest["content_hash"]}, typ="peac-receipt/0.1")

    def audited(records, manifest, keys, policies=(b"allow: true",)):
        with zipfile.ZipFile(store.archive / "bundle.zip", "w") as bundle:
            bundle.writestr("manifest.json", json.dumps(manifest, indent=2))
            bundle.writestr("receipts.ndjson", b"\n".join(records) + b"\n")
            bundle.writestr("keys/keys.json", json.dumps(ISSUER.jwks(), indent=2))
            bundle.writestr("bundle.sig", seal)
            for text in policies:
                bundle.writestr("policy/policy.yaml", text)
        store.out = store.out.with_name(f"{store.out.name}+")
        store.policy = write_policy(store.folder / "trust", {"peac": (keys, {})})
        store.run()
        return {row["code"] for row in store.table("exceptions")}

    assert audited(tokens, manifest, ISSUER.jwks(valid_from="2026-01-01")) == set()
    assert audited(tokens[:1], manifest, ISSUER.jwks()) == {"BUNDLE_INCOMPLETE"}
    cut = manifest | {"receipts": manifest["receipts"][:1]}
    assert audited(tokens[:1], cut, ISSUER.jwks()) == {"DIGEST_MISMATCH", "EVIDENCE_ORPHANED"}
    for policies, flaw in (([b"allow: none"], "has other content"), ([], "is not there")):
        assert audited(tokens, manifest, ISSUER.jwks(), policies) == {"ARCHIVE_DAMAGED"}
        assert f"which its manifest.json lists, {flaw}" in store.table("archives")[0]["detail"]
    stranger = Signer("other", seed="two").jwks()
    assert audited(tokens, manifest, stranger) == {"KEY_UNKNOWN", "BUNDLE_UNCONFIRMED"}


def test_every_command(tmp_path):
    pointer = {"receipt_ref": ISSUED[1]["receipt_ref"]}
    rows = through_every_command(tmp_path, "peac", ["jwks.json"], "key-1", [pointer])
    assert {(row["amount"], row["asset"]) for row in rows} == {
        (str(1000 + n), "USD") for n in range(12)
    }


def test_a_package_holds_the_policy_that_its_record_cites(store):
    store.policy = write_policy(store.folder / "trust", {"peac": (ISSUER.jwks(), {})})
    record = ISSUER.peac(policy={"digest": digest(line(RULES))})
    store.put("a.jsonl", record, {"evidence": "policy", "body": RULES})
    store.run()
    assert store.column("binding") == {"r1": "pass"}
    cli("export", store.out, "--sample", 1, "--seed", 1, "--to", store.folder / "p.zip", expect=0)
    cli("reperform", store.folder / "p.zip", "--trust", store.policy, expect=0)


#: The cases in which we differ, as `docs/formats/peac.md` explains, with our result.
DIFFERENT = {
    "type-extension-missing-strict-error": True,
    "type-extension-mismatch-strict-error": True,
    "typ-missing-interop": False,
    "boundary-type-max-length": False,
    "step3-reject-constraint-violation": True,
    "wire01-receipt-rejected-by-verifyLocal": True,
}
#: These describe a call of the SDK, or no record. The tests above cover the first three.
NO_RECORD = {
    "reject-duplicate-jti-in-bundle", "policy-binding-failed", "step7-reject-issuer-mismatch",
    "reject-missing-public-key", "reject-missing-jws-input", "challenge-all-7-types",
}  # fmt: skip


@needs_vectors
def test_the_unsigned_cases_once_signed(tmp_path):
    trust, wrong, count = bare(tmp_path, ISSUER.pem), [], 0
    for path in (PUBLISHED / "wire-02").rglob("*.json"):
        for case in json.loads(path.read_text())["fixtures"]:
            name, given, count = case["name"], case["input"], count + 1
            if name in NO_RECORD:
                continue
            header = {"typ": None if name == "typ-missing-interop" else "interaction-record+jwt"}
            header |= given.get("header", {}) | given.get("header_overrides", {})
            claims = given["claims"]
            if size := given.get("jws_size_exceeds_bytes"):
                claims["extensions"] = {f"a.b/c{n}": "x" * (size // 8) for n in range(8)}
            signer = Signer(seed="wrong") if given.get("use_wrong_key") else ISSUER
            report = one({"receipt_jws": signer.token(claims, **header).decode()}, trust)
            if (report.integrity == "valid") != DIFFERENT.get(name, case["expected"]["valid"]):
                wrong.append((name, report.reason))
    assert (wrong, count) == ([], 232)


@needs_vectors
def test_the_signed_vectors(tmp_path):
    def read(name):
        return json.loads((PUBLISHED / name).read_text())

    for vector in read("crypto/golden-vectors.json")["vectors"]:
        assert one(vector["jws"], bare(tmp_path, vector["public_key_hex"])).integrity == "valid"
    for name in ("ts-issued-receipt", "policy-binding-vector"):
        vector = read(f"go-interaction-record/{name}.json")
        given = {"evidence": "policy", "body": json.loads(vector.get("policy_json", "0"))}
        report = one(vector["jws"], bare(tmp_path, vector["public_key_b64url"]), given)
        assert (report.integrity, report.binding == "pass") == ("valid", "policy_json" in vector)
    quickstart = VECTORS / "peac/examples/dotnet-quickstart/fixtures"
    trust = bare(tmp_path, json.loads((quickstart / "pubkey.json").read_text())["public_key_b64u"])
    records = json.loads((quickstart / "records.json").read_text())["records"]
    assert [one(record["jws"], trust).integrity for record in records] == ["valid"] * 6
    for path in (PUBLISHED / "bundle" / "vectors").iterdir():
        (tmp_path / "keys.json").write_bytes(zipfile.ZipFile(path).read("keys/keys.json"))
        cli("verify", path, "--trust", tmp_path / "keys.json", expect=0)
    rotation = {case["name"]: case for case in read("key-rotation/key-rotation.json")["fixtures"]}
    revoked, reused = rotation["emergency-revocation"], rotation["kid-reuse-rejection"]
    trust = policy(tmp_path, revoked["jwks"], revoked["issuer_config"])
    assert one(Signer(revoked["receipt_kid"]).peac(), trust).reason == "KEY_REVOKED"
    with pytest.raises(UsageError, match="two different keys"):
        policy(tmp_path, reused["first_resolution"], reused["second_resolution"])
