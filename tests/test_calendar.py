"""Every format day by day: issuers pause and rotate, and a daily purge takes the oldest files."""

import random
from datetime import UTC, datetime, timedelta

import chained_issuers
import pytest
from agent_issuer import FIRST, Agent, Key, digest
from chained_issuers import Gateway, Proxy, committed
from tokens import Signer

from receipt_audit.transforms import gather

import issuer as make
from issuer import write_policy
from support import GATEWAY, KEY

KEPT_DAYS, SELLER = 3, Signer()


class Issuers:
    """Each method returns what one issuer writes on a day that it works."""

    def __init__(self, seed):
        self.random, self.now = random.Random(seed), datetime.now(UTC)
        self.agent, self.proxy, self.gateway = Agent(), Proxy(), Gateway()
        self.running = False
        self.parent, self.step, self.idle = None, None, []

    def day(self, name):
        every = (self.agents, self.pipelock, self.acta, self.peac, self.x402, self.gsr, self.oati)
        # No pause lasts so long that a whole chain expires.
        self.idle = [i for i in every if i not in self.idle and self.random.random() < 0.4]
        return [record for issue in every if issue not in self.idle for record in issue(name)]

    def agents(self, name):
        self.agent.at = self.now
        rotated = [self.agent.rotate(Key(name))] if self.random.random() < 0.4 else []
        receipt = self.agent.act({"parameters_hash": digest({})})
        parameters = {"evidence": "parameters", "receipt_id": receipt["id"], "body": {}}
        return [*rotated, receipt, parameters, self.agent.checkpoint()]

    def pipelock(self, name):
        proxy, written = self.proxy, len(self.proxy.lines)
        endorsed = [proxy.rotate(name)] if written and self.random.random() < 0.4 else []
        if endorsed or not self.running:
            proxy.open()
        proxy.act(name, "intent"), proxy.record("decision", {"verdict": "allow"})
        proxy.act(name, "outcome")
        if not (running := self.random.random() < 0.5):
            proxy.close(), proxy.seal()
        self.running = running
        return endorsed + proxy.lines[written:]

    def acta(self, name):
        root, disclosures = committed({"day": name, "scope": "eu"})
        return [self.gateway.decide(committed_fields_root=root), *disclosures]

    def peac(self, name):
        links = {"extensions": {"org.peacprotocol/correlation": {"parent_jti": self.parent}}}
        links, self.parent = links if self.parent else {}, name
        return [SELLER.peac(name, iat=int(self.now.timestamp()), **links)]

    def x402(self, _):
        at = int(self.now.timestamp())
        resource = {"version": 1, "network": "eip155:8453", "resourceUrl": "https://a.example/data"}
        terms = {"scheme": "exact", "asset": "0x1", "payTo": "0x2", "amount": "1"}
        return [SELLER.token(resource | terms | {"validUntil": at + 300}), SELLER.x402(issuedAt=at)]

    def gsr(self, name):
        at, steps = f"{self.now:%Y-%m-%dT%H:%M:%S}.000Z", make.leaves(name, [self.step or name])
        self.step = name
        return [KEY.gsr(name, at), make.output_evidence(name), KEY.acr(name, steps, at=at), steps]

    def oati(self, name):
        at = f"{self.now:%Y-%m-%dT%H:%M:%S}Z"
        return [GATEWAY.receipt(name, at), *GATEWAY.sources(name, at)]


@pytest.fixture
def issuers(request, store, monkeypatch):
    issuers = Issuers(request.param)

    class Evening(datetime):
        @classmethod
        def now(cls, tz=None):
            return issuers.now + timedelta(hours=1)

    monkeypatch.setattr(gather, "datetime", Evening)
    monkeypatch.setattr(chained_issuers, "second", lambda n: f"{issuers.now + timedelta(seconds=n):%Y-%m-%dT%H:%M:%S}Z")  # fmt: skip
    keys = {
        "agents": ({"keys": [FIRST.jwk]}, {"formats": ["agent-receipt"]}),
        "seller": (SELLER.jwks(), {"formats": ["peac", "x402"]}),
        "proxy": ({"keys": [{"keyid": "p", "alg": "ed25519", "public_key": Proxy().key.public}]}, {}),
        "gateway": (Gateway().keys(), {}),
        "stratalize": (KEY.keys(), {"output_hash": "jcs", "acr_tree": "bytes-duplicate"}),
        "oati": (GATEWAY.bundle(), {}),
    }  # fmt: skip
    store.policy = write_policy(store.folder / "trust", keys, retention_days=KEPT_DAYS)
    return issuers


@pytest.mark.parametrize("issuers", [0], indirect=True)
def test_honest_days_raise_no_alarm(store, issuers):
    for day in range(10):
        issuers.now += timedelta(days=1)
        store.put(f"{day}.jsonl", *issuers.day(str(day)))
        (store.archive / f"{day - KEPT_DAYS}.jsonl").unlink(missing_ok=True)
        if day >= 2:
            store.run()
            assert store.exceptions() == [], day
