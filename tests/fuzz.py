"""Seeded fuzzing: `python tests/fuzz.py [TARGET ...] [--seconds 120] [--first 0]`.

A target changes our own fixtures and asserts what must hold of the result. Case N of a target
always makes the same choices, so `--first N --seconds 0` runs it again. But ML-DSA signatures differ
each time, so a fault's files are kept too. `test_fuzz.py` runs the first few cases.
"""

import argparse
import faulthandler
import json
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import rfc8785

sys.path.insert(0, str(Path(__file__).parent.parent / "fixtures"))

import fuzz_files
import fuzz_receipts
from mutations import of_record

from receipt_audit.core import strict_json
from receipt_audit.crypto import canonical

#: No case is larger than a few hundred kilobytes, so one that needs more shows a fault.
MOST_SECONDS, MOST_NEW_KIB = 3, 300_000
AWKWARD = '{"10":1e-6,"9":[1.0,1e21,-0,9007199254740993],"😀":"\\u007f","\ufb33":1.5e-7}'.encode()


def canonical_forms(chance, _):
    data = of_record(chance, AWKWARD)
    with suppress(strict_json.RefusedError, canonical.NoCanonicalFormError):
        value, plain = strict_json.parse(data)[0], json.loads(data.decode(), parse_int=float)
        assert json.loads(canonical.ecmascript(value), parse_int=float) == plain
        assert canonical.jcs(value) == rfc8785.dumps(plain)


TARGETS = {
    "archives": fuzz_files.archives,
    "tables": fuzz_files.tables,
    "logs": fuzz_files.logs,
    "search": fuzz_files.search,
    **{name: partial(fuzz_receipts.of_format, name) for name in fuzz_receipts.ISSUERS},
    "first-formats": fuzz_receipts.first_formats,
    "tokens": fuzz_receipts.tokens,
    "canonical": canonical_forms,
    "key-files": fuzz_files.key_files,
    "policy": fuzz_files.policy,
    "job-file": fuzz_files.job_file,
    "ledgers": fuzz_files.ledgers,
}


def case(name, number, folder):
    TARGETS[name](random.Random(f"{name} {number}"), folder)


def _used():
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def fuzz(name, first, seconds, folder):
    """Print the first case that fails at each place in the code. Return how many places did."""
    places, end = set(), time.process_time() + seconds
    for number in count(first):
        (folder / "case").write_text(f"{name} {number}")
        faulthandler.dump_traceback_later(60 * MOST_SECONDS, exit=True)
        started, memory = _used()
        try:
            case(name, number, folder)
            now, peak = _used()
            assert number == first or now - started < MOST_SECONDS, "it is slow"
            assert number == first or peak - memory < MOST_NEW_KIB, "it takes much memory"
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in a Rust library is no Exception.
            frames = traceback.extract_tb(error.__traceback__)
            if (place := (type(error), *frames[-1][:2])) not in places:
                places.add(place)
                told = "".join(traceback.format_list(frames[-3:]))
                kept = shutil.copytree(folder, f"{folder}-{name}-{number}")
                print(f"{kept}: {error!r:.600}\n{told}", flush=True)
        if time.process_time() >= end:
            break
    print(f"{name}: {number + 1 - first:,} cases, {len(places)} faults", flush=True)
    return len(places)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; default: all")
    parser.add_argument("--seconds", type=float, default=120, help="of CPU time, for each target")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    given = parser.parse_args()
    faulthandler.enable()
    with tempfile.TemporaryDirectory(prefix="receipt-audit-fuzz-") as folder:
        print(f"After a crash or a hang, {folder}/case names the case.", flush=True)
        names = given.targets or TARGETS
        return any([fuzz(n, given.first, given.seconds, Path(folder)) for n in names])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
