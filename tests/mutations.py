"""Seeded changes to bytes, JSON, tokens and TOML. Each takes a `random.Random` first."""

import copy
import json
import re

from tokens import b64, unb64

WORDS = [
    "", " ", "0", "-1", "1e999", "\0", "\n", "\ud800", "é😀\u2028", "ſİ٣", "x" * 70_000, "1." * 30_000, "../x", "*",
    "sha256:", "sha256:" + "0" * 64, "0" * 64, "0x" + "f" * 40, "ed25519:", "u", "z", "genesis",
    "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:60-23:59", "2026-02-30T00:00:00Z", "2026-01-01",
    "https://[", "https://a.example:x/", "did:web:", "did:key:z", "eip155:", "none", "e30.e30.",
]  # fmt: skip
NUMBERS = [
    0,
    -1,
    1,
    2,
    1.0,
    0.5,
    -0.0,
    1e-7,
    1e21,
    1e308,
    2**31,
    2**53 + 1,
    2**63,
    -(2**63),
    2**256,
]
VALUES = [
    *WORDS,
    *NUMBERS,
    *NUMBERS,
    *[None, True, False, [], {}, [[]], [None], [{}], {"": {}}] * 3,
]
BYTES = [
    *(bytes([byte]) for byte in b"\0\n\r\t \"\\'{}[],;:=#.-\x7f\x80\xff"),
    b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), bytes(40), b"\xef\xbb\xbf", b"\\ud800", b"\\u0000",
    b"[" * 300, b'{"a":' * 200, b"9" * 5000, b"1e999", b"NaN", b'""', b"\r\n", b"\xed\xa0\x80",
]  # fmt: skip
_TOKEN = re.compile(r"ey[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)


def spelt(value):
    return value if isinstance(value, bytes) else json.dumps(value, separators=(",", ":")).encode()


def of_bytes(chance, data):
    """Headers and directories lie at a file's ends, so half of the changes fall there."""
    for _ in range(chance.choice((1, 1, 1, 2, 5))):
        near = min(int(chance.expovariate(0.01)), len(data))
        at = chance.choice((near, len(data) - near, *[chance.randint(0, len(data))] * 2))
        other, size = chance.randint(0, len(data)), int(chance.expovariate(0.03)) + 1
        new = chance.choice((*chance.choices(BYTES, k=2), chance.randbytes(1), data[other:][:size]))
        if chance.random() < 0.01:  # Shows what takes more than linear time.
            new = (unit := chance.choice((new, data[at:][:size], new + b" "))) * (
                150_000 // max(len(unit), 1)
            )
        gone = chance.choice((0, size, *[len(new)] * 4, len(data) * (chance.random() < 0.3)))
        data = data[:at] + (new if chance.random() < 0.9 else b"") + data[at + gone :]
    return data


def _places(node):
    if isinstance(node, dict | list):
        for step in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, step
            yield from _places(node[step])


def of_json(chance, value, others=(), values=VALUES):
    """Replace, drop, add or bend a few members. New names and values also come from `others`."""
    root = [copy.deepcopy(value)]
    for _ in range(chance.choice((1, 1, 2, 3))):
        parent, step = chance.choice(list(_places(root[0])) or [(root, 0)])
        donor, name = chance.choice(list(_places([chance.choice([value, *others])])))
        new, roll = (
            copy.deepcopy(chance.choice((donor[name], *chance.choices(values, k=2)))),
            chance.random(),
        )
        if roll < 0.15 and parent is not root:
            del parent[step]
        elif roll < 0.35 and isinstance(parent, dict):
            parent[str(name)] = new
        elif roll < 0.35 and parent is not root:
            parent.append(chance.choice((new, copy.deepcopy(parent[step]))))
        elif roll < 0.6 and isinstance(parent[step], str):
            parent[step] = _of_text(chance, parent[step])
        else:
            parent[step] = new
    return root[0]


def _of_text(chance, text):
    if _TOKEN.fullmatch(text) and chance.random() < 0.8:
        parts, at = text.split("."), chance.randrange(2)
        try:
            parts[at] = b64(spelt(of_json(chance, json.loads(unb64(parts[at])))))
        except ValueError:
            return text[1:]
        return ".".join(parts)
    cut = chance.randint(0, len(text))
    bent = text[:cut] + chance.choice(("", "0", "A", *chance.choices(WORDS))) + text[cut + 1 :]
    return chance.choice((text.upper(), text + "\n", text[:cut], text * 2, bent, bent, bent))


def of_record(chance, data, others=()):
    """Change a text as JSON where it is JSON, and now and then as bytes."""
    try:
        value = data.decode() if _TOKEN.fullmatch(data.decode()) else json.loads(data)
    except ValueError:
        return of_bytes(chance, data)
    return (
        of_bytes(chance, data) if chance.random() < 0.2 else spelt(of_json(chance, value, others))
    )


def of_lines(chance, lines, change):
    """Change, drop, repeat or move a few of them."""
    lines = list(lines)
    for _ in range(chance.choice((1, 1, 2, 4))):
        at, roll = chance.randrange(len(lines)), chance.random()
        if roll < 0.6:
            lines[at] = change(lines[at])
        elif roll < 0.8:
            lines.insert(
                chance.randrange(len(lines)), chance.choice((lines[at], change(lines[at])))
            )
        elif len(lines) > 1:
            del lines[at]
    return lines


_TOML = [
    "2026-01-01", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "9999-12-31",
    "2026-01-01T00:00:00", "09:00:00", "inf", "nan", "{a = 1}", "9" * 5000, '"~nobody/x"', '"."', '"/"',
    *(json.dumps(value) for value in VALUES), *(json.dumps([word]) for word in WORDS),
]  # fmt: skip


def of_toml(chance, text, names=()):
    """Give settings other values, and put in those of `names`."""

    def change(line):
        name, sign, value = line.partition(" = ")
        if not sign or chance.random() < 0.1:
            return of_bytes(chance, line.encode(errors="replace")).decode(errors="replace")
        if names and chance.random() < 0.4:
            return f"{line}\n{chance.choice(names)} = {chance.choice((value, *chance.choices(_TOML, k=3)))}"
        bent = json.dumps(_of_text(chance, value.strip('"')))
        return f"{name} = {chance.choice((bent, *chance.choices(_TOML, k=2)))}"

    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    return "\n".join(of_lines(chance, lines, change)).encode(errors="replace")
