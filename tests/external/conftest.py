import logging

import pytest


@pytest.fixture
def served(caplog):
    """`served()` has the status and adjusted fields of each POST to a gateway in this process."""
    caplog.set_level(logging.INFO, "tokenway.access")

    def so_far():
        lines = (record.fields for record in caplog.records if record.name == "tokenway.access")
        return [(f["status"], f.get("adjusted", [])) for f in lines if f["method"] == "POST"]

    return so_far
