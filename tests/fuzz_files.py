"""Fuzz the readers of the files that users bring: archives, trust files, job files and ledgers."""

import base64
import bz2
import csv
import gzip
import io
import lzma
import zipfile
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache

import archive_forms as forms
import click
import pyarrow as pa
import pyarrow.parquet as pq
import test_search
import xlsxwriter
from fuzz_receipts import SIGNER, frozen, judged, valid_in
from mutations import BYTES, WORDS, of_bytes, of_lines, of_record, of_toml, spelt
from tokens import FIXTURES, Signer

import receipt_audit
from receipt_audit.analysis import money
from receipt_audit.analysis.database import connect
from receipt_audit.archives.reader import ArchiveReader
from receipt_audit.cli.main import cli
from receipt_audit.core.record import Record
from receipt_audit.reconciliation import ledger
from receipt_audit.storage import runs, trust_snapshot
from receipt_audit.trust.changes import policy_changes

from support import DEMO, ROOT, Store

_STORED = forms.FORMS | {name: data for name, (data, _) in forms.EXPORTS.items()}
_TABLES = [name for name in forms.EXPORTS if "json" not in name.partition(".")[2]]
_LAYERS = [
    gzip.compress, forms.zstd, bz2.compress, lambda data: lzma.compress(data, preset=0),
    lambda data: forms.tar(("a.jsonl", data), ("b", data)), lambda data: forms.zipped(("a.csv", data)),
    lambda data: data.decode(errors="replace").encode("utf-16"),
]  # fmt: skip


@cache
def _store(folder):
    trust = Store(folder / "store").trust
    return trust, valid_in(list(map(Record, forms.LINES.split(b"\n")[:-1])), trust)


def _read(folder, name, data, at=()):
    """Something must be said of every file, and only what was signed may be valid."""
    trust, genuine = _store(folder)
    (folder / name).write_bytes(data)
    records = list(reader := ArchiveReader(str(folder / name), at))
    assert len({(record.member, record.position) for record in records}) == len(records)
    assert all(problem.detail.encode() for problem in reader.problems)
    valid = valid_in(records, trust) if records else set()
    assert valid <= genuine
    return records, reader.problems, valid


def archives(chance, folder):
    name = chance.choice(list(forms.FORMS))
    data = of_bytes(chance, _STORED[name])
    while chance.random() < 0.3:
        data, name = chance.choice(_LAYERS)(data), chance.choice(("packed", name))
        data = of_bytes(chance, data) if chance.random() < 0.3 else data
    _read(folder, name, data)


def tables(chance, folder):
    name, at = chance.choice(_TABLES), chance.choice(((), ("doc",)))
    if chance.random() < 0.7:
        _read(folder, name, of_bytes(chance, _STORED[name]), at)
        return
    cells = of_lines(chance, forms.TEXTS, lambda t: of_record(chance, t.encode()).decode("latin-1"))
    written = [
        lambda: forms.parquet(doc=cells, other=cells[::-1]),
        lambda: forms.parquet(doc=[{"a": cell.encode("latin-1", "replace")} for cell in cells]),
        lambda: forms.orc_file(doc=cells),
        lambda: forms.avro(cells, "deflate"),
        lambda: forms.sqlite(cells),
        lambda: forms.table_text(cells, chance.choice(",;\t|")),
    ]
    _read(folder, "table", chance.choice(written)(), at)


def logs(chance, folder):
    """Lines that are whole must be found, whatever the lines before them hold."""
    noise = b"".join(chance.choices([*BYTES[1:18], b"text", b"{\n", b'{"log":', b" P "], k=6))
    text = b'{"a":1}\n' + noise + b"\nend\n" + forms.LINES
    size = chance.choice((40, 700, 16384))
    cut = chance.choice((forms.cri(text, size), forms.docker(text), text.splitlines(keepends=True)))
    if chance.random() < 0.3:
        assert _read(folder, "a.log", b"".join(cut))[2] == _store(folder)[1], noise
    else:
        lines = of_lines(chance, list(cut), lambda line: of_record(chance, line) + b"\n")
        _read(folder, "a.log", b"".join(lines))


_PACKINGS = [
    *test_search.PACKINGS,
    lambda text: b"PEAC-Receipt: " + text,
    lambda text: b"PAYMENT-RESPONSE: " + base64.b64encode(text),
    lambda text: spelt({"result": {"content": [{"type": "text", "text": text.decode()}]}}),
    lambda text: b'{"receipt":%b,"evidence":[%b]}' % (text, text),
    lambda text: text.replace(b"\\", b"\\\\").replace(b"'", b"''"),
    lambda text: text + text,
]


