"""What a receipt format tells the rest of the verifier about itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from receipt_audit.core.facts import Case, Fact, Link
from receipt_audit.core.instants import SECOND, Moment
from receipt_audit.core.joins import Join
from receipt_audit.core.strict_json import Json
from receipt_audit.errors import UsageError
from receipt_audit.schemas.codes import Check, Code, Codes
from receipt_audit.schemas.findings import Finding, Findings
from receipt_audit.schemas.policy import Issuer
from receipt_audit.trust.keys import Key, Withdrawal

if TYPE_CHECKING:
    from receipt_audit.trust.policy import Policy


@dataclass(frozen=True)
class Review:
    """A check that needs both the policy and values that differ from receipt to receipt."""

    applies: Callable[["Policy"], bool]
    #: Takes the object's case, its id and its `Fact.body`.
    run: Callable[[Case, str | None, Json, "Policy"], Findings]


@dataclass(frozen=True)
class Profile:
    """One kind of record: a receipt, or a piece of evidence."""

    name: str
    recognises: Callable[[Any], bool]
    #: Runs every check that needs no key, and leaves each signature in `Fact.seals`.
    examine: Callable[[Any, "Policy"], Fact]
    #: What `recognises` is shown: JSON objects, or text such as a bare token.
    reads: type = dict
    #: A record is of the first profile that recognises it, lowest first. Those that sign every
    #: member lead, so that no added member can move a receipt to one that would ignore it.
    precedence: int = 100
    #: Any record may be of this profile as well, whatever else it is.
    additional: bool = False
    #: Stands in for `examine` where a format hashes values as they were spelt, such as `1.0`. It
    #: also takes the record's text.
    examine_written: Callable[[Any, "Policy", bytes], Fact] | None = None
    #: How a report names it.
    title: str = ""
    #: Its amounts are in whole units, so an asset's decimals do not apply.
    whole_amounts: bool = False

    #: It goes to the `evidence` table, and not to `receipts`.
    evidence: bool = False
    #: Evidence whose `id` is its own, and not its receipt's.
    own_id: bool = False
    #: Evidence that stands before any action, so having no receipt is normal for it.
    standing: bool = False
    #: The member of a wrapper under which this evidence may travel with its receipt.
    member: str | None = None
    #: Examines evidence that travels with a receipt, given that receipt's fact.
    examine_carried: Callable[[Json, "Policy", Fact], Fact] | None = None
    #: Gives such evidence the members that let it stand alone, given its own fact.
    detach: Callable[[Json, Fact], Json] | None = None

    #: A signature proves it. Without that, a receipt needs a passing check `proof` from `prove`.
    signed: bool = True
    #: Takes the findings so far, and whether a witness saw its anchor.
    prove: Callable[[Findings, bool], Findings] | None = None
    #: Decides whether a trusted key may sign for what the object declares.
    authorises: Callable[[Case, Key, "Policy"], Findings] | None = None
    review: Review | None = None
    time_source: str = "signed"
    #: How far after the audit it may be dated, and the finding if it is later still.
    future: tuple[int, Finding] = (300 * SECOND, Code.DATED_IN_FUTURE())
    #: One id may rightly be issued many times over, as when the id is a digest of the content.
    repeats: bool = False

    #: The checks that evidence decides, each with what it needs.
    awaits: Mapping[Check, str] = field(default_factory=dict)
    #: Commitments that no evidence can resolve, as their preimage is unpublished.
    unresolvable: tuple[str, ...] = ()
    #: Has the last word on the findings, once those of the joins are in.
    amend: Callable[[list[Finding]], list[Finding]] | None = None
    #: The issuer's own word, from the integrity findings, the key and the claimed time...
    native_verdict: Callable[[Findings, Key | None, Moment | None], str | None] | None = None
    #: ...and again from that word and all the findings.
    native_with_evidence: Callable[[str | None, list[Finding]], str | None] | None = None
    #: What a valid result does not establish.
    caveat: str = ""


@dataclass(frozen=True)
class KeyDocuments:
    """How to read the document in which an issuer of this format publishes its keys."""

    #: What an error calls it.
    title: str
    recognises: Callable[[Any], bool]
    #: Takes one parsed document, and all of the policy's. Raises ValueError on a flaw.
    read: Callable[[Any, Sequence[Any]], list[Key]]
    #: The ids that the documents say are not in good standing.
    withdrawals: Callable[[Sequence[Any]], dict[str, Withdrawal]] | None = None
    #: Drops from a document what concerns other records than those with the given ids.
    redact: Callable[[Any, set[str]], Any] | None = None


@dataclass(frozen=True)
class ChainKind:
    """One way in which a format chains its records. `examine` places each with `Fact.links`.

    The core finds gaps, forks, broken links, missing starts, members after the end and heads short
    of a checkpoint, and adopts keys. `docs/chains.md` has those rules.
    """

    #: The `profile` of its rows in the `chains` table. No two kinds of any formats share one.
    name: str
    #: The sequence of a chain's first member, where each later one adds exactly 1. With None,
    #: sequences are shown and not checked.
    first: int | None = None
    #: The issuer may also leave its records unchained, so a lone start gets no row.
    optional: bool = False
    #: The format's own rules. Takes a member's predecessor, the member, and the name of the hash
    #: that linked them. Its findings go to the member, and should be of the check `codes.CHAIN`.
    follows: Callable[[Link, Link, str], Findings] | None = None


@dataclass(frozen=True)
class Format:
    name: str
    #: Raise it when `examine` would give another fact for some record. Stored facts of this
    #: format, and of no other, are then established afresh.
    facts_version: int
    profiles: tuple[Profile, ...]
    key_documents: KeyDocuments | None = None
    #: An issuer's settings: a subclass of `Issuer` where the format has some of its own.
    settings: type[Issuer] = Issuer
    #: What of the policy `examine` reads, as JSON values. Facts go stale when it changes.
    extraction: Callable[["Policy"], Any] | None = None
    codes: type[Codes] | None = None
    joins: tuple[Join, ...] = ()
    chains: tuple[ChainKind, ...] = ()
    #: Whether key files that belong to no format (JWKS, JWK, PEM, hex, DID documents) serve this
    #: one. Left as None, it becomes true exactly where there are no `key_documents`.
    general_keys: bool | None = None

    def __post_init__(self) -> None:
        if self.general_keys is None:
            object.__setattr__(self, "general_keys", self.key_documents is None)


class Formats:
    """The formats that a policy enables, ready for look-up."""

    def __init__(self, formats: Iterable[Format]) -> None:
        self.by_name: dict[str, Format] = {}
        #: These two are by the name of a profile.
        self.profiles: dict[str | None, Profile] = {}
        self.owner: dict[str | None, Format] = {}
        self.chains: dict[str, ChainKind] = {}
        for entry in formats:
            if self.by_name.setdefault(entry.name, entry) is not entry:
                raise UsageError(f"two formats are named {entry.name}")
            for profile in entry.profiles:
                if self.profiles.setdefault(profile.name, profile) is not profile:
                    raise UsageError(f"two formats have a profile named {profile.name}")
                self.owner[profile.name] = entry
            for chain in entry.chains:
                if self.chains.setdefault(chain.name, chain) is not chain:
                    raise UsageError(f"two formats have a kind of chain named {chain.name}")
        ordered = sorted(self.profiles.values(), key=lambda profile: profile.precedence)
        objects = [profile for profile in ordered if profile.reads is dict]
        self.receipts = [p for p in objects if not p.evidence and not p.additional]
        self.evidence = [p for p in objects if p.evidence and not p.additional]
        self.additional = [p for p in objects if p.additional]
        self.of_text = [profile for profile in ordered if profile.reads is str]

    def is_evidence(self, kind: str | None) -> bool:
        """Tell whether a fact goes to the `evidence` table. All else goes to `receipts`."""
        return kind in self.profiles and self.profiles[kind].evidence

    def caveats(self, kinds: Iterable[str | None]) -> list[str]:
        known = (self.profiles[kind] for kind in kinds if kind in self.profiles)
        return list(dict.fromkeys(profile.caveat for profile in known if profile.caveat))


def broken(detail: str, field: str | None = None, rule: str | None = None) -> Finding:
    return Code.SCHEMA_INVALID(detail, field=field, rule=rule)
