"""Print to a terminal. Text from a receipt stays text: no escape sequence in it takes effect."""

import json
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import click

from receipt_audit.core.text import visible

_COLOURS = {"valid": "green", "pass": "green", "invalid": "red", "fail": "red", "unknown": "yellow"}


def coloured(word: str, width: int = 0) -> str:
    return click.style(word.ljust(width), fg=_COLOURS.get(word), bold=word in ("invalid", "fail"))


def say(line: str = "") -> None:
    click.echo(visible(line))


def warn(line: str) -> None:
    click.echo(visible(line), err=True)


def heading(title: str) -> None:
    click.echo(f"\n{click.style(visible(title), bold=True)}")


def print_json(value: Any) -> None:
    """One line of ASCII, so that it is safe on a terminal too."""
    sys.stdout.write(json.dumps(value, default=_plain).replace("\x7f", "\\u007f") + "\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], indent: str = "  ") -> None:
    body = list(rows)
    numeric = [any(type(row[i]) in (int, float) for row in body) for i in range(len(header))]
    lines = [[_cell(value) for value in row] for row in (header, *body)]
    widths = [max(_width(line[i]) for line in lines) for i in range(len(header))]
    for number, line in enumerate(lines):
        cells = []
        for text, width, right in zip(line, widths, numeric, strict=True):
            padding = " " * (width - _width(text))
            cells.append(padding + text if right else text + padding)
        text = (indent + "  ".join(cells)).rstrip()
        if text or number:
            click.echo(click.style(text, dim=True) if number == 0 else text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    """Yield what reports progress on standard error, or None where nobody is watching."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4
    ) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda phase, done, total: bar.update(
            task, description=phase, completed=done, total=total or None
        )


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    return f"{value:,}" if type(value) is int else visible(str(value))


def _width(text: str) -> int:
    return (
        len(text)
        if text.isascii()
        else sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
    )


def _plain(value: Any) -> str:
    return value.isoformat().replace("+00:00", "Z") if isinstance(value, datetime) else str(value)
