"""The settings that only an OATI issuer has."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from receipt_audit.schemas.policy import Issuer, Span, Text, lower, narrower

#: Of the format, and of its receipts' profile.
OATI = "oati"


class Settings(Issuer, frozen=True):
    no_looser: ClassVar[Mapping[str, Callable[[Any, Any], bool]]] = {
        **Issuer.no_looser,
        "audiences": narrower,
        "time_gap_seconds": lower,
    }

    #: A receipt must be addressed to one of these. Unset, the audience is not checked, since an
    #: auditor is not the addressee.
    audiences: tuple[Text, ...] = ()
    #: How far `occurred_at` may be from the time of the proof. Unset, a gap of more than five
    #: minutes only gets a note.
    time_gap_seconds: Span | None = None
