"""Compare what the store holds under one id with what earlier runs saw there.

A *version* is one signed content with one set of unsigned members. It is *owed* once it has
verified: from then on its absence is a failure, and so is the quiet end of any failure that was
found on it. What merely stands in for an owed version is not owed, so restoring the original ends
the matter. `docs/history.md` has these rules in a user's words.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from receipt_audit.core import instants
from receipt_audit.core.clock import Clock
from receipt_audit.core.joins import RANK
from receipt_audit.core.memory import NOT_KNOWN, Content, Seen, Sighting, Standing, State, Version
from receipt_audit.schemas.codes import CHAIN, EVIDENCE, MEANINGS, Code, meaning
from receipt_audit.schemas.findings import CLAIMS, Finding
from receipt_audit.trust.policy import Policy

#: Why tonight's run did not read an archive that an earlier one did: the storage failed, its
#: content is now in a form that is not read, or it lies outside the paths or is excluded.
Unread = Literal["failed", "refused", "outside"]

_THERE, _LOST = ("present", "unread"), ("missing", "rewritten")
_LOSS_CODES = {
    ("missing", False): Code.RECEIPT_MISSING,
    ("rewritten", False): Code.RECEIPT_REWRITTEN,
    ("missing", True): Code.EVIDENCE_GONE,
    ("rewritten", True): Code.EVIDENCE_REPLACED,
}
#: These claims are decided by the policy's witnesses alone, so the archive cannot sway them.
_WITNESSED = ("anchor", "outcome")
_ANCHOR = CLAIMS.index("anchor")


class Night(NamedTuple):
    policy: Policy
    clock: Clock
    #: The id and fingerprint of each trusted key.
    keys: Container[tuple[str | None, str | None]]
    unread: Mapping[str, Unread]
    #: Trust got looser tonight, by a recorded decision.
    accepted: bool = False
    #: The fingerprints of the keys that the handovers of earlier runs still vouch for.
    adopted: Container[str | None] = ()


class Change(NamedTuple):
    change: str
    before: str | None
    after: str | None
    reason: str | None = None
    rule: str | None = None


class Raised(NamedTuple):
    finding: Finding
    #: What the exception is known by, unless that is the version's digest.
    subject: str | None = None
    #: Trying again may end it.
    retry: bool = False


@dataclass
class Outcome:
    """What became of one version."""

    version: Version
    changes: list[Change] = field(default_factory=list)
    #: The exceptions that tonight's own findings do not show.
    raised: list[Raised] = field(default_factory=list)
    #: The codes of tonight's own findings that are no exception, as what they miss was owed itself.
    excused: list[str] = field(default_factory=list)
    #: The lines of the completeness count that it adds one to.
    counted: list[str] = field(default_factory=list)
    #: Exceptions that are no longer raised, by subject, with how they ended.
    ended: dict[str, str] = field(default_factory=dict)

    @property
    def kept(self) -> bool:
        """A version that is neither here nor owed is worth remembering only for its date."""
        standing = self.version.standing
        return standing.state != "superseded" or standing.first_seen_at is not None


def first_seen(
    digest: str | None, key: str | None, record: str, versions: Sequence[Version], clock: Clock
) -> tuple[int | None, int | None]:
    """Return when a run first saw this content verify under this key, and the run before that.

    A record that could not be verified when it appeared earns that date once the very same bytes
    verify: the signature that was seen then is the one that verifies now.
    """
    if key is None:
        return None, None
    dates = [(clock.now, clock.looked)]
    for content, standing in versions:
        if content.signed_sha256 != digest:
            continue
        if standing.first_seen_at is not None and standing.key_sha256 == key:
            dates.append((standing.first_seen_at, standing.absent_at))
        elif content.unverified_record == record:
            dates.append((standing.appeared_at, standing.absent_at))
    return min(dates, key=lambda date: date[0])


def compare(
    versions: Sequence[Version], sightings: Sequence[Sighting], night: Night
) -> list[Outcome]:
    """Return an outcome for each version, in order, and then one for each new version."""
    free, found = sorted(sightings, key=_merit), {}
    for number in sorted(range(len(versions)), key=lambda n: not versions[n].standing.owed):
        if fits := [sighting for sighting in free if _follows(versions[number], sighting, night)]:
            key = versions[number].standing.key_sha256
            best = min(fits, key=lambda s: key is not None and s.seen.key_sha256 != key)
            found[number], free = _claim(best, free)
    earlier: list[Version | None] = list(versions)
    while free:
        found[len(earlier)], free = _claim(free[0], free)
        earlier.append(None)

    newcomers = [
        (night.clock.now if old is None else old.standing.appeared_at, found[number][0])
        for number, old in enumerate(earlier)
        if number in found and (old is None or not old.standing.owed)
    ]
    outcomes = {
        number: _absent(old, newcomers, night)
        for number, old in enumerate(versions)
        if number not in found
    }
    lost = [o.version.standing for o in outcomes.values() if o.version.standing.state in _LOST]
    owed = {old.content.signed_sha256 for old in versions if old.standing.owed}
    there = [old for old in versions if old.standing.state in _THERE]
    stayed = any(versions[n].standing.state in _THERE for n in found if n < len(versions))
    replaced = None if stayed else max(there, key=_trust, default=None)
    for number, copies in found.items():
        old = earlier[number]
        outcome = outcomes[number] = _present(old, copies, lost, owed, night)
        if before := old if old is not None and old.standing.state in _THERE else replaced:
            outcome.changes += _moves(before, copies[0], night)
    for number, old in enumerate(earlier):
        outcomes[number].counted += _counted(old, outcomes[number].version, night)
    return [outcomes[number] for number in range(len(earlier))]


def is_closed(standing: Standing) -> bool:
    """Tell whether nothing more can happen to a version, short of its coming back."""
    return standing.state in ("expired", "superseded")


def _merit(sighting: Sighting) -> tuple[object, ...]:
    """Of several copies, the most trusted stands for them, and then the furthest anchored."""
    content, seen, first_seen_at, _ = sighting
    anchored = seen.anchoring + (content.anchor_tx is not None)
    order = (content.archive, content.anchor_tx or "", content.unsigned or "", str(content))
    return -RANK[seen.integrity], not seen.verified, -anchored, first_seen_at or 0, order


def _trust(version: Version) -> int:
    return RANK.get(version.standing.integrity or "", -1)


def _advances(tx: str | None, anchoring: int, to: Sighting) -> bool:
    """Pending may become anchored. A transaction, once named, stays."""
    return tx in (None, to.content.anchor_tx) and anchoring <= to.seen.anchoring


def _is_witnessed_at_last(was: Standing, seen: Seen) -> bool:
    return was.results[_ANCHOR] in ("unknown", "fail") and seen.results[_ANCHOR] == "pass"


def _follows(version: Version, sighting: Sighting, night: Night) -> bool:
    (old, standing), (new, seen, *_) = version, sighting
    if not old.may_be(new):
        return False
    if seen.stale:
        return True
    # The same content under a signature that no longer verifies is not the record that was there,
    # unless it is only the policy that changed.
    vouched = standing.adopted and standing.key_sha256 in night.adopted
    if seen.key_sha256 is None and (
        vouched or (standing.key_id, standing.key_sha256) in night.keys
    ):
        return False
    same_members = old.unsigned in (new.unsigned, NOT_KNOWN)
    # Anyone can write a transaction into a pending receipt, or take one out. Only a witness can
    # tell the two apart, and once one has, the transaction that none confirmed no longer matters.
    settled = _is_witnessed_at_last(standing, seen)
    return same_members and (settled or _advances(old.anchor_tx, standing.anchoring, sighting))


def _claim(best: Sighting, free: list[Sighting]) -> tuple[list[Sighting], list[Sighting]]:
    """Take a sighting with its copies, and return those and the rest.

    A copy from before the anchor, or under a broken signature, is no version of its own. Nor does
    it vouch for the real one when that goes.
    """
    copies, rest = [best], []
    for other in (other for other in free if other is not best):
        content, seen = other.content, other.seen
        if not (
            content.may_be(best.content)
            and content.unsigned == best.content.unsigned
            and seen.key_sha256 in (None, best.seen.key_sha256)
            and _advances(content.anchor_tx, seen.anchoring, best)
        ):
            rest.append(other)
        elif seen.key_sha256 == best.seen.key_sha256 and _advances(
            best.content.anchor_tx, best.seen.anchoring, other
        ):
            copies.append(other)
    return copies, rest


def _present(
    old: Version | None,
    copies: list[Sighting],
    lost: list[Standing],
    owed_contents: set[str | None],
    night: Night,
) -> Outcome:
    (content, seen, first, absent), now = copies[0], night.clock.now
    was = Standing("present", now, now, night.clock.looked) if old is None else old.standing
    if old is not None:
        if seen.stale:
            content = replace(old.content, archive=content.archive)
        elif was.first_seen_at is None and content.unverified_record not in (
            None,
            old.content.unverified_record,
        ):
            was = replace(was, appeared_at=now)  # These bytes were not there before.
        rests = (at for at in (old.content.rests_at, content.rests_at) if at is not None)
        content = replace(content, rests_at=max(rests, default=None))
    if first is not None:
        was = replace(was, first_seen_at=first, absent_at=absent, key_sha256=seen.key_sha256)
        was = replace(was, key_id=seen.key_id, issuer=seen.issuer, adopted=seen.adopted)
    elif was.first_seen_at is None:
        was = replace(was, key_id=seen.key_id, issuer=seen.issuer)

    if night.policy.formats.profiles[content.profile].repeats:
        stands_in = any(loss.since == was.appeared_at for loss in lost)
    else:  # Anyone can copy a receipt and edit what is not signed.
        stands_in = content.signed_sha256 in owed_contents or any(
            _same_issuer(loss.issuer, seen.issuer) for loss in lost
        )
    owed = was.owed or (any(copy.seen.verified for copy in copies) and not stands_in)
    carried, lacks = tuple(_carried(was, seen, night)), {check for _, check in seen.absences}
    if was.owed:  # While a record is not valid, its checks may not be run.
        lacks = lacks.intersection(was.lacks) if seen.integrity == "valid" else set(was.lacks)
    elif seen.integrity != "valid":  # So it has yet to show that it ever had what they look for.
        lacks |= {meant.check.name for meant in MEANINGS.values() if meant.absence} - {CHAIN.name}
    standing = replace(
        was,
        state="present",
        since=was.since if was.state == "present" else now,
        owed=owed,
        anchoring=was.anchoring if seen.stale else seen.anchoring,
        results=seen.results,
        copies=tuple(sorted({copy.content.archive for copy in copies} - {content.archive})),
        failures=seen.failures if owed else (),
        carried=carried,
        lacks=tuple(sorted(lacks)) if owed else (),
    )
    # The rules of chains ask the history themselves, and know more of what may have expired.
    # Evidence that has met no valid receipt may have met a forgery, whose removal is no loss.
    unexcused = (CHAIN.name, EVIDENCE.name if content.rests_at is None else None)
    excused = [
        code
        for code, check in seen.absences
        if check not in unexcused and _is_missed_elsewhere(check, was, night)
    ]
    raised = list(map(_still_open, carried))
    return Outcome(Version(content, standing), raised=raised, excused=excused)


def _is_missed_elsewhere(check: str, was: Standing, night: Night) -> bool:
    """What a check once had was owed in its own right, and under retention it may rightly go."""
    return was.owed and check not in was.lacks and night.policy.rules.retention_days is not None


def _same_issuer(one: str | None, other: str | None) -> bool:
    return one is None or other is None or one == other


def _carried(was: Standing, seen: Seen, night: Night) -> Iterator[Finding]:
    """Yield the earlier failures that tonight's findings neither repeat nor mend."""
    repeated = set(map(_kind, seen.failures))
    for failure in (*was.carried, *was.failures):
        mender = meaning(failure.code).mended_by
        # One code may serve several checks, and mends only its own.
        anywhere = mender is not None and meaning(mender).check != meaning(failure.code).check
        mended = any(
            code == mender
            and (anywhere or check == failure.check)
            and (None in (own, failure.field) or own == failure.field)
            for code, check, own in seen.passes
        )
        # A period that is stated later also covers the gap that an earlier purge left.
        expired = meaning(failure.code).absence and _is_missed_elsewhere(failure.check, was, night)
        # A looser policy may end it, unless its evidence went on the same night.
        accepted = (
            night.accepted
            and failure in was.failures
            and seen.integrity == "valid"
            and (failure.claim in _WITNESSED or failure.claim not in seen.lacking)
        )
        if not (mended or expired or accepted or _kind(failure) in repeated):
            yield failure


