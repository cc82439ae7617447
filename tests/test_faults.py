"""What goes wrong around a run. Each ends promptly, says why, and publishes nothing by halves."""

import json
import os
import pty
import resource
import shutil
import signal
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from receipt_audit.pipelines import driver
from receipt_audit.transforms import verify as verifying

from issuer import edited, line
from support import CALCULATOR, CLI, KEY, cli, hearing_ctrl_c, refused, snapshot

ROWS = 40_000


class Busy:
    """A second run that is under way, with a finished shard behind it."""

    def __init__(self, store):
        store.put("first.jsonl", KEY.gsr("first"))
        self.first = store.run()
        self.before = snapshot(self.first.run_dir)
        for number in range(4):
            store.put(f"{number}.jsonl", *[line(CALCULATOR.receipt(str(number)))] * (ROWS // 4))
        self.process = psutil.Popen(
            [CLI, *map(str, store.command("--workers", 2))],
            stderr=subprocess.PIPE,
            stdout=subprocess.PIPE,
            preexec_fn=hearing_ctrl_c,
            text=True,
        )
        while not list(store.out.glob("work/marks/*.read.*")):
            assert self.process.poll() is None
            time.sleep(0.01)
        self.family = self.process.children(recursive=True)

    def ends(self):
        errors = self.process.communicate(timeout=30)[1]
        psutil.wait_procs(self.family, timeout=2)
        assert not [
            child
            for child in self.family
            if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
        ]
        return self.process.returncode, errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "status", "saying"),
    [
        ("worker", signal.SIGKILL, 1, "a worker was killed"),
        ("leader", signal.SIGKILL, 1, "a worker was killed"),
        ("driver", signal.SIGKILL, -9, ""),
        ("driver", signal.SIGINT, 1, "interrupted"),
        ("driver", signal.SIGTERM, 1, "interrupted"),
    ],
)
def test_a_killed_run_leaves_the_last_one_intact_and_the_next_resumes(
    store, victim, number, status, saying
):
    busy = Busy(store)
    {"driver": busy.process, "leader": busy.family[0], "worker": busy.family[-1]}[
        victim
    ].send_signal(number)
    code, errors = busy.ends()
    assert (code, saying in errors, len(errors.strip().splitlines()) <= 1) == (
        status,
        True,
        True,
    ), errors
    assert (store.out / "latest").read_text().strip() == busy.first.run_id
    assert snapshot(busy.first.run_dir) == busy.before
    summary = store.cli_run("--workers", 2, expect=0)
    assert (summary["valid"], summary["reused"] > 1) == (ROWS + 1, True)
    assert len({row["record_id"] for row in store.table("receipts")}) == ROWS + 1
    assert (sorted(os.listdir(store.out)), len(os.listdir(store.out / "runs"))) == (
        ["current", "facts", "latest", "runs"],
        2,
    )


