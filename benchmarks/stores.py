"""The stores that the benchmark audits. Each is written once and kept."""

import gzip
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import make_store
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "fixtures"))
import issuer as make  # noqa: E402

FILES, KEYS = 20, 1000
KEY, CALCULATOR = make.Stratalize(), make.ScoreCompute()
GATEWAYS = {"EdDSA": make.Oati("ed"), "ES256": make.Oati("ec", "ES256")}
WORDS = [
    "Zürich",
    "東京証券取引所",
    "Société Générale",
    "Ελλάδα",
    "rates",
    "index",
    "filings",
    "census",
]
# Nothing below but `awkward` has a value on which this differs from RFC 8785, and it is faster.
make.basics.canonical = quick = partial(orjson.dumps, option=orjson.OPT_SORT_KEYS)


def at(number):
    return f"{make_store.START + timedelta(seconds=number):%Y-%m-%dT%H:%M:%S}.000Z"


def oati(algorithm, n, _):
    return [
        GATEWAYS[algorithm].receipt(
            f"r{n}", at(n), f"m{n % 50}", **make.purchase(f"0.{n % 90 + 10}")
        )
    ]


def attestation(size, n, rng, key=KEY):
    rows = [
        {"name": rng.choice(WORDS), "date": at(n - i), "value": rng.randrange(10**6) + 0.25}
        for i in range(size)
    ]
    return [key.attest({"data": {"rows": rows}}, at(n))]


@cache
def many_keys():
    return [make.Stratalize(f"rotation {number}") for number in range(KEYS)]