def _kind(failure: Finding) -> tuple[str, str, str | None]:
    """What evidence can mend is mended field by field, so one field does not speak for another."""
    return failure.code, failure.check, meaning(failure.code).mended_by and failure.field


def _still_open(failure: Finding) -> Raised:
    detail = f"Found by an earlier run, and neither repaired nor waived. {failure.detail}"
    return Raised(replace(failure, detail=detail))


def _absent(old: Version, newcomers: list[tuple[int, Sighting]], night: Night) -> Outcome:
    (content, was), now = old, night.clock.now
    profile = night.policy.formats.profiles.get(content.profile)
    evidence, repeats = bool(profile and profile.evidence), bool(profile and profile.repeats)
    # What an exception is known by. One content may be served many times, at different times.
    subject = described(content) if repeats else content.signed_sha256 or content.receipt_id
    if is_closed(was):
        return Outcome(old)
    if not was.owed:
        gone = replace(was, state="superseded", since=now, copies=())
        known_by = content.signed_sha256 or content.unverified_record or ""
        mended = any(appeared == now and new.seen.verified for appeared, new in newcomers)
        how = "repaired" if mended else "removed"
        return Outcome(Version(content, gone), ended={known_by: how})

    holders = [night.unread.get(archive) for archive in (content.archive, *was.copies)]
    # What was never read again went when it was first unread. Or junk in its place would let it age.
    hidden = was.state == "unread" and not any(holders)
    since = was.since if was.state in _LOST or hidden else now
    # Where one id is rightly issued again and again, only what came as it went stands in for it.
    stand_ins = [
        sighting
        for appeared, sighting in newcomers
        if (appeared == since if repeats else _same_issuer(was.issuer, sighting.seen.issuer))
    ]
    state: State = "rewritten" if stand_ins else "missing"
    if was.state in _THERE and ("failed" in holders or "refused" in holders):
        state = "unread"
    elif (repeats or not stand_ins) and _past_retention(old, evidence, since, night):
        state = "expired"
    elif was.state in _THERE and not stand_ins and set(holders) == {"outside"}:
        state = "unread"  # While any copy was in these paths, one outside vouches for nothing.
    since = was.since if state == was.state else since if state in _LOST else now
    if state == "expired":
        standing = replace(was, state=state, since=since, owed=False, failures=(), carried=())
        ended = dict.fromkeys((subject, content.signed_sha256 or ""), "expired")
        return Outcome(Version(content, standing), ended=ended)

    carried = (*was.carried, *was.failures)
    standing = replace(was, state=state, since=since, failures=(), carried=carried)
    outcome = Outcome(Version(content, standing), raised=list(map(_still_open, carried)))
    if state == "unread":
        outcome.raised.append(Raised(Code.RECEIPT_UNREAD(), subject, "failed" in holders))
        return outcome
    after = _stand_in(content, stand_ins[0]) if stand_ins else None
    outcome.changes.append(Change(state, described(content), after))
    # With what stands in its place, so that a second rewrite is news again.
    subject = subject if after is None else f"{subject} now {after}"
    outcome.raised.append(Raised(_LOSS_CODES[state, evidence](), subject))
    return outcome


