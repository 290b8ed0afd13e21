"""Values files of release 4cead91 render as they did then, so an upgrade restarts no pod."""

import hashlib
import json
from pathlib import Path

import pytest

from tests.deploy.tools import RELEASED_VARIANTS, render

pytestmark = pytest.mark.deploy

RECORD = Path(__file__).with_name("rendered-4cead91.json")


def digests(values):
    objects = render(**values)
    if "gateway" in values and "secret" not in values:  # Then the key is random.
        objects["Secret", "tokenway"]["data"]["upstream-key"] = ""
    return {
        f"{kind}/{name}": hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest()[:16]
        for (kind, name), each in objects.items()
    }


@pytest.mark.parametrize("name", RELEASED_VARIANTS)
def test_every_object_is_as_that_release_rendered_it(name):
    assert digests(RELEASED_VARIANTS[name]) == json.loads(RECORD.read_text())[name]


def test_an_upgrade_that_reuses_that_releases_values_lacks_the_newer_defaults():
    newer = dict.fromkeys(["existingHasApiKeys", "keys", "upstreamKeys", "valkeyPassword"])
    values = RELEASED_VARIANTS["gpu-with-everything"]
    values = values | {"keys": None, "valkey": None, "secret": values["secret"] | newer}
    assert digests(values) == json.loads(RECORD.read_text())["gpu-with-everything"]
