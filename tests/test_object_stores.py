"""S3 on a real S3-compatible server, and Google Cloud Storage on an emulator, both on loopback."""

import gzip
import http.client
import json
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pyarrow import fs

import evm
from issuer import edited, line
from support import CALCULATOR, KEY, cli, service


class Bucket:
    def __init__(self, scheme, system, environment):
        self.name = f"test-{uuid.uuid4().hex}"
        self.system = system
        self.environment = os.environ | environment
        self.url = f"{scheme}://{self.name}"

    def put(self, name, data):
        with self.system.open_output_stream(f"{self.name}/{name}", compression=None) as stream:
            stream.write(data)

    def names(self, folder):
        selector = fs.FileSelector(f"{self.name}/{folder}", allow_not_found=True, recursive=True)
        return [info.base_name for info in self.system.get_file_info(selector) if info.is_file]

    def trust(self, store):
        for path in store.policy.parent.iterdir():
            self.put(f"trust/{path.name}", path.read_bytes())
        return "--trust", f"{self.url}/trust/policy.toml"

    def cli(self, *arguments, expect, **environment):
        return cli(*arguments, expect=expect, env=self.environment | environment)

    def run(self, store, *more, expect, path="in", **environment):
        return self.cli(
            "run",
            f"{self.url}/{path}",
            *self.trust(store),
            "--out",
            f"{self.url}/out",
            "--json",
            *more,
            expect=expect,
            **environment,
        )

    def query(self, sql):
        return [
            json.loads(text)
            for text in self.cli(
                "query", f"{self.url}/out", sql, "--json", expect=0
            ).stdout.splitlines()
        ]


