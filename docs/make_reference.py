"""Write the reference of commands, settings, columns and codes from their declarations.

Each page keeps what stands above its `MARK`. A setting or column is described by the `#:` comment
above it, which costs nothing when the product runs.
"""

import inspect
import re
import typing
from pathlib import Path

import click
import msgspec.inspect as types

from receipt_audit import Code
from receipt_audit.cli import job_file
from receipt_audit.cli.main import cli
from receipt_audit.formats.registry import enabled
from receipt_audit.schemas import policy, tables

DOCS = Path(__file__).parent
MARK = "<!-- docs/make_reference.py writes the rest of this page from the code. -->\n"

_COMMENTED = re.compile(r"((?:^ *#: .*\n)+) *(\w+) ?[:=]", re.MULTILINE)
_COLUMN_TYPES = {
    tables.TEXT: "text",
    tables.TEXTS: "list of text",
    tables.TIME: "time",
    tables.FLAG: "boolean",
}
_SETTING_TYPES = {
    types.StrType: "text",
    types.IntType: "number",
    types.BoolType: "`true`, `false`",
    types.DateTimeType: "time",
    types.StructType: "table",
    types.DictType: "table",
}
_PLURALS = {"table": "tables", "pointer": "pointers", "address": "addresses"}
_PATTERNS = {
    typing.get_args(alias)[1].pattern: name
    for alias, name in (
        (policy.Pointer, "pointer"),
        (policy.Hash, "digest"),
        (policy.Address, "address"),
    )
}


def comments(source):
    return {
        name: " ".join(comment.replace("#: ", "").split())
        for comment, name in _COMMENTED.findall(source)
    }


def table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |\n" for row in lines)


def section(level, title, *paragraphs):
    return "".join(
        f"\n{text.strip()}\n" for text in (f"{'#' * level} {title}", *paragraphs) if text
    )


def slug(command):
    return command.replace(" ", "-")


def linked(text):
    """Turn each `docs/PAGE.md` into a link that bears the page's title."""

    def link(found):
        title = (DOCS / found[2]).read_text().partition("\n")[0].removeprefix("# ")
        return f"[{title}]({found[1]})"

    return re.sub(r"docs/(([\w/-]+\.md)(#[\w-]+)?)", link, text)


def leaves(group=cli, parent=None):
    """Yield the name and context of each command."""
    parent = parent or click.Context(cli, info_name=cli.name, **cli.context_settings)
    for name in group.list_commands(parent):
        context = click.Context(group.get_command(parent, name), parent, name)
        if isinstance(context.command, click.Group):
            yield from leaves(context.command, context)
        else:
            yield context.command_path.partition(" ")[2], context


def commands():
    def summary(name, context):
        return f"[`{name}`](#{slug(name)})", context.command.get_short_help_str(100)

    yield "\n" + table(("Command", "What it does"), (summary(*leaf) for leaf in leaves()))
    for name, context in leaves():
        command = context.command
        usage = " ".join((context.command_path, *command.collect_usage_pieces(context)))
        own = [p for p in command.params if isinstance(p, click.Option) and p.expose_value]
        records = (option.get_help_record(context) for option in own)
        rows = [(f"`{form.replace('|', ', ')}`", " ".join(text.split())) for form, text in records]
        options = table(("Option", "Meaning"), rows)
        yield section(2, name, f"```text\n{usage}\n```", inspect.cleandoc(command.help), options)


def kind_of(info):
    if isinstance(info, types.UnionType):
        return " or ".join(kind_of(t) for t in info.types if not isinstance(t, types.NoneType))
    if isinstance(info, types.VarTupleType):
        item = kind_of(info.item_type)
        return f"list of {_PLURALS.get(item, item)}"
    if isinstance(info, types.LiteralType):
        return ", ".join(f"`{value}`" for value in info.values)
    return _PATTERNS.get(getattr(info, "pattern", None)) or _SETTING_TYPES[type(info)]


