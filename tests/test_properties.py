"""Each fast path against a slow, obvious one."""

import base64
import json
import math
import re
import struct
import tempfile
from pathlib import Path

import pytest
import rfc8785
from hypothesis import example, given, settings
from hypothesis import strategies as st

import receipt_audit
from receipt_audit.archives import framing
from receipt_audit.archives.streams import Budget
from receipt_audit.core import strict_json
from receipt_audit.crypto import canonical, signatures
from receipt_audit.formats.stratalize import trees as merkle

import issuer as make
from issuer import Oati, edited, line
from support import CALCULATOR, GATEWAY, KEY, Store

bit_patterns = (
    st.binary(min_size=8, max_size=8)
    .map(lambda data: struct.unpack("d", data)[0])
    .filter(math.isfinite)
)
near_powers = st.builds(
    lambda m, e: m * 10.0**e, st.sampled_from([1, -1, 1.5, 9.999999999999999]), st.integers(-9, 23)
)
numbers = (
    st.floats(allow_nan=False, allow_infinity=False)
    | bit_patterns
    | near_powers
    | st.integers(-(2**70), 2**70)
)
texts = st.text() | st.text('a"\\\n\x7f\u2028é\ue000\ufb33\uffff😀[]{},019')
scalars = st.none() | st.booleans() | numbers | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4)
)


def binary64(text):
    return json.loads(text, parse_int=float)


@settings(max_examples=500)
@given(values, st.booleans())
@example([1e-6, 1.5e-6, 1e-5, 1e-7, -0.0, 1.0, 1e16, 1e21, 2**53, 2**53 + 1, 5e-324], True)
@example({"😀": 1, "\ufb33": 2, "10": 3, "9": 4}, False)
def test_the_fast_canonical_form_is_rfc8785(value, ascii_only):
    text = json.dumps(value, ensure_ascii=ascii_only).encode()
    assert canonical.jcs(strict_json.parse(text)[0]) == rfc8785.dumps(binary64(text))


def ecmascript(value):
    if isinstance(value, list):
        return f"[{','.join(map(ecmascript, value))}]"
    if isinstance(value, str):
        return re.sub(
            "[\ud800-\udfff]",
            lambda m: f"\\u{ord(m[0]):04x}",
            json.dumps(value, ensure_ascii=False),
        )
    if not isinstance(value, dict):
        return rfc8785.dumps(value).decode()
    indexes = sorted(
        (
            n
            for n in value
            if n.isascii() and n.isdigit() and str(int(n)) == n and int(n) < 2**32 - 1
        ),
        key=int,
    )
    others = sorted(
        set(value) - set(indexes), key=lambda name: name.encode("utf-16-be", "surrogatepass")
    )
    return (
        "{"
        + ",".join(f"{ecmascript(name)}:{ecmascript(value[name])}" for name in indexes + others)
        + "}"
    )


odd_names = texts | st.sampled_from(
    ["0", "9", "10", "01", "4294967294", "4294967295", "!", "", "\n", '"', ":", "\ud83d", "a\udc00"]
)


@settings(max_examples=500)
@given(st.dictionaries(odd_names, values | odd_names | st.dictionaries(odd_names, scalars)))
def test_scorecomputes_form_is_ecmascripts(value):
    text = json.dumps(value).encode()
    assert canonical.ecmascript(strict_json.parse(text)[0]) == ecmascript(binary64(text)).encode()


@settings(max_examples=300)
@given(st.lists(values, max_size=6), st.sampled_from([None, 0, 2]), st.integers(1, 9))
def test_an_array_is_cut_into_its_elements_wherever_the_chunks_end(elements, indent, size):
    text = json.dumps(elements, indent=indent, ensure_ascii=False).encode()
    chunks = (text[start : start + size] for start in range(0, len(text), size))
    assert [
        json.loads(part) for part in framing.values(chunks, Budget(0)) if part.strip()
    ] == elements


