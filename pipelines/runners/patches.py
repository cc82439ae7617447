"""Every patch to Beam, and every use of its private parts.

None of this is a stable interface. tests/test_patches.py has one test for each patch, so that a
new Beam says which one it broke.
"""

import json
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from types import MethodType
from typing import Any

import grpc
from apache_beam import typehints
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_fn_api_pb2, beam_runner_api_pb2
from apache_beam.runners.portability.abstract_job_service import UberJarBeamJob
from apache_beam.runners.portability.flink_runner import FlinkJarJobServer
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.portability.fn_api_runner.execution import GroupingBuffer
from apache_beam.runners.portability.portable_runner import JobServiceHandle
from apache_beam.runners.portability.spark_runner import SparkJarJobServer
from apache_beam.runners.worker import bundle_processor, statesampler
from apache_beam.transforms import core
from apache_beam.transforms.environments import Environment
from google.protobuf.json_format import MessageToJson  # type: ignore[import-untyped]

from receipt_audit.pipelines.runners.worker_pool import WorkerPool

# The embedded runner's stages


def _partition_in_key_order(buffer: Any, workers: int) -> Any:
    """Beam deals groups round-robin as they first arrived, so the costly ones could share a worker."""
    for key in sorted(buffer._table):
        buffer._table[key] = buffer._table.pop(key)
    return _partition(buffer, workers)


class _Unsampled(statesampler.StateSampler):  # type: ignore[misc]
    """Each stage would end by waiting up to 200 ms for a thread that times its steps."""

    def start(self) -> None:
        self.tracked_thread, self.started = threading.current_thread(), True
        statesampler.set_current_tracker(self)

    def stop(self) -> None:
        self.finished = True
        statesampler.set_current_tracker(None)


class Step(core.DoFn):  # type: ignore[misc]
    """As `FlatMap`'s function, with no type hints. Beam's looks into those are a third of a small run."""

    def __init__(self, function: Callable[..., Iterable[Any]], *arguments: Any) -> None:
        super().__init__()
        self._function, self._arguments = function, arguments

    def process(self, element: Any) -> Any:
        return self._function(element, *self._arguments)

    def default_type_hints(self) -> None:
        """With none, Beam derives no coder, and sends plain values in its general one."""

    def infer_output_type(self, _: Any) -> Any:
        return typehints.Any

    def __dir__(self) -> list[str]:
        """Beam would search all 30 methods for state and timers, eight times for each step."""
        return []


def _arguments_read_once(function: Any) -> Any:
    """Beam reads the signature of a DoFn's methods forty times for each step."""
    if isinstance(function, MethodType):
        return tuple(map(list, _method_arguments(function.__func__)))
    return _arguments(function)


@lru_cache(256)
def _method_arguments(function: Any) -> Any:
    return _arguments(MethodType(function, object()))


def _view_parsed_once(options: Any, kind: type) -> Any:
    """Beam builds an argument parser at each look at an option, a dozen times for each step."""
    if options._flags is not None:
        parsed = _parsed(kind, *options._flags)
        if parsed._all_options.keys() <= options._all_options.keys():
            view: Any = object.__new__(kind)
            vars(view).update(vars(parsed), _all_options=options._all_options)
            return view
    return _view_as(options, kind)


@lru_cache(256)
def _parsed(kind: type, *flags: str) -> Any:
    return kind(list(flags))


_partition = GroupingBuffer.partition
_arguments = core.get_function_args_defaults
_view_as = PipelineOptions.view_as
#: Where, which name, Beam's own and ours. No result of anyone's pipeline depends on which is set.
_FOR_STAGES = (
    (GroupingBuffer, "partition", _partition, _partition_in_key_order),
    (statesampler, "StateSampler", statesampler.StateSampler, _Unsampled),
    (core, "get_function_args_defaults", _arguments, _arguments_read_once),
    (PipelineOptions, "view_as", _view_as, _view_parsed_once),
)
_runs = 0
_COUNTING = threading.Lock()


@contextmanager
def even_and_quick_stages() -> Iterator[None]:
    """Beam is itself again once the last of this process's runs has ended."""

    def count(step: int) -> None:
        global _runs
        with _COUNTING:
            _runs += step
            for owner, name, beams, ours in _FOR_STAGES:
                setattr(owner, name, ours if _runs else beams)

    count(1)
    try:
        yield
    finally:
        count(-1)


# The embedded runner's worker processes

_POOL_URN = "receipt-audit:env:worker-pool:v1"
_POOLS: dict[bytes, WorkerPool] = {}
_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def pool_environment(pool: WorkerPool, options: PipelineOptions) -> Iterator[Environment]:
    """Yield an environment whose workers are the pool's processes."""
    direct = options.view_as(DirectOptions)
    # Any of Beam's own modes would replace our workers, or warn that it has only one.
    direct.direct_num_workers, direct.direct_running_mode = pool.size, _POOL_URN
    name = str(id(pool)).encode()
    _POOLS[name] = pool
    try:
        yield _PoolEnvironment(name)
    finally:
        del _POOLS[name]


