"""The package as others meet it: its imports, its Python interface, its wheel and its git URL."""

import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support import DEMO, KEY, ROOT

OUTSIDE_THE_CORE = {
    "apache_beam",
    "pyarrow",
    "numpy",
    "duckdb",
    "os",
    "io",
    "sys",
    "pathlib",
    "socket",
    "time",
    "requests",
    "subprocess",
}


def test_the_core_needs_no_beam_files_network_or_clock():
    for path in (ROOT / "src" / "receipt_audit" / "core").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = (
                [alias.name for alias in node.names]
                if isinstance(node, ast.Import)
                else [node.module]
                if isinstance(node, ast.ImportFrom)
                else []
            )
            for package, *rest in (name.split(".") for name in names):
                assert package not in OUTSIDE_THE_CORE, path
                assert (
                    package != "receipt_audit"
                    or rest[0] in ("core", "crypto", "errors", "trust")
                    or rest
                    in (
                        ["schemas"],
                        ["schemas", "codes"],
                        ["schemas", "findings"],
                        ["schemas", "policy"],
                    )
                ), path
            if isinstance(node, ast.Call):
                assert getattr(node.func, "id", getattr(node.func, "attr", "")) not in (
                    "open",
                    "now",
                    "today",
                    "print",
                ), path


def test_verify_imports_neither_beam_nor_arrow_and_run_no_great_expectations(store):
    def imported(*arguments):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "receipt_audit", *arguments],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0
        return {text.rpartition("|")[2].strip() for text in done.stderr.splitlines()}

    path = store.put("a.json", KEY.gsr("a"))
    assert imported("verify", path, "--trust", store.policy) & {
        "apache_beam",
        "pyarrow",
        "jiter",
    } == {"jiter"}
    assert imported(*store.command()) & {"great_expectations", "apache_beam"} == {"apache_beam"}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    if shutil.which("git") is None:
        pytest.skip("git is not installed")
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("src", "pipelines", "schemas", "transforms"):
        shutil.copytree(
            ROOT / name,
            folder / name,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"),
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for command in (
        "init -q",
        "add .",
        "-c user.name=test -c user.email=test@example.org commit -qm test",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_the_main_job_outside_the_checkout(checkout, tmp_path, way):
    source = f"git+{checkout.as_uri()}"
    if way == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", tmp_path, checkout],
            check=True,
            capture_output=True,
        )
        (source,) = tmp_path.glob("*.whl")
        package = checkout / "src" / "receipt_audit"
        sources = {
            os.path.relpath(f"{top}/{name}", package.parent)
            for top, _, names in os.walk(package, followlinks=True)
            for name in names
        }
        assert {
            name for name in zipfile.ZipFile(source).namelist() if "dist-info" not in name
        } == sources
    # The libraries are borrowed from this environment, whose own copy of the package is not importable so.
    home = tmp_path / "a new environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    next(home.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(
        sysconfig.get_path("purelib")
    )
    install = [
        home / "bin" / "python",
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--ignore-installed",
        source,
    ]
    subprocess.run(install, check=True, cwd=tmp_path)
    command = [
        home / "bin" / "receipt-audit",
        "run",
        DEMO / "archive",
        "--trust",
        DEMO / "policy.toml",
        "--out",
        "out",
        "--json",
        "--workers",
        "2",
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["valid"]) == (3, 41)