def search(chance, _):
    names = ("peac", "x402", "pipelock", "agent-receipt", "acta/draft")
    trust, texts, values, genuine = frozen(chance.choice([DEMO, *(FIXTURES / n for n in names)]))
    text = chance.choice(texts)
    for pack in chance.choices(_PACKINGS, k=chance.randint(1, 3)):
        text = pack(text.decode(errors="replace").encode())
        text = of_record(chance, text, values) if chance.random() < 0.5 else text
    at = chance.choice(((), (), ("k",), ("receipt",), ("result", "content", "*", "text")))
    assert valid_in([Record(text, at=at, log=chance.random() < 0.5)], trust) <= genuine, text


def _refused(call, *arguments, **options):
    """Return the result, or None after a refusal that a user can read."""
    try:
        return call(*arguments, **options)
    except (receipt_audit.UsageError, click.ClickException) as error:
        assert (
            str(error).strip()
            and not str(error).endswith(": ")
            and "object at 0x" not in str(error)
        )
        return None


def _used(trust, records):
    """A policy that loads must judge, be kept by a run, and be no change from itself."""
    if trust is not None and _refused(lambda: trust.witnesses):
        judged(list(map(Record, records)), trust)
        trust_snapshot.encode(trust.policy)
        trust_snapshot.key_entries(trust.policy, datetime.now(UTC))
        assert not policy_changes(trust.policy, trust.policy)


@cache
def _key_files():
    signers = [SIGNER, Signer("p", "ES256"), Signer("k", "ES256K")]
    dates = {"valid_from": "2026-01-01", "exp": 2**31, "revoked_at": "2030-01-01T00:00:00Z"}
    documents = [
        *(signer.jwks(status="active", use="sig", key_ops=["verify"], **dates) for signer in signers),
        {"didDocument": SIGNER.did("did:web:a.example"), "didDocumentMetadata": {"deactivated": False}},
        {"id": "did:x", "verificationMethod": [{"id": "#a", "type": "x", "publicKeyPem": SIGNER.pem, "publicKeyHex": "", "publicKeyBase58": "1"}]},
        {"version": "peac-issuer/0.1", "issuer": "https://a.example", "revoked_keys": [{"kid": "a", "revoked_at": "x"}]},
        {"keys": [{"keyid": "a", "alg": "ed25519", "public_key": SIGNER.raw.hex()}]},
        {"keys": [{"kid": "a", "alg": "Ed25519", "public_key": base64.b64encode(SIGNER.raw).decode(), "agent_id": "a", "org_id": "o", "issuer_id": "o", "status": "active"}]},
        [SIGNER.raw.hex()],
    ]  # fmt: skip
    texts = [
        text for s in signers for text in (s.pem, s.raw.hex(), base64.b64encode(s.raw).decode())
    ]
    texts += ["did:key:z6MkhaXgBZDvotDkL5257faiztiGiC2QtKLGpbnnEGta2doK", f"pipelock-ed25519-public-v1\n{texts[2]}"]  # fmt: skip
    paths = [p for p in sorted(FIXTURES.rglob("*.*")) if p.suffix != ".jsonl"]
    paths += sorted(DEMO.glob("*.json"))
    return [
        *map(spelt, documents),
        *map(str.encode, texts),
        *(p.read_bytes() for p in paths),
    ], documents


def key_files(chance, folder):
    texts, documents = _key_files()
    (folder / "key").write_bytes(of_record(chance, text := chance.choice(texts), documents))
    (folder / "other").write_bytes(chance.choice((text, chance.choice(texts))))
    given = [folder / name for name in ("key", "other")[: chance.randint(1, 2)]]
    _used(_refused(receipt_audit.load_trust, *given), [SIGNER.peac(), spelt(SIGNER.x402())])


def policy(chance, folder):
    text = (ROOT / "configs" / "full.toml").read_text().replace("../fixtures/demo", str(DEMO))
    text += f'[[issuers]]\nname = "p"\nkey_file = ["{FIXTURES}/peac/jwks.json"]\nhosts = ["a.example"]\n'
    text += 'formats = ["peac"]\n[[issuers.key_history]]\nkey_id = "key-1"\ncompromised_at = 2026-01-01\n'
    if chance.random() < 0.2:
        witnesses = (DEMO / "policy-witnesses.jsonl").read_bytes().splitlines()
        (folder / "w").write_bytes(
            b"\n".join(of_lines(chance, witnesses, lambda t: of_record(chance, t)))
        )
        data = text.replace(str(DEMO / "policy-witnesses.jsonl"), "w").encode()
    else:
        names = ["receipts_every_hours", "evidence_retention_days", "archive", "key_id", "senders"]
        data = of_toml(chance, text, [*names, "hosts", "compromised_at", "confirmations"])
    (folder / "policy.toml").write_bytes(data)
    records = [*chance.choices(frozen(DEMO)[1], k=4), SIGNER.peac()]
    _used(_refused(receipt_audit.load_trust, folder / "policy.toml"), records)


