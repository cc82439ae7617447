"""The report's charts, drawn by Matplotlib as inline SVG."""

import io
import re
from datetime import UTC, datetime, timedelta
from typing import Any

import matplotlib
from matplotlib import dates, ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from receipt_audit.analysis.database import Database, Row
from receipt_audit.core.text import visible
from receipt_audit.report.figures import key_activity

#: Told apart by lightness too, for grey print and for colour-blind readers.
_COLOURS = {"valid": "#2f7d6b", "unknown": "#e6b450", "invalid": "#9e1b32"}
_LIFE, _INK = "#dbe2ea", "#1c2530"
_DAYS = {"hour": 1 / 24, "day": 1, "week": 7, "month": 30, "year": 365}
_MOST_KEYS, _SLICES = 24, 90
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8793a1",
    "legend.frameon": False,
}


def verdicts_over_time(timeline: Row) -> str | None:
    """Two panels, since a thousand failures would vanish beside a million valid receipts."""
    if not (bars := timeline["bars"]):
        return None
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        upper, lower = figure.subplots(2, 1, sharex=True, height_ratios=(3, 2))
        starts = dates.date2num([bar["start"] for bar in bars])
        width = _DAYS[timeline["unit"]] * 0.85
        for axes, verdicts, label in (
            (upper, _COLOURS, "all receipts"),
            (lower, ("unknown", "invalid"), "not valid"),
        ):
            bottom = [0] * len(bars)
            for verdict in verdicts:
                heights = [bar[verdict] for bar in bars]
                axes.bar(
                    starts,
                    heights,
                    width,
                    bottom,
                    align="edge",
                    color=_COLOURS[verdict],
                    label=verdict,
                )
                bottom = [low + height for low, height in zip(bottom, heights, strict=True)]
            axes.set_ylabel(label)
            axes.set_ylim(0, max(*bottom, 1) * 1.08)
            axes.yaxis.set_major_locator(ticker.MaxNLocator(3, integer=True))
            axes.yaxis.set_major_formatter("{x:,.0f}")
        lower.set_xlim(*_drawable(starts[0] - width, starts[-1] + 2 * width))
        _date_axis(lower)
        upper.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
        return _svg(figure)


def key_lives(database: Database, keys: list[Row], audited_at: datetime) -> str | None:
    """A bar for each key's time in service, with its receipts as dots on it."""
    keys = sorted((key for key in keys if key["first_receipt"]), key=lambda key: -key["receipts"])[
        :_MOST_KEYS
    ]
    if not keys:
        return None
    keys.sort(key=lambda key: (key["issuer"], key["first_receipt"]))
    events = ("first_receipt", "last_receipt", "retired_at", "revoked_at", "compromised_at")
    earliest = datetime(2020, 1, 1, tzinfo=UTC)
    moments = [
        min(max(key[name], earliest), audited_at) for key in keys for name in events if key[name]
    ]
    margin = max((max(moments) - min(moments)) * 0.04, timedelta(hours=12))
    start, end = min(moments) - margin, max(moments) + margin
    left, right = dates.date2num([start, end])
    rows = {(key["issuer"], key["key_id"]): row for row, key in enumerate(keys)}
    activity = [
        a for a in key_activity(database, start, end, _SLICES) if (a["issuer"], a["key_id"]) in rows
    ]
    most = max(a["receipts"] for a in activity)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 0.9 + 0.42 * len(keys)), layout="constrained")
        axes = figure.subplots()
        for row, key in enumerate(keys):
            ends = [key[name] for name in events[2:] if key[name]]
            born, ended = dates.date2num(
                [max(key["effective_at"] or start, start), min([*ends, end])]
            )
            axes.barh(row, max(ended - born, 0), 0.7, born, color=_LIFE)
            for moment in filter(None, (key["compromised_at"], key["revoked_at"])):
                axes.plot(dates.date2num(moment), row, "x", color=_INK, zorder=4)
        for (verdict, colour), offset in zip(_COLOURS.items(), (-0.2, 0, 0.2), strict=True):
            dots = [a for a in activity if a["integrity"] == verdict]
            axes.scatter(
                [left + (a["slice"] + 0.5) * (right - left) / _SLICES for a in dots],
                [rows[a["issuer"], a["key_id"]] + offset for a in dots],
                [10 + 30 * (a["receipts"] / most) ** 0.5 for a in dots],
                color=colour,
                linewidths=0,
                zorder=3,
            )
        axes.set_yticks(range(len(keys)), [visible(key["key_id"])[-36:] for key in keys])
        axes.set(xlim=(left, right), ylim=(len(keys) - 0.5, -0.5))
        _date_axis(axes)
        handles = [
            Patch(color=_LIFE, label="key in service"),
            Line2D([], [], marker="x", linestyle="", color=_INK, label="compromised or revoked"),
            *(
                Line2D([], [], marker="o", linestyle="", color=c, label=v)
                for v, c in _COLOURS.items()
            ),
        ]
        axes.legend(
            handles=handles, ncols=5, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0
        )
        return _svg(figure)


def _drawable(left: float, right: float) -> tuple[float, float]:
    first, last = dates.date2num([datetime(2, 1, 1), datetime(9998, 1, 1)])
    return min(max(left, first), last - 1), max(min(right, last), first + 1)


def _date_axis(axes: Any) -> None:
    locator = dates.AutoDateLocator(tz=UTC)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=UTC))


def _svg(figure: Figure) -> str:
    """Matplotlib escapes the text that it draws. What precedes the root element names a DTD."""
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = text.getvalue()
    return re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2)