def settings_of(title, cls, less=()):
    """Yield the section of one TOML table, and then those of the tables inside it."""
    structs = [base for base in cls.__mro__ if base.__module__.startswith("receipt_audit")]
    texts = comments("".join(map(inspect.getsource, reversed(structs))))
    fields = [field for field in types.type_info(cls).fields if field.name not in less]
    fields.sort(key=lambda field: not field.required)

    def row(field):
        text = texts[field.name]
        if field.required:
            text += " **Required.**"
        elif field.default not in (None, (), types.NODEFAULT):
            text += f" Default: `{str(field.default).lower()}`."
        return f"`{field.name}`", kind_of(field.type), text

    about = " ".join((cls.__doc__ or "").split())
    yield section(3, title, about, table(("Setting", "Takes", "Meaning"), map(row, fields)))
    prefix = "issuers." * issubclass(cls, policy.Issuer)
    for field in fields:
        inner = getattr(field.type, "item_type", None) or getattr(field.type, "types", [None])[0]
        if isinstance(inner, types.StructType):
            form = "`[[{}]]`" if isinstance(field.type, types.VarTupleType) else "`[{}]`"
            yield from settings_of(form.format(prefix + field.name), inner.cls)


def job_settings():
    """The names that the job file's reader knows. Those of `run` are spelt out."""
    known = {
        name: (context, job_file._parameters(context.command))
        for name, context in leaves()
        if name != "init"
    }
    context, parameters = known.pop("run")
    rows = [
        (f"`{name}`", takes(option), " ".join(option.get_help_record(context)[1].split()))
        for name, option in parameters.items()
        if isinstance(option, click.Option) and f"--{name.replace('_', '-')}" in option.opts
    ]
    about = "`paths` lists the store, and `beam_options` what would follow `--`."
    yield section(3, "For `run`", about, table(("Setting", "Takes", "Meaning"), rows))
    rows = [
        (f"[`[{name.replace(' ', '.')}]`](commands.md#{slug(name)})", f"`{'`, `'.join(own)}`")
        for name, (_, own) in known.items()
    ]
    about = "Each may stand at the top of the file, or in the command's own table."
    yield section(3, "For the other commands", about, table(("Table", "Settings"), rows))


def takes(option):
    if option.is_flag:
        return _SETTING_TYPES[types.BoolType]
    if isinstance(option.type, click.Choice):
        return ", ".join(f"`{choice}`" for choice in option.type.choices)
    return ("number" if option.metavar == "N" else "text") + " or list of text" * option.multiple


def settings():
    yield section(2, "The trust policy")
    yield from settings_of("The top level", policy.PolicyFile)
    yield from settings_of("`[[issuers]]`", policy.Issuer)
    formats = {}
    for name, own in enabled().by_name.items():
        if own.settings is not policy.Issuer:
            formats.setdefault(own.settings, []).append(name)
    for cls, names in formats.items():
        title = f"`[[issuers]]` of {' and '.join(names)}"
        yield from settings_of(title, cls, less=policy.Issuer.__struct_fields__)
    yield section(2, "Witness lines")
    for cls in typing.get_args(policy.Witness):
        yield from settings_of(f'`"witness": "{cls.__struct_config__.tag}"`', cls)
    yield section(2, "The job file")
    yield from job_settings()


def columns():
    source = inspect.getsource(tables)
    about = comments(source)
    blocks = dict(re.findall(r"^(\w+) = layout\((.*?)^\)", source, re.MULTILINE | re.DOTALL))
    first = {}
    for block in blocks.values():
        first = comments(block) | first
    for name, schema in tables.TABLES.items():
        texts = first | comments(blocks.get(name.upper(), ""))
        fields = [f for f in schema if name != "closed" or f not in tables.EXCEPTIONS]
        rows = [
            (f"`{f.name}`", _COLUMN_TYPES.get(f.type, "integer"), texts[f.name]) for f in fields
        ]
        yield section(2, name, about[name.upper()], table(("Column", "Type", "Meaning"), rows))


def codes():
    rows = (
        (f"`{name}`", own.result + ", quiet" * own.quiet, own.explanation, own.advice)
        for name, own in ((code.name, code.value) for code in sorted(Code, key=str))
    )
    yield "\n" + table(("Code", "Result", "Meaning", "What to do"), rows)


def pages():
    makers = {"commands": commands, "settings": settings, "tables": columns, "codes": codes}
    for name, make in makers.items():
        path = DOCS / f"{name}.md"
        yield path, path.read_text().partition(MARK)[0] + MARK + linked("".join(make()))


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
