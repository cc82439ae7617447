"""The chain of action receipts: its start, its runs from open to close, and its changes of key."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from receipt_audit.core.facts import Fact, Link
from receipt_audit.core.format import ChainKind
from receipt_audit.core.joins import Answer, Context, Join, Party
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import label
from receipt_audit.formats.pipelock.codes import NAME, SESSION, PipelockCode
from receipt_audit.formats.pipelock.go_json import count
from receipt_audit.schemas.codes import CHAIN
from receipt_audit.schemas.findings import Finding, Findings

GENESIS, _BOUND = "genesis", "g1:"
_PAYLOADS = {"session_open": "open", "heartbeat": "heartbeat", "session_close": "close"}
_GENESIS_LABEL = b"pipelock.receipt.session_open.v1"
_GENESIS_ITEMS = (
    "run_nonce", "open_nonce", "recorder_session", "policy_hash", "signer_key_epoch",
    "heartbeat_seconds", "genesis_anchor_head", "genesis_anchor_log", "posture_capsule_sha256",
    "containment_nonce", "contained_uid",
)  # fmt: skip
#: Enough of a key to tell one signer of a chain from the next.
_KEY_CHARS = 32


def place(fact: Fact, record: Json, signer: str, own_hash: str) -> list[Finding]:
    """Give a receipt its link, and return what it says against its own place."""
    link, sequence = label(record.get("chain_prev_hash")), count(record, "chain_seq")
    if link is None or sequence is None:
        return []
    starts = link == GENESIS or link.startswith(_BOUND)
    run, transition = label(record.get("run_nonce")), record.get("key_transition")
    notes: dict[str, str | int | None] = {"key": signer[:_KEY_CHARS], "run": run}
    flaws, kind, prior_sequence = [], None, sequence - 1 if sequence else None

    if transition is not None:
        transition = transition if type(transition) is dict else {}
        prior_sequence = count(transition, "prior_chain_seq")
        notes["prior_key"] = str(transition.get("prior_signer_key"))[:_KEY_CHARS]
        notes["prior_sequence"] = prior_sequence
        if starts or sequence or transition.get("prior_chain_hash") != link:
            flaws.append(
                "A key transition must have sequence 0, and name the tail that it links to."
            )
    if (control := record.get("session_control")) is not None:
        kind, payload = _payload(control)
        flaws += _control(kind, payload, record, link, sequence, prior_sequence)
        fact.values["run"] = run
        fact.values["run_role"] = f"{kind} {label(payload.get('open_nonce'))}"
    if starts and kind != "open" and (run or link != GENESIS):
        flaws.append("Only a session open may start a run or a bound chain.")

    fact.links = (
        Link(
            NAME,
            None if starts else link,
            {"receipt": own_hash},
            sequence=sequence,
            restarts=transition is not None,
            end="closed" if kind == "close" else None,
            # A release that knows no runs may also go on with a closed chain.
            reopens=kind == "open" or run is None,
            notes=notes,
        ),
    )
    return [PipelockCode.SESSION_BROKEN(flaw, check=SESSION) for flaw in flaws]


def _payload(control: Any) -> tuple[str | None, Json]:
    if type(control) is not dict:
        return None, {}
    kind = _PAYLOADS.get(str(control.get("kind")))
    present = [name for name in _PAYLOADS.values() if control.get(name) is not None]
    return (
        (kind, control[kind]) if present == [kind] and type(control[kind]) is dict else (None, {})
    )


def _control(
    kind: str | None, payload: Json, record: Json, link: str, sequence: int, prior: int | None
) -> Iterator[str]:
    if kind is None:
        yield "session_control must have a known kind, and that kind's payload alone."
        return
    if not (label(record.get("run_nonce")) and label(payload.get("open_nonce"))):
        yield f"The {kind} lacks a nonce."
    expected: dict[str, Any] = {"run_nonce": record.get("run_nonce")}
    if kind == "heartbeat":
        expected |= {"chain_head": link, "chain_seq_head": sequence - 1}
    elif kind == "close":
        expected |= {"root_hash": link, "final_seq": sequence, "receipt_count": sequence + 1}
    elif link == GENESIS or link.startswith(_BOUND):
        if link != _genesis(payload):
            yield "The open's link is not the hash of its own members."
        expected |= {"genesis_hash": link, "prior_chain_head": "", "prior_chain_seq": 0}
    else:
        expected |= {"genesis_hash": "", "prior_chain_head": link, "prior_chain_seq": prior}
    if kind == "open":
        expected["chain_open_seq"] = sequence
    for name, value in expected.items():
        if (payload.get(name) or None) != (value or None):
            yield f"The {kind}'s {name} does not agree with the receipt's own place."


def _genesis(opening: Json) -> str:
    items = [_GENESIS_LABEL]
    for name in _GENESIS_ITEMS:
        if name == "heartbeat_seconds":
            items.append((count(opening, name) or 0).to_bytes(8))
        else:
            items.append(str(opening.get(name) or "").encode())
    return _BOUND + sha256(b"".join(len(item).to_bytes(8) + item for item in items)).hexdigest()


def _follows(before: Link, link: Link, _: str) -> Findings:
    findings: Findings = ()
    notes, earlier = link.notes, before.notes
    if link.restarts:
        if (notes["prior_key"], notes["prior_sequence"]) != (earlier["key"], before.sequence):
            detail = "Its key transition names another key or sequence than the tail has."
            findings += (PipelockCode.SIGNER_CHANGED(detail),)
    elif notes["key"] != earlier["key"]:
        findings += (PipelockCode.SIGNER_CHANGED(),)
    if not link.reopens and notes["run"] != earlier["run"]:
        detail = "It belongs to another run than the receipt before it, and opens none."
        findings += (PipelockCode.SESSION_BROKEN(detail, check=CHAIN),)
    return findings


def _one_open(parties: list[Party], _: Context) -> Iterator[Answer]:
    """A run nonce is opened once, and the run's heartbeats and close repeat that open's nonce."""
    roles = [(p, (p.value or "").partition(" ")) for p in parties if p.integrity == "valid"]
    opens = {party.digest: nonce for party, (kind, _space, nonce) in roles if kind == "open"}
    nonces = set(opens.values())
    for party, (kind, _space, nonce) in roles:
        if kind == "open" and len(opens) > 1:
            detail = "Another session open has the same run nonce."
        elif opens and nonce not in nonces:
            detail = "Its open_nonce is not that of its run's open."
        else:
            continue
        yield Answer(party.ref, (PipelockCode.SESSION_BROKEN(detail),))


ACTION_CHAIN = ChainKind(NAME, first=0, follows=_follows)
RUNS = Join("pipelock runs", "run", (NAME,), (), (_one_open,), value="run_role")
