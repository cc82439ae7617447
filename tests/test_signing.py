"""Signed runs, reports and packages, and someone who can rewrite the output folder."""

import io
import json
import shutil
import subprocess
import zipfile
from hashlib import sha256
from pathlib import Path

import pytest

import receipt_audit
from receipt_audit.reperformance import package
from receipt_audit.storage import runs, signing

from support import KEY, Store, cli, refused


def openssl(*arguments):
    return subprocess.run(["openssl", *map(str, arguments)], capture_output=True)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name, algorithm in (("ours", "ed25519"), ("theirs", "ed25519"), ("x", "x25519")):
        openssl("genpkey", "-algorithm", algorithm, "-out", folder / name)
        openssl("pkey", "-in", folder / name, "-pubout", "-out", folder / f"{name}.pub")
    return folder


@pytest.fixture(scope="module")
def taken_up(tmp_path_factory, keys):
    """An unsigned run, and then a signed one."""
    store = Store(tmp_path_factory.mktemp("signed"))
    store.put("a.jsonl", KEY.gsr("a"))
    store.run()
    refused(*store.command("--sign-key", keys / "ours"), saying="give --sign-from")
    store.first = json.loads(cli("check", store.out, "--chain-only", "--json").stdout)["head"]
    store.cli_run("--sign-key", keys / "ours", "--sign-from", store.first, expect=0)
    return store


def check(out, key, expect):
    return cli("check", out, "--chain-only", "--public-key", key, expect=expect).stdout


def test_a_signed_chain_goes_on_only_with_its_key(taken_up, keys):
    refused(*taken_up.command(), saying="give --sign-key")
    refused(*taken_up.command("--sign-key", keys / "theirs"), saying="another key")
    taken_up.cli_run("--sign-key", keys / "ours", expect=0)
    cli("prune", taken_up.out, "--keep", 1, expect=0)
    assert "1 earlier run taken up" in check(taken_up.out, keys / "ours.pub", 0)
    assert "another key" in check(taken_up.out, keys / "theirs.pub", 3)


@pytest.mark.parametrize(
    ("edit", "signer", "status", "saying"),
    [
        ({}, None, 1, "signature is gone"),
        ({"signed_by": None}, None, 2, "is not signed"),
        ({"time": "2020-01-01T00:00:00Z"}, "kept", 1, "does not match its signature"),
        ({}, "theirs", 2, "another key"),
    ],
)
def test_a_rewritten_head_is_refused(taken_up, keys, tmp_path, edit, signer, status, saying):
    out = shutil.copytree(taken_up.out, tmp_path / "out")
    head = max(out.glob("runs/*/manifest.json"))
    signature, manifest = head.with_name(signing.SIGNATURE), json.loads(head.read_text()) | edit
    if signer == "theirs":
        manifest["signed_by"] = signing.public_key(str(keys / "theirs.pub"))
    head.write_text(json.dumps(manifest))
    if signer == "theirs":
        signature.write_bytes(signing.private_key(str(keys / signer)).sign(head.read_bytes()))
    elif signer is None:
        signature.unlink()
    ours = ("--sign-key", keys / "ours", "--sign-from", taken_up.first)
    refused(
        "backfill", "--trust", taken_up.policy, "--out", out, *ours, saying=saying, status=status
    )
    assert saying in check(out, keys / "ours.pub", 3)
    to = ("--to", tmp_path / "report", "--public-key", keys / "ours.pub")
    refused("report", out, *to, saying=saying, status=1)


def test_only_the_key_can_use_an_alert_up(store, keys):
    store.put("a.jsonl", KEY.gsr("a"), KEY.gsr("b"))
    earlier = Path(store.run(sign_key=keys / "ours").run_dir, runs.DELIVERED)
    store.put("a.jsonl", KEY.gsr("a"))
    unheard = receipt_audit.run(store.archive, store.trust, store.out, sign_key=keys / "ours")
    shutil.copy(earlier, unheard.run_dir)
    for status in (3, 0):
        store.cli_run("--sign-key", keys / "ours", "--fail-on", "new", expect=status)


@pytest.mark.parametrize(("killed_under", "reused"), [("ours", 1), ("theirs", 0), (None, 0)])
def test_a_signed_run_resumes_only_from_its_own_marks(
    store, keys, monkeypatch, killed_under, reused
):
    store.put("a.jsonl", KEY.gsr("a"))
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(runs, "publish", lambda *_: {}["killed"])
        store.run(sign_key=killed_under and keys / killed_under)
    assert store.run(sign_key=keys / "ours").reused == reused


def test_an_auditor_checks_a_report_with_standard_tools(demo, keys, tmp_path):
    told = cli("report", demo, "--to", tmp_path, "--sign-key", keys / "ours", expect=0).stdout
    assert "The run is NOT signed" in told
    sums, signature = tmp_path / "SHA256SUMS", tmp_path / "SHA256SUMS.sig"
    verify = (
        "pkeyutl",
        "-verify",
        "-pubin",
        "-rawin",
        "-in",
        sums,
        "-sigfile",
        signature,
        "-inkey",
    )
    assert [openssl(*verify, keys / f"{n}.pub").returncode for n in ("ours", "theirs")] == [0, 1]
    listed = {line[66:]: line[:64] for line in sums.read_text().splitlines()}
    others = set(tmp_path.iterdir()) - {sums, signature}
    assert listed == {path.name: sha256(path.read_bytes()).hexdigest() for path in others}
    der = openssl("pkey", "-pubin", "-in", keys / "ours.pub", "-outform", "DER").stdout
    assert sha256(der).hexdigest() in (tmp_path / "index.html").read_text()
    cli("report", demo, "--to", tmp_path, expect=0)
    assert not signature.exists()


def test_a_package_that_is_packed_again_loses_its_signature(demo, keys, tmp_path):
    path, ours = tmp_path / "p.zip", ("--public-key", keys / "ours.pub")
    cli("export", demo, "--id", "gsr-001", "--to", path, "--sign-key", keys / "ours", expect=0)
    assert "Signed with your key" in cli("reperform", path, *ours, expect=0).stdout
    signature = zipfile.ZipFile(io.BytesIO(data := path.read_bytes())).read(package.SIGNATURE)
    index, content, _ = package.unpack(data)
    index.first_seen = {name: time.replace(year=2020) for name, time in index.first_seen.items()}
    for forged, saying in (
        (package.pack(index, content), "is not signed"),
        (package.pack(index, content, signing.private_key(str(keys / "theirs"))), "another key"),
        (package.pack(index, content | {package.SIGNATURE: signature}), "does not match"),
    ):
        path.write_bytes(forged)
        assert saying in cli("reperform", path, *ours, expect=3).stdout


def test_a_wrong_kind_of_key_is_named(demo, keys, tmp_path):
    for name in ("x", "ours.pub"):
        refused("report", demo, "--to", tmp_path, "--sign-key", keys / name, saying="private key")
    refused("check", demo, "--public-key", keys / "ours", saying="public key")