@given(st.integers(0, 33), st.sampled_from(merkle.CONSTRUCTIONS))
def test_each_construction_is_its_recursive_definition(count, construction):
    leaves = [make.sha(str(number)) for number in range(count)]
    assert merkle.acr_root(leaves, construction) == make.acr_root(leaves, construction)


P256 = Oati("p256", "ES256")
UNSIGNED = re.compile(
    r"/signature/signed_at|/anchor/anchor_(tx_hash|status)|/_stratalize/(signed_at|version|added)"
)
RECEIPTS = {
    "gsr": KEY.gsr("g", provenance={"sources": [{"rows": 0, "fresh": False}]}),
    "acr": KEY.acr("a", make.leaves("a", "xyz")),
    "attestation": KEY.attest({"data": {"rates": [1, 0.5, None]}}),
    "scorecompute": CALCULATOR.receipt("s"),
    "ed25519": GATEWAY.receipt("o", **make.purchase()),
    "es256": P256.receipt("p", **make.mint()),
}


def places(value, pointer=""):
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for name, child in children:
        yield f"{pointer}/{name}"
        yield from places(child, f"{pointer}/{name}")
    if isinstance(value, dict):
        yield f"{pointer}/added"


@pytest.fixture(scope="module")
def trust():
    with tempfile.TemporaryDirectory() as folder:
        bundle = GATEWAY.bundle()
        bundle["keys"] += P256.bundle()["keys"]
        return Store(Path(folder)).trusting(bundle=bundle).trust


@pytest.mark.parametrize("name", RECEIPTS)
@settings(max_examples=25)
@given(value=values | st.just(...))
@example(value=...)
@example(value=False)
@example(value=0)
@example(value=None)
def test_no_change_to_a_signed_value_stays_valid(trust, name, value):
    receipt = RECEIPTS[name]
    assert [report.integrity for report in receipt_audit.verify(receipt, trust)] == ["valid"]
    for pointer in places(receipt):
        # ScoreCompute signs payload_json: its envelope may grow, and its parsed copy may go.
        outside = name == "scorecompute" and (
            pointer in ("/added", "/signature/added") or (pointer, value) == ("/payload", ...)
        )
        if UNSIGNED.fullmatch(pointer) or outside or (value is ... and pointer.endswith("/added")):
            continue
        changed = edited(receipt, pointer, value)
        if rfc8785.dumps(binary64(line(changed))) != rfc8785.dumps(binary64(line(receipt))):
            reports = receipt_audit.verify(changed, trust)
            assert reports
            assert all(report.integrity != "valid" for report in reports), pointer


@settings(max_examples=400)
@given(
    st.sampled_from(list(RECEIPTS)), st.integers(0, 10**6), st.binary(max_size=3), st.integers(0, 3)
)
def test_no_bytes_crash_the_verifier_or_make_other_content_valid(
    trust, name, place, inserted, removed
):
    text = line(RECEIPTS[name])
    place %= len(text)
    (original,) = receipt_audit.verify(text, trust)
    reports = receipt_audit.verify(text[:place] + inserted + text[place + removed :], trust)
    assert reports
    assert all(r.integrity != "valid" or r.signed_sha256 == original.signed_sha256 for r in reports)


@given(st.text("AQgw+/-_= \n", max_size=9))
def test_base64_is_read_as_the_standard_library_reads_it_strictly(text):
    def strictly(spelling):
        match = re.fullmatch(r"(?:[\w+/]{4})*(?:[\w+/]{2}==|[\w+/]{3}=)?", spelling)
        return base64.b64decode(spelling) if match and "_" not in spelling else None

    url_safe = text if {"+", "/"} & set(text) else text.translate(str.maketrans("-_", "+/"))
    assert signatures.decode_base64(text) == strictly(url_safe + "=" * (-len(text) % 4))
    data = strictly(text)
    is_canonical = data is not None and base64.b64encode(data).decode() == text
    assert signatures.decode_canonical_base64(text) == (data if is_canonical else None)
