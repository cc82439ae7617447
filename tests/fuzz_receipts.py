"""Fuzz the formats: with changes that nobody signed, and with some that the issuer's key did."""

import json
from contextlib import suppress
from functools import cache
from hashlib import sha256

import agent_issuer
import chained_issuers
import msgspec
import rfc8785
from mutations import of_bytes, of_json, of_lines, of_record, spelt
from tokens import FIXTURES, Signer, b64, lines_of, unb64

import receipt_audit
from receipt_audit.core.examine import examine
from receipt_audit.core.record import CHATTER, Record
from receipt_audit.crypto import jws
from receipt_audit.storage.facts import Writer
from receipt_audit.verification import read_records, reports

from support import DEMO

SIGNER = Signer()
#: What a table shows as a receipt's own words.
_SIGNED_VALUES = ("agent", "tool", "amount", "asset", "decision", "payment_reference")


def judged(records, trust):
    """Return the facts and their reports. Each record must have a fact, and each must fit a table."""
    facts = examine(records, trust.policy)
    assert sum(fact.slot == 0 for fact in facts) == len(records)
    found, others = reports(facts, [], trust)
    msgspec.json.encode([found, [verdict for _, verdict in others]])
    Writer("", trust.policy.formats).add(facts, [""] * len(facts), 1 << 30)
    assert all(0 <= (link.sequence or 0) < 2**63 for fact in facts for link in fact.links)
    return facts, found


def valid_in(records, trust):
    """What each valid receipt is shown to say."""
    facts, found = judged(records, trust)
    receipts = [
        f
        for f in facts
        if f.case.kind != CHATTER and not trust.policy.formats.is_evidence(f.case.kind)
    ]
    return {
        (fact.signed_sha256, fact.id, *map(fact.values.get, _SIGNED_VALUES))
        for fact, report in zip(receipts, found, strict=True)
        if report.integrity == "valid"
    }


@cache
def frozen(folder):
    """Return a fixture's trust, its records as text and as JSON, and what is valid among them."""
    keys = [path for path in sorted(folder.iterdir()) if path.suffix != ".jsonl"]
    paths = sorted(folder.glob("*.jsonl"))
    if folder == DEMO:
        keys, paths = [DEMO / "policy.toml"], [DEMO / "archive"]
    trust, records = receipt_audit.load_trust(*keys), list(read_records(map(str, paths)))
    # A change could mend one of the demo's tampered receipts, which would then be valid anew.
    records = [
        r for r in records if all(v.integrity == "valid" for v in receipt_audit.verify(r, trust))
    ]
    texts = [record.data for record in records]
    values = [json.loads(text) for text in texts if text.endswith(b"}")]
    return trust, texts, values, valid_in(records, trust)


def tampered(chance, folder):
    trust, texts, values, genuine = frozen(folder)
    start = chance.randrange(len(texts))
    lines = of_lines(
        chance, texts[max(start - 3, 0) : start + 3], lambda t: of_record(chance, t, values)
    )
    assert valid_in(list(map(Record, lines)), trust) <= genuine, lines


def _bent(chance, value, others=()):
    """Change an object in place, so that its issuer signs and chains what it became."""
    if isinstance(changed := of_json(chance, value, others), dict):
        value.clear()
        value.update(changed)
    return value


#: A test issuer fails on some of what it is made to sign. What it issued until then is audited.
_unsignable = suppress(ValueError, TypeError, LookupError, AttributeError)


