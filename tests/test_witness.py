"""`witness`, against a real EVM node, and through a stand-in that misbehaves in front of it."""

import json
import signal
import subprocess
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest

from receipt_audit.anchors import rpc
from receipt_audit.anchors.collecting import collect
from receipt_audit.storage import runs
from receipt_audit.storage.trust_files import load_trust

import evm
import issuer as make
from issuer import edited
from support import CLI, KEY, cli, hearing_ctrl_c, refused, service

SECRET = "s3cr3tApiKey0123"


@pytest.fixture
def node(monkeypatch):
    with evm.anvil(service("RECEIPT_AUDIT_ANVIL")) as node:
        node.contract = node.deploy(evm.LOGGER)
        monkeypatch.setattr(make.stratalize, "CONTRACT", node.contract)
        yield node


def claiming(receipt, transaction):
    return edited(
        edited(receipt, "/anchor/anchor_tx_hash", transaction), "/anchor/anchor_status", "anchored"
    )


def anchored(node, name, to=None, before="", signs=None, **options):
    with patch.object(make.stratalize, "CONTRACT", signs or node.contract):
        receipt = KEY.gsr(name)
    return claiming(
        receipt, node.send(to or node.contract, before + receipt["anchor"]["digest"], **options)
    )


def pin(store, *contracts, senders=(), chain_id=evm.CHAIN_ID, **settings):
    chain = {"chain_id": chain_id, "contracts": list(contracts), "senders": list(senders)}
    store.file = store.folder / "trust" / "anchors.jsonl"
    store.trusting(chain=chain, **settings)
    store.policy.write_text('witnesses = ["anchors.jsonl"]\n' + store.policy.read_text())


def command(store, url, *more):
    return [
        "witness",
        store.out,
        "--rpc",
        url,
        "--trust",
        store.policy,
        "--to",
        store.file,
        "--json",
        *more,
    ]


def witness(store, url, *more, expect=0):
    counts = json.loads(cli(*command(store, url, *more), expect=expect).stdout)
    assert counts.pop("network_mode") == "network-enabled"
    return {name: count for name, count in counts.items() if count}


def test_from_run_through_witness_to_backfill(store, node):
    batch = make.proofs("pq")
    transaction = node.send(node.contract, batch[0]["local_proof"]["merkle_root"])
    early = anchored(node, "early")
    node.call("evm_setNextBlockTimestamp", 1789000000)  # 10 September 2026, after the theft.
    store.put(
        "a.jsonl",
        early,
        anchored(node, "late"),
        *(edited(p, "/on_chain_proof/tx_hash", transaction) for p in batch),
    )
    node.finalize()
    settings = {
        "synthesis_leaf": make.LEAF_TEMPLATE,
        "key_history": [{"key_id": KEY.id, "compromised_at": "2026-09-01T00:00:00Z"}],
    }
    assert store.trusting(**settings).run().unknown == 4
    assert set(store.column("anchor").values()) == {"unknown"}

    pin(store, node.contract, senders=node.accounts[:1], **settings)
    assert witness(store, node.url) == {"witnessed": 3}
    assert witness(store, node.url) == {"already_known": 3}
    line = next(
        w
        for w in map(json.loads, store.file.read_text().splitlines())
        if w["digest"] == early["anchor"]["digest"]
    )
    block = node.call("eth_getBlockByNumber", hex(line["block_number"]), False)
    assert (line["block_hash"], block["transactions"]) == (block["hash"], [line["tx_hash"]])
    assert line["time"] == time.strftime(
        "%Y-%m-%dT%H:%M:%SZ", time.gmtime(int(block["timestamp"], 16))
    )

    cli("backfill", "--trust", store.policy, "--out", store.out, expect=4)
    assert store.column("integrity") == {
        "early": "valid",
        "late": "unknown",
        "syn-p": "valid",
        "syn-q": "valid",
    }
    assert store.column("anchor") == {
        "early": "pass",
        "late": "unknown",
        "syn-p": "pass",
        "syn-q": "pass",
    }