@pytest.fixture
def s3(monkeypatch):
    endpoint = service("RECEIPT_AUDIT_S3")
    environment = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "us-east-1",
    }
    environment |= {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    system = fs.S3FileSystem(
        access_key="test",
        secret_key="test",
        region="us-east-1",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    bucket = Bucket("s3", system, environment)
    system.create_dir(bucket.name)
    return bucket


def test_a_nightly_run_and_a_backfill_over_more_than_a_thousand_objects(store, s3, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda n: s3.put(f"in/{n % 9}/reçu {n}.json", line(CALCULATOR.receipt(str(n)))),
                range(1050),
            )
        )
    receipts = [KEY.gsr(f"g{number}") for number in range(500)]
    s3.put("in/gsr.jsonl", b"\n".join(map(line, receipts)))
    s3.put("in/more.jsonl.gz", gzip.compress(line(KEY.gsr("packed"))))
    first = json.loads(s3.run(store, expect=0).stdout)
    assert (first["valid"], first["run_dir"].startswith(s3.url)) == (1551, True)

    receipts[7] = edited(receipts[7], "/payment/amount_atomic", "90000")  # The same size.
    s3.put("in/gsr.jsonl", b"\n".join(map(line, receipts)))
    s3.system.delete_file(f"{s3.name}/in/more.jsonl.gz")
    second = json.loads(s3.run(store, expect=3).stdout)
    assert (second["invalid"], second["reused"]) == (1, 1050)
    assert s3.query(
        "SELECT receipt_id, change FROM changes WHERE change <> 'verdict' ORDER BY 1"
    ) == [
        {"receipt_id": "g7", "change": "rewritten"},
        {"receipt_id": "packed", "change": "missing"},
    ]

    store.trusting(key_history=[{"key_id": KEY.id, "retired_at": "2026-08-01T00:00:00Z"}])
    out = f"{s3.url}/out"
    third = json.loads(
        s3.cli("backfill", *s3.trust(store), "--out", out, "--json", expect=3).stdout
    )
    assert (third["changed"], third["reused"]) == (499, 1550)
    s3.cli("prune", out, "--keep", 1, expect=0)
    assert "3 runs (2 pruned)" in s3.cli("check", out, "--chain-only", expect=0).stdout
    s3.cli("report", out, "--to", f"{s3.url}/report", expect=0)
    assert sorted(s3.names("report")) == ["exceptions.csv", "index.html", "summary.json"]
    s3.cli("export", out, "--id", "g1", "--to", tmp_path / "p.zip", expect=0)
    assert s3.names("out/work") == []


def test_globs_and_wrong_addresses(store, s3):
    for name in ("in/a/1.jsonl", "in/a/b/2.jsonl", "in/a/3.txt"):
        s3.put(name, line(KEY.gsr(name)))
    assert "nothing matches" in s3.run(store, path="in/*.jsonl", expect=2).stderr
    assert "no such file" in s3.run(store, path="nowhere", expect=2).stderr
    assert json.loads(s3.run(store, path="in/*/*.jsonl", expect=0).stdout)["receipts"] == 1
    assert json.loads(s3.run(store, path="in/**/*.jsonl", expect=0).stdout)["receipts"] == 2


class Faulty(BaseHTTPRequestHandler):
    """Passes requests on to the S3 server, but for those that `server.fails`."""

    protocol_version = "HTTP/1.1"  # So that it answers "Expect: 100-continue".

    def forward(self):
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding") == "chunked":
            body += (size := self.rfile.readline()) + self.rfile.read(int(size, 16) + 2)
            if not int(size, 16):
                break
        if self.server.fails(self.command, self.path):
            self.send_response(500)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(
            self.command,
            self.path,
            body,
            {k: v for k, v in self.headers.items() if k.lower() != "expect"},
        )
        reply = upstream.getresponse()
        self.send_response_only(reply.status)
        self.send_header("Connection", "close")
        for name, value in reply.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.read())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def faulty(s3):
    with ThreadingHTTPServer(("127.0.0.1", 0), Faulty) as server:
        server.upstream = s3.environment["AWS_ENDPOINT_URL"].removeprefix("http://")
        server.environment = {"AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_failed_read_is_retried_and_then_reported(store, s3, faulty):
    for name in ("flaky", "lost", "fine"):
        s3.put(f"in/{name}.jsonl", line(KEY.gsr(name)))
    failures = iter(range(5))
    faulty.fails = lambda method, path: (
        method == "GET"
        and ("lost.jsonl" in path or ("flaky.jsonl" in path and next(failures, None) is not None))
    )
    done = s3.run(store, expect=1, **faulty.environment)
    assert (json.loads(done.stdout)["valid"], "unreadable" in done.stderr) == (2, True)
    assert [row["status"] for row in s3.query("SELECT status FROM archives ORDER BY archive")] == [
        "read",
        "read",
        "unreadable",
    ]


@pytest.mark.parametrize("victim", ["/findings/", "/manifest.json", "/latest"])
def test_a_failed_write_publishes_nothing(store, s3, faulty, victim):
    s3.put("in/a.jsonl", line(KEY.gsr("a")))
    faulty.fails = lambda method, path: method in ("PUT", "POST") and victim in path
    assert "cannot write" in s3.run(store, expect=1, **faulty.environment).stderr
    assert not {"latest", "manifest.json"} & set(s3.names("out"))
    assert json.loads(s3.run(store, expect=0).stdout)["run_id"].startswith("000001")


def test_google_cloud_storage(store):
    from gcp_storage_emulator.server import create_server

    host = f"127.0.0.1:{(port := evm.free_port())}"
    system = fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=host)
    bucket = Bucket("gs", system, {"STORAGE_EMULATOR_HOST": f"http://{host}"})
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket=bucket.name)
    server.start()
    try:
        bucket.put("in/a.jsonl", line(KEY.gsr("a")))
        bucket.put("in/b.jsonl", line(KEY.gsr("b")))
        assert json.loads(bucket.run(store, expect=0).stdout)["valid"] == 2
        bucket.put("in/b.jsonl", line(edited(KEY.gsr("b"), "/payment/amount_atomic", "90000")))
        second = json.loads(bucket.run(store, expect=3).stdout)
        assert (second["reused"], second["invalid"]) == (1, 1)
    finally:
        server.stop()