def agent_receipts(chance):
    agent, body, lines = agent_issuer.Agent(), {"a": "b"}, []
    hashed = agent_issuer.digest(body)
    steps = [
        lambda: agent.act({"parameters_hash": hashed, "idempotency_key": "k"}, {"response_hash": hashed}),
        lambda: agent.act(outcome={"reversal_of": agent.receipts[0]["id"]}),
        lambda: agent.act(delegation={"parent_chain_id": "chain", "parent_receipt_id": agent.receipts[0]["id"], "delegator": {"id": agent.issuer}}),
        lambda: agent.rotate(agent_issuer.Key("next")),
        agent.close,
    ]  # fmt: skip
    with _unsignable:
        for step in [steps[0], *chance.choices(steps, k=3)]:
            key, receipt = agent.key, step()
            if chance.random() < 0.35:
                proof = receipt.pop("proof")
                receipt["proof"] = proof | {"proofValue": key.sign(_bent(chance, receipt, lines))}
            lines.append(receipt)
            named = {"receipt_id": receipt["id"], "body": body}
            lines.append(chance.choice([named | {"evidence": "parameters"}, named | {"evidence": "output"}, agent.checkpoint()]))  # fmt: skip
        head = _bent(chance, agent.checkpoint()["payload"])
        signed = {n: head[n] for n in ("chain_id", "sequence", "receipt_hash", "timestamp")}
        lines.append(head | {"signature": agent.key.sign(signed)})
    return lines


def acta(chance):
    gateway, others = chained_issuers.Gateway(), frozen(FIXTURES / "acta" / "draft")[2]
    root, disclosures = chained_issuers.committed({"a": 1, "b": "two", "c": [3]})
    with _unsignable:
        for _ in range(3):
            flat = chance.random() < 0.3
            receipt = gateway.decide_flat() if flat else gateway.decide(committed_fields_root=root)
            if chance.random() < 0.5 and flat:
                del receipt["signature"]
                signed = rfc8785.dumps(_bent(chance, receipt, others))
                receipt["signature"] = gateway.key.sign(signed).hex()
            elif chance.random() < 0.5 and not flat:
                receipt |= gateway.envelope(_bent(chance, receipt["payload"], others))
            if chance.random() < 0.2:
                gateway.fail_to_sign()
        head = {"terminal_hash": gateway.link()["previousReceiptHash"], "count": 3}
        head |= {"type": "x:chain-commitment", "issued_at": chained_issuers.second(9)}
        gateway.lines.append(gateway.envelope(_bent(chance, head)))
    return [*gateway.lines, *disclosures]


def pipelock(chance):
    proxy, go, endorsements = chained_issuers.Proxy(), chained_issuers.go, []

    def rotate():
        endorsements.append(proxy.rotate("next"))
        return proxy.open()

    steps = [proxy.act, proxy.decide, proxy.decide, proxy.close, proxy.open, proxy.seal, rotate]
    with _unsignable:
        for step in [proxy.open, *chance.choices(steps, k=4), proxy.seal]:
            receipt, roll = step() or {}, chance.random()
            if roll < 0.3 and "action_record" in receipt:
                signed = sha256(go(_bent(chance, receipt["action_record"], proxy.lines))).digest()
                receipt["signature"] = f"ed25519:{proxy.key.sign(signed).hex()}"
                proxy.head = sha256(go(receipt)).hexdigest()
            elif roll < 0.3 and receipt:
                seal = receipt["signature"]
                _bent(chance, receipt, proxy.lines)["signature"] = dict.fromkeys(seal, "")
                signature = proxy.key.sign(rfc8785.dumps(receipt)).hex()
                receipt["signature"] = seal | {"signature": f"ed25519:{signature}"}
                proxy.evidence_head = sha256(rfc8785.dumps(receipt)).hexdigest()
            elif roll < 0.4:
                _bent(chance, proxy.lines[-1], proxy.lines)
            chained_issuers.rehash(proxy.lines[-1])
    return [*proxy.lines, *endorsements]


@cache
def _claims(name):
    """The header and payload of each token in a fixture."""
    values = lines_of(FIXTURES / name / "receipts.jsonl")
    texts = [
        v if isinstance(v, str) else v.get("receipt_jws") or v.get("signature") for v in values
    ]
    parts = [text.split(".")[:2] for text in texts if text and "." in text]
    return [[json.loads(unb64(part)) for part in token] for token in parts]


def _token(chance, header, payload, others=()):
    header = header | {"alg": SIGNER.alg, "kid": SIGNER.kid}
    _bent(chance, header if chance.random() < 0.15 else (payload := dict(payload)), others)
    return SIGNER.token(
        spelt(payload),
        **{
            n: v
            for n, v in json.loads(spelt(header).replace(b"\\ud800", b"")).items()
            if n not in ("self", "payload")
        },
    ).decode()


