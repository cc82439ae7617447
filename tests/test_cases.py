"""The stories in `fixtures/cases`: nights of one store, and the logs and exports that users bring."""

import inputs
import nights
import pytest

import harness

CASES = harness.cases_in(vars(nights)) | inputs.CASES
SLOW = {"half_a_megabyte_of_forgeries": pytest.mark.slow}


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW.get(name, ())) for name in CASES])
def test_a_story(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    harness.trust()
    CASES[name]()
