"""The chained and tokenised formats over several nights: an honest purge, and a writer with no key."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path
from zipfile import ZipFile

import chained_issuers
import pytest
from agent_issuer import FIRST, Agent, Key, digest
from chained_issuers import Gateway, Proxy, committed
from tokens import Signer

from receipt_audit.transforms import gather

import issuer as make
from issuer import edited, write_policy
from support import CALCULATOR, GATEWAY, KEY, Store, cli

NOW = datetime.now(UTC)
OLD, YOUNG = NOW - timedelta(days=60), NOW - timedelta(days=2)
SELLER = Signer()
MONTH = {"retention_days": 30}


class Mixed(Store):
    def trusting(self, **rules):
        directory = {
            "keys": [{"keyid": "proxy", "alg": "ed25519", "public_key": Proxy().key.public}]
        }
        issuers = {
            "agents": ({"keys": [FIRST.jwk]}, {"formats": ["agent-receipt"], **rules.pop("agents", {})}),
            "seller": (SELLER.jwks(), {"formats": ["peac", "x402"]}),
            "proxy": (directory, {}),
            "gateway": (Gateway().keys(), {}),
        }  # fmt: skip
        self.policy = write_policy(self.folder / "trust", issuers, **rules)
        return self

    def night(self, **files):
        """Write some files, delete those given as None, and return the codes that are then open."""
        for name, records in files.items():
            path = self.put(f"{name}.jsonl", *(records or ()))
            if records is None:
                path.unlink()
        self.run()
        return sorted(code for _, code in self.exceptions())

    def reperformed(self, *ids):
        package = self.folder / "package.zip"
        cli("export", self.out, *(p for i in ids for p in ("--id", i)), "--to", package, expect=0)
        return cli("reperform", package, expect=0).stdout


@pytest.fixture
def mixed(tmp_path):
    return Mixed(tmp_path)


@pytest.fixture
def issuing_at(monkeypatch):
    """Set the time of what the proxy and the gateway issue next."""

    def at(time):
        def second(count):
            return f"{time + timedelta(seconds=count):%Y-%m-%dT%H:%M:%S}Z"

        monkeypatch.setattr(chained_issuers, "second", second)

    return at


def offer(**changed):
    resource = {"version": 1, "network": "eip155:8453", "resourceUrl": "https://a.example/data"}
    terms = {"scheme": "exact", "asset": "0x1", "payTo": "0x2", "amount": "1"}
    return SELLER.token(resource | terms | changed)


def sha(text):
    return f"sha256:{sha256(text.encode()).hexdigest()}"


def test_the_right_evidence_mends_a_mismatch_and_nothing_else_does(mixed):
    receipt = Agent().act({"parameters_hash": digest([1])})
    commits = {"policy": {"digest": sha("1")}, "representation": {"content_hash": sha("text")}}
    parameters = {"evidence": "parameters", "receipt_id": receipt["id"], "body": [1]}
    policy = {"evidence": "policy", "receipt_id": "r1", "body": 1}
    content = {"evidence": "content", "receipt_id": "r1", "text": "text"}
    both = ["ACTION_HASH_MISMATCH", "PREIMAGE_MISMATCH"]
    wrong = [parameters | {"body": [2]}, content | {"text": "other"}]
    assert mixed.night(a=[receipt, SELLER.peac(**commits)], e=wrong) == both
    assert mixed.night(e=[policy]) == both
    assert mixed.night(e=[policy, content, parameters]) == []


def test_a_restored_recorder_log_is_quiet_again(mixed):
    lines = chained_issuers.whole_log().lines
    assert mixed.night(log=lines) == []
    assert "CHAIN_GAP" in mixed.night(log=[*lines[:1], {}, *lines[2:]])
    assert mixed.night(log=lines) == []


def test_a_planted_line_leaves_no_alarm_behind(mixed):
    lines = chained_issuers.whole_log().lines
    planted = chained_issuers.rehash(lines[1] | {"seq": 40, "prev_hash": "0" * 64})
    assert mixed.night(log=lines) == []
    assert mixed.night(more=[planted]) == ["CHAIN_GAP"]
    assert mixed.night(more=None) == []


def test_each_loss_of_like_evidence_is_news(mixed):
    agent = Agent()
    receipts = [agent.act({"parameters_hash": digest({})}) for _ in range(2)]
    evidence = [{"evidence": "parameters", "receipt_id": r["id"], "body": {}} for r in receipts]
    for lost in range(3):
        assert mixed.night(a=receipts, e=evidence[lost:]) == ["EVIDENCE_GONE"] * lost
        assert mixed.last.exceptions["new"] == min(lost, 1)


def test_a_passing_forgery_does_not_excuse_orphaned_evidence(store):
    store.trusting(top=MONTH).put("a.jsonl", KEY.gsr("a"), GATEWAY.sources("r")[0])
    forgery = store.put("b.jsonl", edited(GATEWAY.receipt("r"), "/outcome", "failed"))
    store.run()
    forgery.unlink()
    store.run()
    assert [code for _, code in store.exceptions()] == ["EVIDENCE_ORPHANED"]


def test_a_rebuilt_history_keeps_the_dates_of_an_adopted_key(mixed):
    agent = Agent()
    mixed.night(a=[agent.rotate(Key("next")), agent.act()])
    seen = mixed.column("first_seen_at")
    for part in Path(mixed.last.run_dir, "history").iterdir():
        part.unlink()
    assert (mixed.night(), mixed.column("first_seen_at")) == (["RUN_DAMAGED"], seen)


def test_a_disclosure_that_names_no_receipt_is_owed(mixed):
    root, disclosures = committed({"tool": "pay", "scope": "eu"})
    assert mixed.night(a=[Gateway().decide(committed_fields_root=root)], e=disclosures) == []
    assert mixed.night(e=disclosures[1:]) == ["EVIDENCE_GONE"]


def old_and_young(issuing_at):
    """Return what a purge takes, and what it leaves behind that names or needs those records."""
    agent, proxy = Agent(at=OLD), Proxy()
    issuing_at(OLD)
    proxy.open(), proxy.act()
    first = agent.act({"parameters_hash": digest([1])})
    lapsed = offer(validUntil=int(OLD.timestamp()))
    old = [first, *proxy.lines, lapsed, SELLER.peac("parent", iat=int(OLD.timestamp()))]
    agent.at = YOUNG
    issuing_at(YOUNG)
    proxy.act(), proxy.act()
    links = {"org.peacprotocol/correlation": {"parent_jti": "parent"}}
    return old, [
        *agent.acts(2),
        *proxy.lines[2:],
        {"evidence": "parameters", "receipt_id": first["id"], "body": [1]},
        SELLER.x402(issuedAt=int(YOUNG.timestamp())),
        SELLER.peac("child", iat=int(YOUNG.timestamp()), extensions=links),
    ]


def test_a_purge_under_retention_is_quiet_in_every_format(mixed, issuing_at):
    old, young = old_and_young(issuing_at)
    assert mixed.trusting(**MONTH).night(old=old, young=young) == []
    assert mixed.night(old=None) == mixed.night() == []


def test_a_period_that_is_stated_later_covers_all_that_the_purge_left(mixed, issuing_at):
    old, young = old_and_young(issuing_at)
    mixed.night(old=old, young=young)
    assert {"CHAIN_GAP", "PARENT_NOT_FOUND", "EVIDENCE_ORPHANED"} < set(mixed.night(old=None))
    assert mixed.trusting(**MONTH).night() == []


def test_retention_does_not_excuse_what_was_never_there(mixed, issuing_at):
    (_, young), lost = old_and_young(issuing_at), Agent("lost", at=YOUNG)
    lost.act(), young.append(lost.checkpoint())
    absent = {"CHAIN_GAP", "CHAIN_START_MISSING", "CHAIN_TRUNCATED"}
    absent |= {"EVIDENCE_ORPHANED", "PARENT_NOT_FOUND"}
    assert set(mixed.trusting(**MONTH).night(young=young)) == absent
    assert set(mixed.night(copy=young)) == set(mixed.night()) == absent


def test_retention_does_not_excuse_a_young_unsigned_line(mixed, issuing_at):
    issuing_at(YOUNG)
    gateway, proxy = Gateway(), Proxy()
    gateway.decide(), gateway.fail_to_sign()
    gateway.lines[-1]["at"] = chained_issuers.second(1)
    gateway.decide()
    proxy.act(), proxy.record("decision", {"verdict": "block"}), proxy.act()
    assert mixed.trusting(**MONTH).night(acta=gateway.lines, log=proxy.lines) == []
    assert mixed.night(acta=gateway.lines[::2], log=proxy.lines[::2]) == [
        "CHAIN_GAP",
        "EVIDENCE_GONE",
    ]


def test_an_adopted_key_outlasts_its_handover_and_is_still_judged(mixed, issuing_at):
    agent, proxy = Agent(at=OLD), Proxy()
    issuing_at(OLD)
    old = [agent.rotate(Key("second")), agent.rotate(Key("third"))]
    for name in ("second", "third"):
        old += [proxy.act(), proxy.rotate(name)]
    old.append(proxy.act())
    agent.at = YOUNG
    issuing_at(YOUNG)
    young = [*agent.acts(2), proxy.act("kept"), proxy.act()]
    assert mixed.trusting(**MONTH).night(old=old, young=young) == []
    assert mixed.night(old=None) == mixed.night(later=[agent.act(), proxy.act()]) == []
    assert "has left the store" in mixed.reperformed(young[0]["id"], "kept")
    cli("reperform", mixed.folder / "package.zip", "--trust", mixed.policy, expect=3)

    elsewhere = [Agent("other", Key("third")).act(), Proxy("third").act()]
    assert mixed.night(elsewhere=elsewhere) == ["KEY_UNKNOWN", "SIGNATURE_UNMATCHED"]
    stolen = {"key_history": [{"key_id": FIRST.id, "compromised_at": OLD.isoformat()}]}
    assert set(mixed.trusting(agents=stolen, **MONTH).night(elsewhere=None)) == {"KEY_COMPROMISED"}
    assert list(mixed.column("integrity").values()).count("invalid") == 3


def test_checkpoints_under_an_endorsed_key_outlast_its_first_receipt(mixed, issuing_at):
    proxy = Proxy()
    issuing_at(OLD)
    proxy.open()
    endorsement = proxy.rotate("next")
    proxy.open()
    issuing_at(YOUNG)
    proxy.act(), proxy.close(), proxy.seal()
    old = [endorsement, *proxy.lines[:2]]
    assert mixed.trusting(**MONTH).night(old=old, young=proxy.lines[2:]) == []
    assert mixed.night(old=None) == []


@pytest.mark.parametrize("glob", ["by-*", "by-agent/*/*.jsonl", "raw"])
def test_an_excluded_way_to_a_folder_does_not_hide_the_other(store, glob):
    store.put("a.jsonl", KEY.gsr("a"))
    store.put("raw/x/b.jsonl", KEY.gsr("b"))
    (store.archive / "by-agent").mkdir()
    (store.archive / "by-agent" / "x").symlink_to("../raw/x")
    assert store.run(exclude=[glob]).valid == 2
    told = cli("verify", store.archive, "--trust", store.policy, "--exclude", glob, "--json").stdout
    assert '"b"' in told


def test_a_broken_signature_under_an_adopted_key_is_a_rewrite(mixed):
    agent = Agent()
    rotation, head = agent.rotate(Key("next")), agent.act()
    assert mixed.night(a=[rotation, head]) == []
    broken = edited(head, "/proof/proofValue", FIRST.sign(""))
    assert "RECEIPT_REWRITTEN" in mixed.night(a=[rotation, broken])
    assert mixed.night(a=[rotation, head]) == []


def test_a_package_holds_the_evidence_that_names_no_receipt(mixed):
    root, disclosures = committed({"tool": "pay", "scope": "eu"})
    others = committed({"tool": "other"})
    decisions = [Gateway().decide(committed_fields_root=r) for r in (root, others[0])]
    offers = [offer(validUntil=n) for n in (1, 2)] + [offer(resourceUrl="https://a.example/else")]
    mixed.night(a=[decisions[0], SELLER.x402(), decisions[1]], e=disclosures + others[1] + offers)
    chosen = [row for row in mixed.table("receipts") if row["position"] < 3]
    assert [row["binding"] for row in chosen] == ["pass", "pass"]
    told = mixed.reperformed(*(row["receipt_id"] for row in chosen))
    assert ("OFFER" in told, "DISCLOSURE" in told) == (False, False)
    names = ZipFile(mixed.folder / "package.zip").namelist()
    assert sum(name.startswith("records/") for name in names) == 5


def test_a_fragment_does_not_bring_the_receipts_of_its_line(mixed):
    whole = make.line(Gateway().decide(tool_name="private"))
    assert mixed.night(a=[whole[:40] + whole]) == ["RECORD_FRAGMENT"]
    (fragment,) = (row for row in mixed.table("receipts") if row["profile"] is None)
    assert "not packed" in mixed.reperformed(fragment["record_id"])
    assert b"private" not in (mixed.folder / "package.zip").read_bytes()


def test_junk_in_a_receipts_place_does_not_let_it_age(store, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=40)

    store.trusting(top=MONTH).put("a.jsonl", KEY.gsr("a"))
    path = store.put("b.jsonl", CALCULATOR.receipt("young", at=f"{YOUNG:%Y-%m-%d}T00:00:00.000Z"))
    store.run()
    path.write_bytes(bytes(range(128, 256)) * 40)
    store.run()
    assert "RECEIPT_UNREAD" in dict(store.exceptions()).values()
    path.unlink()
    monkeypatch.setattr(gather, "datetime", Later)
    for _ in range(2):
        store.run()
        assert [code for _, code in store.exceptions()] == ["RECEIPT_MISSING"]


def test_only_a_witness_shows_that_a_transaction_was_planted(store):
    pending = KEY.gsr("a")
    planted = edited(KEY.gsr("a", tx=f"0x{'1' * 64}"), "/signature", pending["signature"])
    for record, status in ((pending, 0), (planted, 0), (pending, 3)):
        store.put("a.jsonl", record)
        assert store.run().exit_code() == status
    assert store.trusting(witnesses=[make.anchor_witness(pending)]).backfill().exit_code() == 0


def without_the_second_key(store, first, second):
    """Audit under two keys, and then twice under the first alone."""
    for keys, accepted in ((f"{first}\n{second}", None), (first, "withdrawn"), (first, None)):
        (store.folder / "trust" / "keys").write_text(keys)
        store.policy = write_policy(store.folder / "trust", {"own": ({}, {"key_file": "keys"})})
        store.run(accept_policy=accepted)
    return Counter(row["integrity"] for row in store.table("receipts")), {
        c for _, c in store.exceptions()
    }


def test_a_withdrawn_key_counts_only_in_the_chain_that_endorsed_it(store):
    proxy, other = Proxy("proxy"), Proxy("other")
    first = proxy.key.public
    store.put("a.jsonl", proxy.open(), proxy.rotate("next"), proxy.open(), proxy.act())
    other.key = proxy.key
    store.put("b.jsonl", other.open(), other.rotate("third"), other.open(), other.act())
    verdicts, codes = without_the_second_key(store, first, proxy.key.public)
    assert (verdicts, "KEY_UNKNOWN" in codes) == ({"valid": 3, "unknown": 3}, True)


def test_withdrawing_a_key_that_another_chain_adopted_is_no_rewrite(store):
    one, other = Agent("one"), Agent("two", key := Key("next"))
    store.put("a.jsonl", one.rotate(key), one.close(), other.act(), other.close())
    verdicts, codes = without_the_second_key(store, FIRST.pem, key.pem)
    assert (verdicts, "RECEIPT_REWRITTEN" in codes) == ({"valid": 2, "unknown": 2}, False)


def test_a_parent_that_was_never_there_is_missed_once_its_child_is_valid(store):
    links = {"org.peacprotocol/correlation": {"parent_jti": "never-stored"}}
    store.put("a.jsonl", SELLER.peac("child", extensions=links))
    for own in ({"key_history": [{"key_id": "key-1", "retired_at": "2026-01-01"}]}, {}):
        store.policy = write_policy(
            store.folder / "trust", {"seller": (SELLER.jwks(), own)}, **MONTH
        )
        store.run(accept_policy="a wrong date")
    assert store.exceptions() == [("child", "PARENT_NOT_FOUND")]