def test_only_a_final_success_at_the_pinned_contract_is_a_witness(store, node):
    reverter, silent, lookalike = map(node.deploy, (evm.REVERTER, evm.SILENT, evm.LOGGER))
    forwarder = node.deploy(evm.FORWARDER.format(address=node.contract[2:]))
    twice = anchored(node, "also anchored properly")
    receipts = [
        anchored(node, "call data only", silent, signs=silent),
        anchored(node, "log only", forwarder, before="00" * 32),
        twice,
        claiming(twice, node.send(reverter, "00")),
        anchored(node, "reverted", reverter),
        anchored(node, "elsewhere", lookalike),
        anchored(node, "other sender", sender=1),
        anchored(node, "across words", before="00"),
        claiming(KEY.gsr("borrowed"), twice["anchor"]["anchor_tx_hash"]),
        claiming(KEY.gsr("absent"), f"0x{'9' * 64}"),
    ]
    node.finalize()
    store.put("a.jsonl", *receipts, anchored(node, "not final"))
    store.run()
    pin(store, node.contract, silent.upper().replace("X", "x"), reverter, senders=node.accounts[:1])
    kept = json.dumps(make.outcome_witness("absent"))
    store.file.write_text(kept)
    assert witness(store, node.url, expect=3) == {
        "witnessed": 3,
        "refuted": 6,
        "absent": 1,
        "not_final": 1,
    }
    assert store.file.read_text().startswith(f"{kept}\n")
    assert store.backfill().exit_code() == 3
    failed = dict.fromkeys(
        ("reverted", "elsewhere", "other sender", "across words", "borrowed"), "fail"
    )
    passed = dict.fromkeys(("call data only", "log only", "also anchored properly"), "pass")
    assert store.column("anchor") == failed | passed | {"absent": "unknown", "not final": "unknown"}

    # A refutation under a wrong pin is not the last word.
    node.finalize()
    pin(store, node.contract, lookalike)
    assert witness(store, node.url, expect=3)["witnessed"] == 3


def test_a_relayed_transaction_is_undecided(store, node):
    silent = node.deploy(evm.SILENT)
    relay, account, quiet_relay = (
        node.deploy(evm.FORWARDER.format(address=to[2:]))
        for to in (node.contract, node.contract, silent)
    )
    sender = node.accounts[0][2:].zfill(64)
    relayed = [
        anchored(node, "through a relay", relay, sender=1),
        anchored(node, "through the pinned account", account, sender=1),
        anchored(node, "meta-transaction", before=sender, sender=1),
        anchored(node, "no log", quiet_relay, before=sender, sender=1),
        anchored(node, "own wallet", quiet_relay, before=silent[2:].zfill(64)),
    ]
    unrelated = claiming(KEY.gsr("unrelated"), node.send(relay, "00" * 32, sender=1))
    node.finalize()
    store.put("a.jsonl", *relayed, unrelated)
    store.run()
    pin(store, node.contract, silent, senders=[node.accounts[0], account])
    assert witness(store, node.url, expect=3) == {"relayed": 5, "refuted": 1}
    assert json.loads(store.file.read_text())["digest"] == unrelated["anchor"]["digest"]