_JOB = """paths = ["archive"]\ntrust = "policy.toml"\nout = "audit"\nfail_on = "new"\nkeep = 30
beam_options = []\nworkers = 2\n[report]\nto = "report"\nfrom = 2026-01-01\n[run]\nexclude = ["*.tmp"]"""


def job_file(chance, folder):
    """The options are only parsed, so no address in them is opened."""
    root = click.Context(cli, info_name="receipt-audit")
    name = chance.choice(("run", "run", "report", "verify", "backfill", "check", "export", "prune"))
    command = cli.get_command(root, name)
    names = [option.lstrip("-").replace("-", "_") for p in command.params for option in p.opts]
    (folder / "job.toml").write_bytes(of_toml(chance, _JOB, names))
    _refused(command.make_context, name, ["--config", str(folder / "job.toml")], root)


@cache
def _database(folder):
    """Opening one takes longer than a case does."""
    store = Store(folder / "books")
    store.put("a.jsonl", *forms.RECORDS)
    store.run(workers=1)
    database = (held := connect(runs.open_run(str(store.out)))).__enter__()
    database.connection.execute("SET threads = 1")
    money.create_views(database, store.trust.policy)
    return database, held


def _written(chance, amount, marks):
    digits = f"{abs(amount):{chance.choice((',', ''))}f}".translate(str.maketrans(".,", marks))
    digits = chance.choice(("{}", "{}", "${}", "{} EUR", "€ {}", "USD{}")).format(digits)
    return chance.choice(("-{}", "({})", "{}-", "−{}") if amount < 0 else ("{}", "+{}")).format(
        digits
    )


def _ledger_file(chance, rows):
    kind = chance.choice(("csv", "csv", "xlsx", "parquet"))
    if kind == "csv":
        csv.writer(text := io.StringIO(), delimiter=chance.choice(",;\t|")).writerows(rows)
        return text.getvalue().encode(chance.choice(("utf-8", "utf-8-sig", "utf-16")), "replace")
    sink = io.BytesIO()
    if kind == "parquet":
        cells = [
            [str(row[n] if n < len(row) else "").encode(errors="replace").decode() for row in rows]
            for n in range(3)
        ]
        pq.write_table(pa.table([c[1:] for c in cells], [c[0] for c in cells]), sink)
    else:
        with xlsxwriter.Workbook(sink, {"in_memory": True, "strings_to_urls": False}) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(
                    number,
                    0,
                    [c.encode(errors="replace").decode() if isinstance(c, str) else c for c in row],
                )
    return sink.getvalue()


_CELLS = [
    *WORDS,
    "Total",
    "Summe",
    "1,2,3",
    "1e99",
    "(",
    "1/2/26",
    "31.12.2026 13:00 PM",
    "NaN",
    '="1"',
]
_CELLS += [1e300, 0.1 + 0.2, True, "9" * 21, "0." + "0" * 30 + "1", "99999-01-01", "1 Oct 2026"]


def ledgers(chance, folder):
    """Amounts are read as they were meant, or refused. A damaged file gives no traceback."""
    marks = chance.choice((".,", ",.", ". ", ".'", ",\u202f"))
    amounts = [Decimal(chance.randint(1, 10 ** chance.randint(1, 12))).scaleb(-chance.randint(0, 6)) * sign for sign in (1, -1, 1)]  # fmt: skip
    rows = [["Reference", "Amount", "Date"]]
    rows += [
        [f"r{n}", _written(chance, amount, marks), "2026-10-13"] for n, amount in enumerate(amounts)
    ]
    roll = chance.random()
    if roll < 0.3:
        rows = of_lines(chance, rows, lambda row: [chance.choice((cell, cell, *chance.choices(_CELLS))) for cell in row])  # fmt: skip
    data = _ledger_file(chance, rows)
    if 0.3 <= roll < 0.5 and data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as book:
            members = [(name, book.read(name)) for name in book.namelist()]
        data = forms.zipped(
            *((n, of_bytes(chance, d) if chance.random() < 0.2 else d) for n, d in members)
        )
    elif 0.3 <= roll < 0.7:
        data = of_bytes(chance, data)
    (folder / "ledger").write_bytes(data)
    database, layout = _database(folder)[0], ledger.Layout("Reference", "Amount")
    database.connection.execute("DROP TABLE IF EXISTS cells; DROP TABLE IF EXISTS ledger")
    if _refused(ledger.load, database, str(folder / "ledger"), layout, dated=True) and roll >= 0.7:
        assert [row["amount"] for row in database.rows("FROM ledger ORDER BY line")] == amounts, (
            rows
        )
