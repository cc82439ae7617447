"""The same graph on a real Dask scheduler, and what all clusters share. These need only Python."""

import io
import json
import shutil
import signal
import sys
import zipfile
from importlib import metadata
from itertools import pairwise

import apache_beam as beam
import psutil
import pytest
from clusters import Dask, gone, started, wait_for

import receipt_audit
from receipt_audit.errors import UsageError
from receipt_audit.pipelines.runners import cluster, execution, software

import evm
from issuer import line
from support import DEMO, KEY, cli, comparable, hearing_ctrl_c, refused, table


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with Dask(tmp_path_factory.mktemp("dask")) as running:
        yield running


@pytest.fixture
def on_dask(dask):
    dask.fill()
    return ["--workers", "4", "--", *dask.options]


@pytest.mark.slow
def test_dask_gives_the_embedded_runners_rows(on_dask, demo, tmp_path):
    common = ("--trust", DEMO / "policy.toml", "--out", tmp_path / "out", "--json", *on_dask)
    embedded = demo / "runs" / (demo / "latest").read_text().strip()
    for command in (("run", DEMO / "archive"), ("run", DEMO / "archive"), ("backfill",)):
        run_dir = json.loads(cli(*command, *common, expect=3).stdout)["run_dir"]
        assert comparable(run_dir) == comparable(embedded)
        assert table(run_dir, "changes") == []


@pytest.mark.slow
def test_a_local_cluster_in_the_users_own_program(demo, tmp_path):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as own:
        options = ["--runner=DaskRunner", f"--dask_client_address={own.scheduler_address}"]
        trust = receipt_audit.load_trust(DEMO / "policy.toml")
        summary = receipt_audit.run(
            DEMO / "archive", trust, tmp_path, workers=2, beam_options=options
        )
    assert comparable(summary.run_dir) == comparable(demo / "current")
    assert sys.modules["receipt_audit"] is receipt_audit


@pytest.mark.slow
@pytest.mark.parametrize("once_there_is", ["work/marks/*", "runs/*/receipts/*"])
def test_dask_gives_the_same_rows_when_a_worker_is_killed(dask, on_dask, store, once_there_is):
    shutil.copytree(DEMO / "archive", store.archive / "demo")
    for number in range(8):
        store.put(f"{number}.jsonl", *[line(KEY.gsr(f"g{number}"))] * 1500)
    with started(*store.command(*on_dask)) as run:
        wait_for(lambda: run.poll() is not None or list(store.out.glob(once_there_is)), pause=0.005)
        dask.kill_worker()
        assert not (store.out / "latest").exists()
        run_dir = json.loads(run.communicate(timeout=150)[0])["run_dir"]
    assert comparable(run_dir) == comparable(store.run(full=True).run_dir)


@pytest.mark.slow
def test_a_dask_worker_with_another_library_is_refused(dask, on_dask, store):
    store.put("a.jsonl", KEY.gsr("a"))
    with dask.having("pynacl", "1.0"):
        said = cli(*store.command(*on_dask), expect=2).stderr
    assert "has pynacl 1.0 where the driver has" in said.splitlines()[-1]
    assert not store.out.exists()


def test_a_worker_must_have_the_drivers_code_and_its_loaded_plug_ins(tmp_path, monkeypatch):
    for name, module in {"loaded": "issuer", "idle": "nonesuch"}.items():
        (record := tmp_path / f"{name}-2.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 2\nRequires-Dist: psutil>1\n")
        (record / "entry_points.txt").write_text(f"[receipt_audit.formats]\n{name} = {module}:F\n")
    with monkeypatch.context() as driver:
        driver.syspath_prepend(tmp_path)
        drivers = software.versions()
        software.require(drivers, "first")
    assert dict(drivers)["psutil"] == psutil.__version__ and "idle" not in dict(drivers)
    with pytest.raises(UsageError, match="has loaded missing where the driver has 2;"):
        software.require(drivers, "second")

    drivers, edited = software.versions(), software._content() | {"receipt_audit/errors.py": b""}
    monkeypatch.setattr(software, "_content", lambda: edited)
    software._code.cache_clear()
    with pytest.raises(UsageError, match=r"has receipt-audit \S+ where the driver has"):
        software.require(drivers, "third")
    software._code.cache_clear()


