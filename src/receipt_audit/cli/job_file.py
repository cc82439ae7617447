"""The job file: defaults for the options of every command, given to click as its `default_map`."""

import os
from collections.abc import Iterator
from datetime import date
from difflib import get_close_matches
from typing import Any

import click

from receipt_audit.errors import UsageError
from receipt_audit.storage import files

NAME = "receipt-audit.toml"
#: The job file's address, in a context's `meta`.
ADDRESS = "receipt_audit.job_file"
BEAM_OPTIONS = "beam_options"

#: An option with one of these metavars names a file, and so is relative to the job file.
_PLACES = {"FILE", "DIR", "FOLDER", "PATH", "PACKAGE", "LEDGER"}
#: These are about the job's own output folder, and do not follow a command to another.
_OF_ITS_FOLDER = ("state", "head", "keep")

Settings = dict[str, Any]


def option() -> click.Option:
    return click.Option(
        ["--config"],
        metavar="FILE",
        expose_value=False,
        callback=lambda context, _, value: value and context.meta.setdefault(ADDRESS, value),
        help=f"A job file, with defaults for the options. [default: {NAME}, if there is one here]",
    )


def attach(command: click.Command) -> click.Command:
    """Give a command, or each command of a group, `--config`."""
    if isinstance(command, click.Group):
        for own in command.commands.values():
            attach(own)
    elif not any(parameter.name == "config" for parameter in command.params):
        command.params.append(option())
        parse = command.parse_args
        command.parse_args = lambda ctx, args: parse(ctx, _configure(ctx, args))  # type: ignore[method-assign]
    return command


def _configure(context: click.Context, arguments: list[str]) -> list[str]:
    """Set the defaults. Return the arguments, with the job's `out` in front if DIR was left out."""
    parsed = context.command.make_parser(context).parse_args(list(arguments))[0]
    given = {name: value for name, value in parsed.items() if isinstance(value, str)}
    named = given.get("config", context.meta.get(ADDRESS))
    if (asks := context.command.get_help_option(context)) and parsed.get(asks.name or "") is True:
        return arguments
    if named is None and not os.path.lexists(NAME):
        return arguments
    address = context.meta[ADDRESS] = files.absolute(NAME if named is None else named)
    shared, own = _sections(address, context)
    out = (shared | own).get("out")
    out = _place(address, out) if isinstance(out, str) else None
    if out is not None and _lacks_folder(context.command, given):
        arguments, given["out"] = [out, *arguments], out
    shared.setdefault("state", f"{os.path.splitext(address)[0]}.state")
    if out is not None and not _same(files.absolute(given.get("out", out)), out):
        for name in _OF_ITS_FOLDER:
            shared.pop(name, None), own.pop(name, None)
    elif context.command.name == "check" and (head := _last_head(address, shared["state"])):
        shared.setdefault("head", head)
    parameters = _parameters(context.command)
    settings = {n: v for n, v in shared.items() if _is_shared(n, context, parameters)} | own
    context.default_map = {
        getattr(parameters[name], "name", name): _value(address, name, value, parameters[name])
        for name, value in settings.items()
    }
    return arguments


def _sections(address: str, context: click.Context) -> tuple[Settings, Settings]:
    """Return the settings at the top of the file, and those in this command's own table."""
    from receipt_audit.trust.policy_file import blaming, decode, parse_toml

    with files.given(address), blaming(address):
        document = parse_toml(decode(files.read(address)))
    if "issuers" in document:
        raise UsageError(f"{address} is a trust policy; a job file names it with `trust`")
    root = context.find_root()
    assert isinstance(root.command, click.Group)
    commands = root.command.list_commands(root)
    shared = {name: value for name, value in document.items() if not isinstance(value, dict)}
    _require_known(address, "command", document.keys() - shared.keys(), set(commands))
    known = set(_parameters(context.command))
    for command in _leaves(
        root.command, root
    ):  # Each takes time to load, and most often `run` is enough.
        if shared.keys() <= (known := known | set(_parameters(command))):
            break
    _require_known(address, "option", shared.keys(), known)
    own: Any = document
    for name in context.command_path.split()[1:]:
        own = own[name] if isinstance(own.get(name), dict) else {}
    _require_known(
        address, f"{context.command.name} option", own, set(_parameters(context.command))
    )
    return shared, own


def _leaves(group: click.Group, context: click.Context) -> Iterator[click.Command]:
    for name in sorted(group.list_commands(context), key=lambda name: name != "run"):
        if isinstance(command := group.get_command(context, name), click.Group):
            yield from _leaves(command, context)
        elif command is not None and name != "init":
            yield command


def _require_known(address: str, kind: str, names: Any, known: set[str]) -> None:
    for name in sorted(set(names) - known):
        hint = "".join(f"; did you mean {n}?" for n in get_close_matches(name, known, 1))
        raise UsageError(f"{address}: there is no {kind} {name}{hint}")


def _parameters(command: click.Command) -> dict[str, click.Parameter | None]:
    found: dict[str, click.Parameter | None] = {
        name.lstrip("-").replace("-", "_"): parameter
        for parameter in command.params
        for name in parameter.opts
        if parameter.expose_value
    }
    if "log" in found:
        found["logs"] = found["log"]
    return found | ({BEAM_OPTIONS: None} if getattr(command, "takes_beam_options", False) else {})


def _is_shared(name: str, context: click.Context, parameters: Settings) -> bool:
    """A night's `fail_on` must not let `verify` pass a forgery. An optional `--trust` overrides a record."""
    if name not in parameters or (name, context.command.name) == ("fail_on", "verify"):
        return False
    return name != "trust" or bool(parameters[name].required)


def _lacks_folder(command: click.Command, given: dict[str, str]) -> bool:
    names = [p.name for p in command.params if isinstance(p, click.Argument)]
    if len(names) < 2 or names[-1] in given or names[0] not in given:
        return False
    return names[0] == "out" or (command.name == "explain" and not _is_code(given["subject"]))


def _is_code(text: str) -> bool:
    from receipt_audit.formats.registry import enabled
    from receipt_audit.schemas.codes import MEANINGS

    enabled(())
    return text.upper() in MEANINGS or (text.isupper() and "_" in text)


def _last_head(address: str, state: Any) -> str | None:
    from receipt_audit.storage.job_state import last_head

    last = last_head(_place(address, str(state)))
    return None if last is None else last.sha256


def _same(first: str, second: str) -> bool:
    return first == second or os.path.realpath(first) == os.path.realpath(second)


def _place(address: str, name: str) -> str:
    return files.beside(address, os.path.expanduser(name))


def _value(address: str, name: str, value: Any, parameter: click.Parameter | None) -> Any:
    """Turn a TOML value into what the command line would have given."""
    several = parameter is None or parameter.multiple or parameter.nargs == -1
    is_flag = getattr(parameter, "is_flag", False)
    if isinstance(value, list) and not several:
        raise UsageError(f"{address}: {name} takes one value, not a list")
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, bool) != is_flag or isinstance(item, list | dict) or item == "":
            raise UsageError(
                f"{address}: {name} takes {'true or false' if is_flag else 'text or a number'}"
            )
        text = item.isoformat() if isinstance(item, date) else str(item)
        if "\0" in text:
            raise UsageError(f"{address}: {name} holds a NUL character")
        if parameter is not None:
            if (parameter.metavar or "").strip("[].") in _PLACES:
                text = _place(address, text)
            try:
                text = parameter.type.convert(text, parameter, None)
            except click.BadParameter as error:
                raise UsageError(f"{address}: {name}: {error.message}") from None
        texts.append(text)
    return texts if several else texts[0]
