"""One test for each patch to Beam. A test that fails under a new Beam names the patch to repair."""

import argparse
import json
import os
import threading
import zipfile
from base64 import b64decode
from contextlib import closing
from unittest.mock import create_autospec

import apache_beam as beam
import grpc
import psutil
import pytest
from apache_beam.options.pipeline_options import (
    PipelineOptions,
    PortableOptions,
    StandardOptions,
    TypeOptions,
)
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.worker import bundle_processor, data_plane, statesampler
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms import core, userstate
from apache_beam.transforms.environments import DockerEnvironment

from receipt_audit.pipelines.runners import patches
from receipt_audit.pipelines.runners.execution import execute
from receipt_audit.pipelines.runners.worker_pool import WorkerPool

ARRIVAL = (256, 0, 3, 1, 2, 257)


def groups(pipeline):
    pairs = beam.FlatMap(lambda _: [(number.to_bytes(4), number) for number in ARRIVAL])
    return pipeline | beam.Create([0]) | pairs | beam.GroupByKey()


@pytest.fixture(scope="module")
def on_a_pool(tmp_path_factory):
    """What each of two workers saw of itself and of the driver, in one run."""
    folder = tmp_path_factory.mktemp("pool")

    def look(group):
        driver = psutil.Process().parent().parent()
        families = {
            c.family.name
            for c in driver.net_connections("all")
            if c.laddr and c.status != "ESTABLISHED"
        }
        sampler = type(statesampler.get_current_tracker()).__name__
        (folder / str(int.from_bytes(group[0]))).write_text(f"{os.getpid()} {sampler} {families}")

    with closing(WorkerPool(2)) as pool:
        execute(lambda pipeline: groups(pipeline) | beam.Map(look), pool, [])
    return [(folder / str(number)).read_text().split(" ", 2) for number in sorted(ARRIVAL)]


def test_pool_environment_runs_tasks_on_the_pools_processes(on_a_pool):
    assert len({int(pid) for pid, _, _ in on_a_pool} - {os.getpid()}) == 2


def test_partition_in_key_order_deals_neighbouring_keys_to_different_workers(on_a_pool):
    workers = [pid for pid, _, _ in on_a_pool]
    assert workers == workers[:2] * 3


def test_private_servers_listen_on_no_port(on_a_pool):
    assert {families for _, _, families in on_a_pool} == {"{'AF_UNIX'}"}


def test_unsampled_stages_start_no_timing_thread(on_a_pool):
    assert {sampler for _, sampler, _ in on_a_pool} == {"_Unsampled"}
    sampler = patches._Unsampled("stage", None)
    before = set(threading.enumerate())
    sampler.start()
    assert set(threading.enumerate()) <= before
    assert statesampler.get_current_tracker() is sampler
    sampler.stop_if_still_running()
    assert statesampler.get_current_tracker() is None


def test_a_step_runs_without_a_search_of_its_methods(monkeypatch):
    with beam.Pipeline("FnApiRunner") as pipeline:
        sums = pipeline | beam.Create([1, 5]) | beam.ParDo(patches.Step(range, 6, 3))
        assert_that(sums, equal_to([1, 4, 5]))
    assert sums.element_type == beam.typehints.Any
    monkeypatch.delattr(core, "get_signature")
    assert not userstate.is_stateful_dofn(patches.Step(range))


def test_arguments_read_once_gives_beams_answer_without_reading_again(monkeypatch):
    class Step(beam.DoFn):
        def process(self, element, when=beam.DoFn.TimestampParam):
            yield element

    beams = core.get_function_arguments(Step(), "process")
    with patches.even_and_quick_stages():
        assert core.get_function_arguments(Step(), "process") == beams
        monkeypatch.delattr(core, "get_signature")
        assert core.get_function_arguments(Step(), "process") == beams


def test_view_parsed_once_shares_values_without_parsing_again(monkeypatch):
    options, other = (PipelineOptions(["--runner=One"]) for _ in range(2))
    with patches.even_and_quick_stages():
        options.view_as(StandardOptions).runner = "Two"
        assert other.view_as(StandardOptions).runner == "One"
        options.view_as(TypeOptions)
        with monkeypatch.context() as patched:
            patched.delattr(argparse.ArgumentParser, "parse_known_args")
            options.view_as(StandardOptions).streaming = True
            view = options.view_as(TypeOptions).view_as(StandardOptions)
    assert (view.runner, view.streaming) == ("Two", True)
    assert not other.view_as(StandardOptions).streaming