@Environment.register_urn(_POOL_URN, bytes)
class _PoolEnvironment(Environment):  # type: ignore[misc]
    def __init__(self, name: bytes) -> None:
        super().__init__()
        self.name = name

    def to_runner_api_parameter(self, _: Any) -> tuple[str, bytes]:
        return _POOL_URN, self.name

    @staticmethod
    def from_runner_api_parameter(name: bytes, *_: Any) -> "_PoolEnvironment":
        return _PoolEnvironment(name)


@worker_handlers.WorkerHandler.register_environment(_POOL_URN, bytes)
class _PoolHandler(worker_handlers.GrpcWorkerHandler):  # type: ignore[misc]
    def __init__(self, name: bytes, *beam_parts: Any) -> None:
        self._pool = _POOLS[name]
        super().__init__(*beam_parts)

    def port_from_worker(self, port: int) -> str:
        return self._pool.address(port)

    def start_worker(self) -> None:
        self._pool.enlist(self.control_address, self.worker_id)

    def stop_worker(self) -> None:
        """The pool's owner ends its processes."""


@cache
def quieten_lost_streams() -> None:
    """Each of Beam's reader threads would print a traceback when a worker goes. We say it once."""
    report = threading.excepthook
    threading.excepthook = lambda event: (
        None if isinstance(event.exc_value, grpc.RpcError) else report(event)
    )


@contextmanager
def private_servers(pool: WorkerPool) -> Iterator[None]:
    """Beam binds its unauthenticated ports on every interface, and has no setting for that.

    Whoever reaches them can pose as a worker or fetch the driver's files, so loopback will not do.
    """
    servers: list[Any] = []

    class Grpc:
        def __getattr__(self, name: str) -> Any:
            return getattr(grpc, name)

        def server(self, *arguments: Any, **settings: Any) -> Any:
            server = grpc.server(*arguments, **settings)
            bind, port = server.add_insecure_port, len(servers)
            server.add_insecure_port = lambda _: bind(pool.address(port)) and port
            servers.append(server)
            return server

    with _ONE_AT_A_TIME:
        worker_handlers.grpc = Grpc()
        try:
            yield
        finally:
            worker_handlers.grpc = grpc
            for server in servers:
                server.stop(0)


# Clusters


def before_each_bundle(step: Any, check: Callable[[], None]) -> None:
    """Have every process call `check` before it runs a ParDo. Beam has no such hook for all runners."""
    own = step.fn.start_bundle

    def start_bundle() -> Any:
        check()
        return own()

    step.fn.start_bundle = start_bundle


def connect_before_unpacking() -> None:
    """Java waits three minutes for a worker's data channel before it hears that a step did not load."""
    unpack = bundle_processor.BundleProcessor.create_execution_tree

    def connect_and_unpack(processor: Any, stage: Any) -> Any:
        for step in stage.transforms.values():
            if step.spec.urn == bundle_processor.DATA_INPUT_URN:
                port = beam_fn_api_pb2.RemoteGrpcPort.FromString(step.spec.payload)
                processor.data_channel_factory.create_data_channel(port)
        return unpack(processor, stage)

    bundle_processor.BundleProcessor.create_execution_tree = connect_and_unpack


def job_server_jar(flink: bool, options: PipelineOptions) -> str:
    """Return the path of the jar that the options name. Where they name none, Beam downloads it."""
    server = (FlinkJarJobServer if flink else SparkJarJobServer)(options)
    return str(server.local_jar(server.path_to_jar(), server._jar_cache_dir))


def pack_pipeline(
    path: Path, pipeline: Any, options: PipelineOptions, more: dict[str, str]
) -> None:
    """Write the jar in which Java's FlinkPipelineRunner and SparkPipelineRunner look for their job."""
    for environment in pipeline.components.environments.values():
        for artifact in environment.dependencies:
            if artifact.type_urn == common_urns.artifact_types.FILE.urn:  # No worker has our disk.
                file = beam_runner_api_pb2.ArtifactFilePayload.FromString(artifact.type_payload)
                whole = beam_runner_api_pb2.EmbeddedFilePayload(data=Path(file.path).read_bytes())
                artifact.type_urn = common_urns.artifact_types.EMBEDDED.urn
                artifact.type_payload = whole.SerializeToString()
    # Java would look for a class by the Python runner's name.
    values = options.get_all_options(retain_unknown_options=True) | more | {"runner": None}
    with zipfile.ZipFile(path, "w") as jar:
        jar.writestr(UberJarBeamJob.PIPELINE_PATH, MessageToJson(pipeline))
        jar.writestr(
            UberJarBeamJob.PIPELINE_OPTIONS_PATH,
            MessageToJson(JobServiceHandle.encode_pipeline_options(values)),
        )
        jar.writestr(
            UberJarBeamJob.PIPELINE_MANIFEST,
            json.dumps({"defaultJobName": UberJarBeamJob.PIPELINE_NAME}),
        )
