import logging

import pytest


@pytest.fixture
def served(caplog):
    """`served()` has the facts that gateways in this process logged, for each request so far."""
    caplog.set_level(logging.INFO, "tokenway.access")
    return lambda: [r.fields for r in caplog.records if r.name == "tokenway.access"]