def _past_retention(old: Version, evidence: bool, gone_since: int, night: Night) -> bool:
    """It must have been old enough when it went, or a loss would end by itself in time.

    A claimed time may be unsigned, so age counts from no earlier than the last run that did not
    have the record. Evidence is as young as the newest receipt that can rest on it.
    """
    (content, was), rules = old, night.policy.rules
    days = (rules.evidence_retention_days if evidence else None) or rules.retention_days
    if days is None:
        return False
    dates = [at for at in (content.signed_at, content.rests_at) if at is not None]
    born = min(max(dates or [was.appeared_at]), content.valid_until or 2**63)
    born = max(born, was.absent_at or -(2**63))
    return born <= min(gone_since, night.clock.settled) - days * instants.DAY


def described(content: Content) -> str:
    return dated(content.signed_sha256 or "content with no digest", content.signed_at)


def dated(digest: str, signed_at: int | None) -> str:
    if signed_at is None:
        return digest
    time = instants.to_datetime(signed_at).replace(tzinfo=None)
    return f"{digest} at {time.isoformat(timespec='microseconds')}Z"


def _stand_in(old: Content, sighting: Sighting) -> str:
    new, seen = sighting.content, sighting.seen
    if not old.may_be(new):
        return described(new)
    if seen.key_sha256 is None:
        return f"{described(new)} with a broken signature"
    if old.unsigned not in (new.unsigned, NOT_KNOWN):
        return f"{described(new)} with other unsigned members ({(new.unsigned or 'none')[:16]})"
    state = "anchored" if seen.anchoring else "pending"
    return f"{described(new)} {state}, with the transaction {new.anchor_tx or 'removed'}"


