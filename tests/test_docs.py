"""The manual's examples, run as a reader would run them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from receipt_audit import load_trust

from support import CLI, DEMO, ROOT, cli

DOCS = ROOT / "docs"
PAGES = sorted((*ROOT.glob("*.md"), *DOCS.rglob("*.md")))
PROGRESS = re.compile(r"^[\d-]{10}T[\d:]{8}Z .*\n", re.MULTILINE)


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("fixtures", "configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.setenv("PATH", f"{Path(CLI).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def shell(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def write_named_file(block):
    """A TOML example may open with `# FILE`, or `# Add to FILE`."""
    if named := re.match(r"# (Add to )?(\S+)\n", block):
        with open(named[2], "a" if named[1] else "w") as file:
            file.write(block)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```console" in page.read_text()],
    ids=lambda page: page.name,
)
def test_each_command_ends_and_prints_as_its_page_says(checkout, monkeypatch, page):
    for block in blocks(page, "(?:console|toml)"):
        write_named_file(block)
        for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            if command.startswith("cd "):
                monkeypatch.chdir(command.removeprefix("cd "))
                continue
            done, status = shell(command), int(command.partition("# exit ")[2] or 0)
            warnings = "" if status == 2 else re.sub(PROGRESS, "", done.stderr)
            assert (done.returncode, warnings) == (status, ""), command
            assert set(words(shown)) - {"", "…"} <= set(words(done.stdout)), done.stdout


def test_the_schedulers_alert_once_and_other_tools_show_it(checkout, capsys):
    shell("cp -R fixtures/demo/. .")
    write_named_file(blocks("nightly.md", "toml")[0])
    entry = blocks("nightly.md", "crontab")[0].splitlines()[1].split(maxsplit=5)[5]
    assert [shell(entry).stdout for _ in range(2)] == ["receipt-audit: exit 3\n", ""]
    exec(blocks("nightly.md", "python")[0], task := {})
    shell("rm archive/paid-response.json")
    with pytest.raises(LookupError, match="exit 3"):
        task["audit_receipts"](LookupError)
    task["audit_receipts"](LookupError)

    page, written = (DOCS / "alerts.md").read_text(), Path("receipt-audit.prom").read_text()
    names = set(re.findall(r"^receipt_audit_(\w+)", written, re.MULTILINE))
    assert set(re.findall(r"receipt_audit_(\w+)", blocks("alerts.md", "yaml")[0])) <= names
    assert not [name for name in names if f"`{name}" not in page]
    exec(blocks("queries.md", "python")[0], {})
    assert "RECEIPT_MISSING" in capsys.readouterr().out


def test_the_python_page(checkout):
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(blocks("python.md", "python"))],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "gsr-008 SIGNATURE_INVALID" in done.stdout) == (0, True), done.stderr


def test_the_ten_queries(demo):
    rows = [
        len(cli("query", demo, sql, "--json", expect=0).stdout.splitlines())
        for sql in blocks("queries.md", "sql")[:10]
    ]
    assert [bool(count) for count in rows] == [True] * 8 + [
        False
    ] * 2  # The demo has no such ACR, and no loss.


def test_the_example_policies_and_suite(checkout, demo):
    assert len(load_trust("configs/minimal.toml").policy.keys) == 2
    assert (
        '"valid": 41'
        in cli(
            "run",
            DEMO / "archive",
            "--trust",
            "configs/full.toml",
            "--out",
            "o",
            "--json",
            expect=3,
        ).stdout
    )
    Path("suite.json").write_text(blocks("reports.md", "json")[0])
    assert (
        "fail  settlement: No settlement failed"
        in cli("check", demo, "--suite", "suite.json", expect=3).stdout
    )


def test_the_reference_pages_are_current():
    for path, text in runpy.run_path(DOCS / "make_reference.py")["pages"]():
        assert path.read_text() == text, "run `python docs/make_reference.py`"


def test_every_link_leads_to_a_page_and_heading():
    for path in (*PAGES, *ROOT.glob("examples/*/README.md")):
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", path.read_text()):
            page = path.parent / target if target else path
            assert page.exists(), (path, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in slugs, (path, target, anchor)