@pytest.mark.slow
@pytest.mark.parametrize("scratch", ["odd?#%41", "long" * 30])
def test_no_other_user_can_reach_the_embedded_runner(store, monkeypatch, scratch):
    with tempfile.TemporaryDirectory(scratch, dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        busy = Busy(store)
        family = (busy.process, *busy.family)
        assert [c for process in family for c in process.net_connections("inet")] == []
        (sockets,) = {Path(c.laddr).parent for c in busy.process.net_connections("unix") if c.laddr}
        assert stat.S_IMODE(sockets.stat().st_mode) == 0o700
        assert (busy.ends()[0], sockets.exists()) == (0, False)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_write_that_fails_publishes_nothing(store, workers):
    store.put("a.jsonl", *(KEY.gsr(f"g{number}") for number in range(300)))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    done = cli(
        *store.command("--workers", workers),
        expect=1,
        preexec_fn=limit,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert "cannot write" in done.stderr
    assert not list(store.out.glob("runs/*"))
    assert store.cli_run(expect=0)["valid"] == 300


def test_a_full_disk(store):
    store.out.mkdir()
    store.put("a.jsonl", *(KEY.gsr(f"g{number}") for number in range(600)))
    script = (
        'mount -t tmpfs -o size=256k none "$0" || exit 77; "$@"; status=$?; ls "$0"; exit $status'
    )
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        store.out,
        CLI,
        *store.command(),
    ]
    done = (
        subprocess.run(command, capture_output=True, text=True) if shutil.which("unshare") else None
    )
    if done is None or done.returncode == 77 or done.stderr.startswith("unshare"):
        pytest.skip("this machine does not let a test mount a small file system of its own")
    assert (done.returncode, "No space left on device" in done.stderr, "latest" in done.stdout) == (
        1,
        True,
        False,
    )
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("harm", ["rewrite", "truncate", "delete"])
def test_a_file_that_changes_or_vanishes_while_it_is_read(store, monkeypatch, harm):
    path = store.put("a.jsonl", *[line(KEY.gsr("a"))] * 500)
    store.put("b.jsonl", KEY.gsr("b"))
    examine, original = verifying.examine_batch, path.read_bytes()

    def meddling(*arguments):
        if harm == "delete":
            path.unlink(missing_ok=True)
        else:
            path.write_bytes(original if harm == "rewrite" else b"")
        return examine(*arguments)

    monkeypatch.setattr(verifying, "examine_batch", meddling)
    assert (store.run().exit_code(), list(store.column("integrity"))) == (1, ["b"])
    assert ("no such file" if harm == "delete" else "changed while it was read") in store.table(
        "archives"
    )[0]["detail"]


@pytest.mark.parametrize(
    ("copies", "shifted", "expected"),
    [(1, True, (0, 3)), (200, True, (1, 1)), (200, False, (0, 201))],
)
def test_a_longer_file_has_not_always_grown(store, monkeypatch, copies, shifted, expected):
    """A small one is read again as it now is, and a large one must still end as it was listed."""
    records, more = [line(KEY.gsr("a"))] * copies, line(KEY.gsr("longer"))
    path, listed = store.put("a.jsonl", *records), driver.survey
    store.put("b.jsonl", KEY.gsr("b"))

    def meddling(*arguments):
        found = listed(*arguments)
        path.write_bytes(b"\n".join([more, *records] if shifted else [*records, more]) + b"\n")
        return found

    monkeypatch.setattr(driver, "survey", meddling)
    assert (store.run().exit_code(), store.last.valid) == expected


def test_a_bug_in_a_check_is_a_failed_run_and_never_a_verdict(store, monkeypatch):
    store.put("a.jsonl", KEY.gsr("a"))
    monkeypatch.setattr("receipt_audit.crypto.canonical.jcs", lambda _: {}["bug"])
    with pytest.raises(Exception, match="bug"):
        store.run()
    assert not (store.out / "latest").exists()


def test_wrong_usage_is_one_line_and_writes_nothing(store):
    refused(*store.command(), saying="no records found")
    (store.archive / "blank.jsonl").write_text("\n\n")
    refused(*store.command(), saying="no records found")
    refused("run", store.folder / "nowhere", *store.command()[2:], saying="no such file")
    refused("run", "ftp://127.0.0.1/x", *store.command()[2:], saying="only local paths")
    refused("run", store.archive, "--out", store.out, saying="--trust")
    refused(
        "verify",
        store.archive / "blank.jsonl",
        "--trust",
        store.folder / "none.toml",
        saying="none.toml",
    )
    refused("backfill", "--trust", store.policy, "--out", store.out, saying="holds no run")
    refused(*store.command()[:5], store.policy, saying="is not a folder")
    store.put("a.jsonl", KEY.gsr("a"))
    store.trusting(witnesses=[{"witness": "anchor", "digest": "00"}])
    refused(*store.command(), saying="witness 1")
    store.policy.write_text("version = ")
    refused(*store.command(), saying="policy.toml")
    assert not store.out.exists()


def test_a_terminal_gets_a_progress_bar_and_no_escape_sequence_from_a_receipt(store):
    hostile = "\x1b]0;owned\x07\u202e[bold]"
    store.put(
        "a.jsonl",
        edited(KEY.gsr(hostile), "/signature/signer", hostile),
        CALCULATOR.receipt("c", limits=[hostile]),
    )
    master, terminal = pty.openpty()
    process = subprocess.Popen(
        [CLI, *store.command()],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    assert json.loads(process.communicate()[0])["receipts"] == 2
    assert "━" in os.read(master, 1 << 16).decode(errors="ignore")
    for command in (
        ("verify", store.archive, "--trust", store.policy),
        ("explain", store.out, hostile),
        ("query", store.out, "SELECT receipt_id, limits FROM receipts"),
        ("query", store.out, "SELECT receipt_id, limits FROM receipts", "--format", "csv"),
    ):
        printed = cli(*command).stdout
        assert "\\x1b]0;owned\\x07\\u202e[bold]" in printed
        assert not {"\x1b", "\x07", "\u202e"} & set(printed)