class StandIn(ThreadingHTTPServer):
    """Passes calls on to the node, unless `misbehave` returns a status, headers and a body.

    `refuse` may answer one call of a batch with an error code.
    """

    def __init__(self, node):
        super().__init__(("127.0.0.1", 0), Handler)
        self.node, self.answered, self.times, self.misbehave = node, [], [], lambda calls: None
        self.refuse = lambda call: None
        self.url = f"http://127.0.0.1:{self.server_port}/v2/{SECRET}?key={SECRET}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        calls = request if type(request) is list else [request]
        self.server.times.append(time.monotonic())
        if (reply := self.server.misbehave(calls)) is None:
            codes = list(map(self.server.refuse, calls))
            errors = [error(code, call) for code, call in zip(codes, calls, strict=True) if code]
            calls = [call for code, call in zip(codes, calls, strict=True) if not code]
            asked = [(call["method"], *call["params"]) for call in calls]
            results = asked and self.server.node.batch(asked)
            replies = [
                {"jsonrpc": "2.0", "id": c["id"], "result": r}
                for c, r in zip(calls, results, strict=True)
            ]
            replies += errors
            self.server.answered += asked
            reply = 200, {}, json.dumps(replies[::-1] if type(request) is list else replies[0])
        self.send_response(reply[0])
        for header in reply[1].items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply[2].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in(store, node):
    """130 transactions, each with two digests, in front of a stand-in."""
    receipts = [KEY.gsr(f"g{number}") for number in range(260)]
    digests = [receipt["anchor"]["digest"] for receipt in receipts]
    names = node.batch(
        [
            (
                "eth_sendTransaction",
                node.transaction(node.contract, "".join(digests[n : n + 2]))
                | {"nonce": hex(1 + n // 2)},
            )
            for n in range(0, 260, 2)
        ]
    )
    node.call("evm_mine")
    node.finalize()
    store.put("a.jsonl", *(claiming(receipt, names[n // 2]) for n, receipt in enumerate(receipts)))
    store.run()
    pin(store, node.contract)
    with StandIn(node) as server:
        yield server
        server.shutdown()


def error(code, call=None):
    return {
        "jsonrpc": "2.0",
        "id": call and call["id"],
        "error": {"code": code, "message": f"no, key {SECRET}"},
    }


def test_it_honours_limits_and_fetches_each_thing_once(store, stand_in):
    setbacks = {
        1: lambda calls: (429, {"Retry-After": "2"}, ""),
        5: lambda calls: (200, {}, "<html>"),
        6: lambda calls: (200, {}, json.dumps([error(-32005, call) for call in calls])),
        7: lambda calls: (503, {}, ""),
    }
    too_many = lambda calls: (200, {}, json.dumps(error(-32600))) if len(calls) > 50 else None  # noqa: E731
    stand_in.misbehave = lambda calls: setbacks.get(len(stand_in.times), too_many)(calls)
    assert witness(store, stand_in.url) == {"witnessed": 260}
    assert stand_in.times[1] - stand_in.times[0] >= 2
    assert max(Counter(stand_in.answered).values()) == 1
    assert len(stand_in.times) < 20
    assert SECRET not in store.file.read_text()


class Clock:
    """Time that passes only by sleeping, for the client and the stand-in alike."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-6


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in ("rpc", "pace"):
        monkeypatch.setattr(f"receipt_audit.anchors.{module}.time", clock)
    return clock


def collected(store, stand_in):
    trust = load_trust(store.policy, unwritten=str(store.file))
    run, node = runs.open_run(str(store.out)), rpc.Node(stand_in.url, 100)
    counts = collect(run, trust, node, str(store.file), lambda *_: None)
    return {name: count for name, count in counts.items() if count}


def test_it_keeps_to_a_limit_on_calls(store, stand_in, clock):
    def limited(calls, seconds, *, whole_batches):
        passed = []

        def over(more):
            return sum(at > clock.now - seconds for at in passed) + more > calls

        def misbehave(batch):
            if whole_batches and over(len(batch)):
                refusals.extend(batch)
                return 429, {}, ""
            return None

        def refuse(call):
            (refusals if (full := over(1)) else passed).append(clock.now)
            return full and -32007

        stand_in.misbehave, stand_in.refuse = misbehave, refuse

    for calls, seconds, whole_batches, most_seconds, most_refusals in (
        (15, 1, False, 22, 120),
        (15, 1, True, 45, 450),
        (150, 60, False, 100, 300),
    ):
        refusals, clock.now, stand_in.answered = [], 0, []
        limited(calls, seconds, whole_batches=whole_batches)
        assert collected(store, stand_in) == {"witnessed": 260}
        assert max(Counter(stand_in.answered).values()) == 1
        assert clock.now < most_seconds
        assert len(refusals) < most_refusals
        store.file.unlink()


def test_a_call_that_fails_holds_up_no_other(store, stand_in, clock):
    stuck, slow = sorted({f"0x{name}" for name in store.column("anchor_tx").values()})[:2]

    def too_large(calls):
        sent[:] = [call["id"] for call in calls]

    def refuse(call):
        if stuck in call["params"] or (slow in call["params"] and clock.now < 5):
            return -32000
        return -32003 if sent.index(call["id"]) >= 20 else None

    stand_in.misbehave, stand_in.refuse, sent = too_large, refuse, []
    assert collected(store, stand_in) == {"witnessed": 258, "unanswered": 2}
    assert max(Counter(stand_in.answered).values()) == 1
    stand_in.refuse = lambda call: None
    assert collected(store, stand_in) == {"witnessed": 2, "already_known": 258}


def test_what_was_answered_before_the_node_gave_out_is_kept(store, stand_in, clock):
    quota = iter(range(150))
    stand_in.refuse = lambda call: next(quota, None) is None and -32005
    with pytest.raises(rpc.NodeError, match="run the command again"):
        collected(store, stand_in)
    assert len(store.file.read_text().splitlines()) == 2 * (150 - 2 - 100 - 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_it_resumes_after_an_interruption(store, stand_in, number):
    def interrupt(calls):
        if len(stand_in.answered) > 200 and calls[0]["method"] == "eth_getTransactionReceipt":
            process.send_signal(number)
            process.wait()

    stand_in.misbehave = interrupt
    process = subprocess.Popen(
        [CLI, *map(str, command(store, stand_in.url))],
        stderr=subprocess.DEVNULL,
        preexec_fn=hearing_ctrl_c,
    )
    assert process.wait(60) in (1, -signal.SIGKILL)
    stand_in.misbehave = lambda calls: None
    assert witness(store, stand_in.url) == {"witnessed": 60, "already_known": 200}
    assert len(store.file.read_text().splitlines()) == 260


def test_broken_replies_give_no_witness_and_never_show_the_key(store, stand_in, node):
    def receipts(reply):
        return lambda calls: (
            reply(calls) if calls[0]["method"] == "eth_getTransactionReceipt" else None
        )

    def results(make_result):
        return receipts(
            lambda calls: (
                200,
                {},
                json.dumps([{"id": c["id"], "result": make_result(calls)} for c in calls]),
            )
        )

    for misbehaviour in (
        lambda calls: (401, {}, SECRET),
        lambda calls: (307, {"Location": node.url}, ""),
        lambda calls: (429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, ""),
        receipts(lambda calls: (200, {}, json.dumps([error(-32601, call) for call in calls]))),
        results(lambda calls: {"status": "yes"}),
        results(lambda calls: node.call("eth_getTransactionReceipt", *calls[-1]["params"])),
    ):
        stand_in.misbehave = misbehaviour
        done = cli(*command(store, stand_in.url), expect=1)
        assert "the node" in done.stderr
        assert SECRET not in done.stdout + done.stderr
        assert not store.file.exists()
    for misplaced in ((stand_in.url,), ("--to", stand_in.url)):
        assert SECRET not in cli(*command(store, stand_in.url), *misplaced, expect=2).stderr


def test_it_refuses_before_asking_anything_of_the_wrong_node(store, stand_in, node):
    store.trusting()
    refused(*command(store, stand_in.url), saying="[issuers.chain]")
    assert not stand_in.times
    pin(store, node.contract, chain_id=1)
    refused(*command(store, stand_in.url), saying="pins chain_id 1")
    assert stand_in.answered == [("eth_chainId",)]