def x402(chance):
    known = _claims("x402")
    tokens = [_token(chance, *claims, known) for claims in chance.choices(known, k=3)]
    return [chance.choice(({"format": "jws", "signature": t}, t)) for t in tokens]


def peac(chance):
    def hashed(data):
        return f"sha256:{sha256(data).hexdigest()}"

    known, rules = _claims("peac"), {"allow": True}
    header, claims = chance.choice(known)
    links = {"org.peacprotocol/correlation": {"parent_jti": "a", "depends_on": ["a"]}}
    claims = claims | {"policy": {"digest": hashed(spelt(rules))}, "representation": {"content_hash": hashed(b"x")}}  # fmt: skip
    claims["extensions"] = claims["extensions"] | links
    old = {
        "iss": "https://a.example",
        "iat": 1,
        "rid": "a",
        "amt": 1,
        "payment": {"reference": "p"},
    }
    tokens = [
        _token(chance, header, claims, known),
        _token(chance, {"typ": "peac-receipt/0.1"}, old),
    ]
    manifest = {"receipts": [{"receipt_hash": hashed(t.encode())} for t in tokens], "version": "peac-bundle/0.1"}  # fmt: skip
    with _unsignable:
        manifest["content_hash"] = hashed(rfc8785.dumps(_bent(chance, manifest)))
    seal = SIGNER.token(
        {"content_hash": str(manifest.get("content_hash"))[:71].encode(errors="replace").decode()},
        typ="peac-receipt/0.1",
    )
    return [
        {"receipt_jws": tokens[0], "receipt_ref": hashed(tokens[0].encode())}, tokens[1], manifest, seal,
        {"receipt_ref": hashed(tokens[1].encode())}, {"evidence": "policy", "body": rules},
        {"evidence": "content", "receipt_id": claims["jti"], "text": "x"}, SIGNER.jwks(),
    ]  # fmt: skip


#: Each format's issuer, and its folders under `fixtures/formats`.
ISSUERS = {
    "agent-receipt": (agent_receipts, ["agent-receipt"]),
    "acta": (
        acta,
        [f"acta/{path.name}" for path in sorted((FIXTURES / "acta").iterdir())],
    ),
    "pipelock": (pipelock, ["pipelock"]),
    "x402": (x402, ["x402"]),
    "peac": (peac, ["peac"]),
}


@cache
def issuers_trust(folder):
    documents = [SIGNER.jwks(), agent_issuer.FIRST.jwk, chained_issuers.Gateway().keys()]
    texts = [*map(json.dumps, documents), chained_issuers.Proxy().key.public]
    for number, text in enumerate(texts):
        (folder / f"issuer-{number}").write_text(text)
    return receipt_audit.load_trust(*(folder / f"issuer-{n}" for n in range(len(texts))))


def signed_lines(name, chance):
    lines = ISSUERS[name][0](chance) or [None]
    if chance.random() < 0.5:
        lines = of_lines(chance, lines, lambda v: v if isinstance(v, bytes) else of_json(chance, v))
    return list(map(spelt, lines))


def of_format(name, chance, folder):
    if chance.random() < 0.4:
        tampered(chance, FIXTURES / chance.choice(ISSUERS[name][1]))
    else:
        judged(list(map(Record, signed_lines(name, chance))), issuers_trust(folder))


def first_formats(chance, _):
    tampered(chance, DEMO)


def tokens(chance, _):
    """A token has one spelling, so no other text may give the same message and signature."""
    token = SIGNER.peac()
    parts = [unb64(part) for part in token.decode().split(".")]
    parts[at] = of_bytes(chance, parts[at := chance.randrange(3)])
    text = chance.choice((of_bytes(chance, token).decode("latin-1"), ".".join(map(b64, parts))))
    jws.header_of(text), jws.payload_of(text)
    with suppress(ValueError):
        parsed, original = jws.parse(text), jws.parse(token.decode())
        same = (parsed.message, parsed.signature) == (original.message, original.signature)
        assert not same or text == token.decode(), text