def rotating(n, rng):
    """Attestations name no key. Each key signs a hundred, and the last of all signs the rest."""
    return attestation(10, n, rng, many_keys()[min(n // 100, KEYS - 1)])


def mandated(mandates, n, _):
    """A purchase with its envelope, and each mandate before its first."""
    gateway, name = GATEWAYS["EdDSA"], f"m{n % mandates}"
    terms = make.purchase_limits("1000000")
    return [
        *([gateway.mandate(name, **terms)] if n < mandates else []),
        gateway.envelope(f"r{n}", at(n), name),
        gateway.receipt(f"r{n}", at(n), name, **make.purchase(f"0.{n % 90 + 10}")),
    ]


def acr(steps, n, _):
    leaves = make.leaves(f"a{n}", [f"{n}-{i}" for i in range(steps)])
    return [{"receipt": KEY.acr(f"a{n}", leaves, at=at(n)), "merkleLeaves": leaves}]


def bare_acr(n, rng):
    return [acr(4, n, rng)[0]["receipt"]]


def proofs(n, _):
    return make.proofs([f"p{n + i}" for i in range(1000)], at=at(n)) if n % 1000 == 0 else []


def awkward(n, rng):
    """The ordinary GSR, with its text and its numbers replaced by the kinds that need care."""
    receipt = make_store.gsr(n - (n % 1000 == 999), rng)
    numbers = [2.0, 1.5e-6, 1e21, float(2**60), -0.0]
    for source in receipt["provenance"]["sources"]:
        source.update(
            {
                "name": f"{rng.choice(WORDS)} 😀\u2028",
                "confidence": rng.choice(numbers),
                "😀": rng.choice(numbers),
                "\ufb33": "ﬃ",
            }
        )
    body = {name: value for name, value in receipt.items() if name not in ("anchor", "signature")}
    make.basics.canonical = make_store.rfc8785.dumps
    try:
        return [KEY.seal(body | {"receipt_id": f"g{n}"}, at(n), f"0x{make.sha(str(n))}")]
    finally:
        make.basics.canonical = quick


def calculation(n, _):
    return [CALCULATOR.receipt(make.sha(str(n))[:16], at(n), quick)]


def mixed(n, rng):
    kind = n % 10
    if kind < 4:
        return [KEY.gsr(f"g{n}", at(n)), make.output_evidence(f"g{n}")]
    if kind < 7:
        return calculation(n, rng)
    if kind < 9:
        return oati(("EdDSA", "ES256")[n % 2], n, rng)
    return acr(4, n, rng)


def with_evidence(n, _):
    """Four GSRs with their outputs, then an ACR over those four with its leaves."""
    if n % 5 < 4:
        receipt = make_store.gsr(n - (n % 1000 == 999), random.Random(n))
        members = {name: receipt[name] for name in ("payment", "governance", "provenance")}
        return [
            KEY.gsr(f"g{n}", at(n), f"0x{make.sha(str(n))}", **members),
            make.output_evidence(f"g{n}"),
        ]
    leaves = make.leaves(f"a{n}", [f"g{n - i}" for i in range(1, 5)])
    return [KEY.acr(f"a{n}", leaves, at=at(n), tx=f"0x{make.sha(str(n))}"), leaves]


MAKERS = {
    "oati-ed25519": partial(oati, "EdDSA"),
    "oati-es256": partial(oati, "ES256"),
    "attestation": partial(attestation, 10),
    "attestation-40k": partial(attestation, 500),
    "attestation-keys": rotating,
    "one-mandate": partial(mandated, 1),
    "many-mandates": partial(mandated, 2000),
    "acr": bare_acr,
    "acr-1000": partial(acr, 1000),
    "proofs": proofs,
    "awkward": awkward,
    "mixed": mixed,
    "evidence": with_evidence,
    "compressed": calculation,
}


def _write(kind, folder, numbers):
    name = f"{numbers.start:09}.jsonl{'.zst' if kind == 'compressed' else ''}"
    with (
        pa.output_stream(folder / "archive" / name, buffer_size=1 << 20) as receipts,
        open(folder / "evidence" / name, "wb") as evidence,
    ):
        rng = random.Random(numbers.start)
        for number in numbers:
            for record in MAKERS[kind](number, rng):
                (evidence if kind == "evidence" and "evidence" in record else receipts).write(
                    orjson.dumps(record) + b"\n"
                )


def kept(folder, build):
    """Build a folder once. One that an interruption left unfinished is built again."""
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "archive").mkdir(parents=True)
        build(folder)
        (folder / "complete").touch()
    return folder


def store(root, kind, count, first=0):
    def build(folder):
        if kind in ("gsr", "scorecompute"):
            files = 1 if count <= 10_000 else FILES
            subprocess.run(
                [
                    sys.executable,
                    HERE / "make_store.py",
                    folder,
                    kind,
                    str(count),
                    f"--first={first}",
                    f"--files={files}",
                ],
                check=True,
            )
            return
        (folder / "evidence").mkdir()
        step = min(-(-count // FILES), 100_000)
        with ProcessPoolExecutor() as pool:
            list(
                pool.map(
                    partial(_write, kind, folder),
                    [range(n, min(n + step, count)) for n in range(0, count, step)],
                )
            )
        bundle = GATEWAYS["EdDSA"].bundle()
        bundle["keys"] += GATEWAYS["ES256"].bundle()["keys"]
        pins = {
            "acr_tree": "bytes-duplicate",
            "output_hash": "jcs",
            "synthesis_leaf": make.LEAF_TEMPLATE,
        }
        make.write_policy(
            folder,
            {
                "stratalize": (
                    KEY.keys(*(many_keys() if kind == "attestation-keys" else ())),
                    pins,
                ),
                "scorecompute": (CALCULATOR.keys(), {}),
                "oati": (bundle, {}),
            },
        )

    return kept(root / f"{kind}-{count}{f'-from-{first}' if first else ''}", build)


def _convert(form, folder, path):
    data, target = path.read_bytes(), folder / "archive" / path.stem
    if form == "invalid":
        target.with_suffix(".jsonl").write_bytes(
            data.replace(b'"decision":"allow"', b'"decision":"waive"')
        )
    elif form in ("gzip", "one-gzip"):
        target.with_suffix(".jsonl.gz").write_bytes(gzip.compress(data, 1))
    elif form == "array":
        target.with_suffix(".json").write_bytes(b"[" + data.rstrip().replace(b"\n", b",") + b"]")
    elif form == "parquet":
        pq.write_table(
            pa.table({"receipt": pa.array(data.splitlines(), pa.string())}),
            target.with_suffix(".parquet"),
            compression="none",
        )
    elif form == "tar":
        with tarfile.open(target.with_suffix(".tar"), "w") as archive:
            header = tarfile.TarInfo(path.name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    elif form == "files":
        target.mkdir()
        for number, line in enumerate(data.splitlines()):
            (target / f"{number}.json").write_bytes(line)


def converted(source, form):
    """The same receipts in another form."""

    def build(folder):
        with ProcessPoolExecutor() as pool:
            list(pool.map(partial(_convert, form, folder), archives(source)))
        if form == "one-gzip":
            with open(folder / "all", "wb") as whole:
                for path in archives(folder):
                    whole.write(path.read_bytes())
                    path.unlink()
            os.rename(folder / "all", folder / "archive" / "all.jsonl.gz")
        for path in (*source.glob("*.json"), *source.glob("*.toml")):
            shutil.copy(path, folder)

    return kept(source.with_name(f"{source.name}-{form}"), build)


def archives(folder):
    return sorted((folder / "archive").iterdir())


def key_id(folder):
    return json.loads((folder / "stratalize-keys.json").read_text())["current_key_id"]