def _moves(old: Version, sighting: Sighting, night: Night) -> Iterator[Change]:
    (content, was), seen = old, sighting.seen
    if night.policy.formats.is_evidence(content.profile):
        return
    for claim, before, after, cause in zip(
        CLAIMS, was.results, seen.results, seen.causes, strict=True
    ):
        if before is not None and before != after:
            yield Change("verdict" if claim == "integrity" else claim, before, after, *cause)
    claimed = (content.anchor_tx, was.anchoring) != (sighting.content.anchor_tx, seen.anchoring)
    known = content.unsigned != NOT_KNOWN and not seen.stale
    if _is_witnessed_at_last(was, seen):
        yield Change("anchored", "claimed" if content.anchor_tx else "pending", "witnessed")
    elif claimed and known and _advances(content.anchor_tx, was.anchoring, sighting):
        yield Change("anchored", "pending", "claimed")


def _counted(old: Version | None, new: Version, night: Night) -> Iterator[str]:
    """Opening, plus added, less each way of leaving, is closing."""
    if night.policy.formats.is_evidence(new.content.profile):
        return
    before = old is not None and old.standing.state == "present" and old.standing.owed
    after = new.standing.state == "present" and new.standing.owed
    if before:
        yield from ("opening",) if after else ("opening", new.standing.state)
    if after:
        yield from ("closing",) if before else ("added", "closing")
