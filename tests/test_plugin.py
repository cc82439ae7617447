"""The example plug-in, installed as its own package."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest
from tokens import FIXTURES, Signer, b64, lines_of

from issuer import edited, write_lines, write_policy
from support import ROOT, cli, comparable, table

EXAMPLE = ROOT / "examples" / "receipt-audit-agt"
ISSUED = lines_of(FIXTURES / "agt" / "receipts.jsonl")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    command = ["install", "--quiet", "--no-deps", "--target", folder / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *command], check=True)
    return folder / "site"


def finding(folder):
    """The environment of a process that finds the packages in a folder."""
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(folder)))
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def trust(folder, *plugins):
    issuers = {"gateway": ({}, {"key_file": str(FIXTURES / "agt" / "key.pub")})}
    return write_policy(folder / "trust", issuers, plugins=plugins)


def test_it_uses_the_public_interface_alone():
    tree = ast.parse((EXAMPLE / "receipt_audit_agt.py").read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith("receipt_audit")} == {
        "receipt_audit.formats"
    }


def test_no_change_to_a_signed_value_stays_valid(installed, tmp_path):
    receipt = {name: value for name, value in ISSUED[2].items() if name != "payload_hash"}
    signed = sorted(receipt.keys() - {"signer_public_key", "error"})
    values = (..., None, "", "allow ", 1, 1e300, True, ["x"], "\\ud800")
    changed = [edited(receipt, f"/{name}", value) for name in signed for value in values]
    file = write_lines(tmp_path / "a.jsonl", [receipt, *changed])
    done = cli("verify", file, "--trust", trust(tmp_path, "agt"), "--json", env=finding(installed))
    first, *rest = (json.loads(line)["integrity"] for line in done.stdout.splitlines())
    assert (first, len(rest), "valid" in rest) == ("valid", len(changed), False)


def test_only_what_the_policy_names_is_loaded(installed, tmp_path):
    site = shutil.copytree(installed, tmp_path / "site")
    (site / "receipt_audit_agt.py").write_text(f"open({str(tmp_path / 'loaded')!r}, 'w')")
    command = ("verify", FIXTURES / "agt" / "receipts.jsonl", "--trust")
    cli(*command, trust(tmp_path), env=finding(site), expect=4)
    assert not (tmp_path / "loaded").exists()
    refusal = cli(*command, trust(tmp_path, "agt"), env=finding(site), expect=2)
    assert "does not load" in refusal.stderr
    assert (tmp_path / "loaded").exists()
    assert "no installed package" in cli(*command, trust(tmp_path, "agt"), expect=2).stderr


@pytest.fixture
def dask(installed, monkeypatch):
    """The options for a cluster whose worker is a process of its own, and has the plug-in."""
    from distributed import LocalCluster

    monkeypatch.syspath_prepend(installed)
    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=True, **local) as cluster:
        yield [
            "--workers",
            "2",
            "--",
            "--runner=DaskRunner",
            f"--dask_client_address={cluster.scheduler_address}",
        ]


@pytest.mark.slow
def test_it_runs_embedded_and_on_dask(installed, dask, tmp_path):
    archive = write_lines(tmp_path / "a.jsonl", ISSUED[:4] + ISSUED[5:])
    command = ("run", archive, "--trust", trust(tmp_path, "agt"), "--json", "--out")
    embedded, on_dask = (
        json.loads(cli(*command, *more, env=finding(installed), expect=3).stdout)["run_dir"]
        for more in ([tmp_path / "embedded"], [tmp_path / "dask", *dask])
    )
    assert comparable(embedded) == comparable(on_dask)
    rows = table(on_dask, "receipts")
    assert {(row["profile"], row["integrity"]) for row in rows} == {("agt", "valid")}
    assert [row["receipt_id"] for row in rows if row["chain"] == "fail"] == [
        ISSUED[6]["receipt_id"]
    ]


def test_the_manuals_format(tmp_path):
    page = (ROOT / "docs" / "plugins.md").read_text()
    (tmp_path / "receipt_audit_acme.py").write_text(page.split("```python\n")[1].split("```")[0])
    (metadata := tmp_path / "acme-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[receipt_audit.formats]\nacme = receipt_audit_acme:FORMAT\n"
    )
    signer = Signer()
    record = {"acme": {"id": "a"}, "kid": signer.kid, "sig": b64(signer.key.sign(b'{"id":"a"}'))}
    file = write_lines(tmp_path / "a.jsonl", [record, edited(record, "/acme/id", "b")])
    policy = write_policy(tmp_path, {"acme": (signer.jwks(), {})}, plugins=["acme"])
    done = cli("verify", file, "--trust", policy, "--json", env=finding(tmp_path), expect=3)
    assert [json.loads(line)["integrity"] for line in done.stdout.splitlines()] == [
        "valid",
        "invalid",
    ]
