"""The section `witness` of `bench.py`."""

import json
import shutil

from measuring import show, timed
from running import CLI
from stores import archives, make

import evm


def collect(bench):
    """Collect an anchor, in a transaction of its own, for each of 10,000 GSRs from a local anvil."""
    source, folder = bench.store("gsr", 10_000), bench.root / "witness"
    receipts = [json.loads(line) for line in archives(source)[0].read_bytes().splitlines()]
    shutil.rmtree(folder, ignore_errors=True)
    with evm.anvil(bench.options.anvil) as node:
        contract = node.deploy(evm.LOGGER)
        for start in range(0, len(receipts), 20):
            batch = receipts[start : start + 20]
            sends = [
                node.transaction(contract, r["anchor"]["digest"]) | {"nonce": hex(1 + start + i)}
                for i, r in enumerate(batch)
            ]
            for receipt, name in zip(
                batch,
                node.batch([("eth_sendTransaction", send) for send in sends]),
                strict=True,
            ):
                receipt["anchor"]["anchor_tx_hash"] = name
                receipt["payment"]["amount_atomic"] = str(
                    round(receipt["payment"]["amount_usd"] * 100) * 10_000
                )
            node.call("evm_mine")
        node.finalize()
        make.write_lines(folder / "archive" / "a.jsonl", receipts)
        keys = json.loads((source / "stratalize-keys.json").read_text())
        policy = make.write_policy(
            folder,
            {
                "stratalize": (
                    keys,
                    {"chain": {"chain_id": evm.CHAIN_ID, "contracts": [contract]}},
                )
            },
        )
        bench.run(folder, valid=bench.count)
        timing = timed(
            CLI,
            "witness",
            bench.out,
            "--rpc",
            node.url,
            "--trust",
            policy,
            "--to",
            folder / "w.jsonl",
            "--json",
        )
    assert json.loads(timing.output)["witnessed"] == bench.count
    show(f"witness, {bench.count:,} anchors", timing)
