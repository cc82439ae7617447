import pytest
from hypothesis import HealthCheck, settings

import receipt_audit

from support import DEMO, Store

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The output folder of one run over the demo store. Tests only read it."""
    out = tmp_path_factory.mktemp("demo")
    receipt_audit.run(DEMO / "archive", receipt_audit.load_trust(DEMO / "policy.toml"), out)
    return out