def test_even_and_quick_stages_last_until_the_last_run_ends():
    beams = statesampler.StateSampler
    with patches.even_and_quick_stages():
        execute(groups, None, [])
        assert statesampler.StateSampler is not beams
    assert statesampler.StateSampler is beams


def test_quieten_lost_streams_hides_only_lost_streams(monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda event: reported.append(event.exc_type))
    patches.quieten_lost_streams.__wrapped__()
    for error in (grpc.RpcError(), KeyError()):
        threading.excepthook(threading.ExceptHookArgs((type(error), error, None, None)))
    assert reported == [KeyError]


def test_before_each_bundle_comes_before_each_steps_own_code():
    class Step(beam.DoFn):
        def start_bundle(self):
            raise KeyError("the step's own start")

        def process(self, element):
            yield element

    def refuse():
        raise KeyError("the check")

    for check, first in ((refuse, "the check"), (lambda: None, "the step's own start")):
        patches.before_each_bundle(step := beam.ParDo(Step()), check)
        with pytest.raises(Exception, match=first):
            execute(lambda pipeline: pipeline | beam.Create([0]) | step, None, [])


def test_connect_before_unpacking_opens_the_data_channel_for_a_step_that_cannot_load(monkeypatch):
    kind = bundle_processor.BundleProcessor
    monkeypatch.setattr(kind, "create_execution_tree", kind.create_execution_tree)
    patches.connect_before_unpacking()
    port = beam_fn_api_pb2.RemoteGrpcPort(api_service_descriptor={"url": "the runner"})
    source = {"urn": bundle_processor.DATA_INPUT_URN, "payload": port.SerializeToString()}
    stage = beam_fn_api_pb2.ProcessBundleDescriptor(
        transforms={"in": {"spec": source}, "broken": {"spec": {"urn": "nonesuch"}}}
    )
    channels = create_autospec(data_plane.GrpcClientDataChannelFactory, instance=True)
    with pytest.raises(KeyError):
        kind(frozenset(), stage, None, channels)
    channels.create_data_channel.assert_called_once_with(port)


@pytest.mark.parametrize("runner", ["flink", "spark"])
def test_job_server_jar_is_the_one_that_the_options_name(runner):
    options = PipelineOptions([f"--{runner}_job_server_jar={__file__}"])
    assert patches.job_server_jar(runner == "flink", options) == __file__


def test_pack_pipeline_holds_the_graph_its_files_and_its_options(tmp_path):
    (tmp_path / "extra.whl").write_bytes(b"wheel")
    options = PipelineOptions(
        [
            "--runner=FlinkRunner",
            "--known_to_java=3",
            "--sdk_location=container",
            f"--extra_package={tmp_path / 'extra.whl'}",
            "--experiments=disable_logging_submission_environment",
        ]
    )
    groups(pipeline := beam.Pipeline(options=options))
    graph = pipeline.to_runner_api(
        default_environment=DockerEnvironment.from_options(options.view_as(PortableOptions))
    )
    patches.pack_pipeline(tmp_path / "job.jar", graph, options, {"spark_master": "local"})
    folder = zipfile.Path(tmp_path / "job.jar", "BEAM-PIPELINE/")
    job = folder / json.loads((folder / "pipeline-manifest.json").read_text())["defaultJobName"]
    values = json.loads((job / "pipeline-options.json").read_text())
    assert values["beam:option:known_to_java:v1"] == "3" and "beam:option:runner:v1" not in values
    assert values["beam:option:spark_master:v1"] == "local"
    (environment,) = json.loads((job / "pipeline.json").read_text())["components"][
        "environments"
    ].values()
    assert {each["typeUrn"] for each in environment["dependencies"]} == {
        "beam:artifact:type:embedded:v1"
    }
    assert any(b"wheel" in b64decode(each["typePayload"]) for each in environment["dependencies"])