def test_the_graph_uses_nothing_that_the_dask_runner_gets_wrong(store, monkeypatch):
    """No tagged outputs, Partition, side inputs or Beam IO, and one leaf."""
    applied, run = [], execution._run

    class Visitor(beam.pipeline.PipelineVisitor):
        def visit_transform(self, node):
            if not isinstance(node.parent.transform, beam.Create):  # Dask replaces that whole.
                applied.append(node)

    monkeypatch.setattr(execution, "_run", lambda graph: (graph.visit(Visitor()), run(graph)))
    store.put("a.jsonl", KEY.gsr("a"))
    store.run()
    assert {type(node.transform) for node in applied} == {beam.ParDo, beam.GroupByKey}
    assert all(len(node.outputs) == 1 and not node.side_inputs for node in applied)
    assert all(
        list(node.inputs) == list(before.outputs.values()) for before, node in pairwise(applied)
    )


def test_containers_get_the_package_with_its_libraries_pinned():
    given = ["--runner=FlinkRunner", "--environment_type=DOCKER", "--max_bundle_size=7"]
    with cluster.prepared(lambda graph: graph | beam.Create(range(5)), given) as pipeline:
        options = pipeline.options.get_all_options(retain_unknown_options=True)
        with open(options["extra_packages"][0], "rb") as file:
            wheel = zipfile.ZipFile(io.BytesIO(file.read()))
    assert (options["parallelism"], options["max_bundle_size"]) == (5, "7")
    assert "receipt_audit/transforms/__init__.py" in wheel.namelist()
    (pins,) = [wheel.read(name).decode() for name in wheel.namelist() if name.endswith("METADATA")]
    assert f"Requires-Dist: cryptography=={metadata.version('cryptography')}\n" in pins


def with_java(store, script):
    """Options under which a shell script stands in for Java."""
    (java := store.folder / "java").write_text(f"#!/bin/sh\n{script}\n")
    java.chmod(0o755)
    store.put("a.jsonl", KEY.gsr("a"))
    jar = f"--spark_job_server_jar={java}"
    return store.command("--", "--runner=SparkRunner", jar, f"--job_server_java_launcher={java}")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_java_and_its_files_go_however_the_run_is_stopped(store, how, monkeypatch):
    (scratch := store.folder / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = with_java(store, 'sleep 600 & touch "$0.started"; wait')
    with started(*command, preexec_fn=hearing_ctrl_c) as run:
        wait_for((store.folder / "java.started").exists, pause=0.05)
        children = psutil.Process(run.pid).children(recursive=True)
        assert "sleep" in [child.name() for child in children]
        run.send_signal(how)
        assert run.wait(60) == (-how if how == signal.SIGKILL else 1)
    wait_for(lambda: gone(children), 60, 0.05)
    assert not list(scratch.rglob("*.jar"))


def test_a_job_that_failed_or_did_nothing_publishes_nothing(store):
    failure = """echo 'Exception in thread "main" java.lang.RuntimeException: Job failed.
Caused by: java.lang.OutOfMemoryError: Java heap space
\tat Somewhere
27/01/04 13:08:59 INFO ShutdownHookManager: Shutdown hook called'; exit 1"""
    saying = "failed on the cluster: java.lang.OutOfMemoryError: Java heap space"
    refused(*with_java(store, failure), saying=saying, status=1)
    cli(*with_java(store, "exit 0"), expect=1)
    assert not (store.out / "latest").exists()


def test_a_runner_that_cannot_be_used_is_one_line(store):
    store.put("a.jsonl", KEY.gsr("a"))
    nobody = f"127.0.0.1:{evm.free_port()}"
    java = f"--job_server_java_launcher={shutil.which('true')}"
    for saying, status, *options in (
        ("no runner Nonesuch", 2, "--runner=Nonesuch"),
        ("--dask_client_address", 2, "--runner=DaskRunner"),
        (
            "cannot reach the Dask",
            1,
            "--runner=DaskRunner",
            f"--dask_client_address=tcp://{nobody}",
            "--dask_connection_timeout=1",
        ),
        ("need Java", 2, "--runner=SparkRunner", "--job_server_java_launcher=nonesuch"),
        ("job-server jar", 2, "--runner=SparkRunner", java, "--spark_job_server_jar=nonesuch.jar"),
        ("cannot reach the Flink", 1, "--runner=FlinkRunner", java, f"--flink_master={nobody}"),
    ):
        refused(*store.command("--", *options), saying=saying, status=status)
