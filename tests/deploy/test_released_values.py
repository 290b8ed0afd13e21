"""Values files that followed a release's docs give that release's objects, but for known changes.

To record a release: python -m tests.deploy.test_released_values COMMIT FOLDER_OF_ITS_CHART
"""

import hashlib
import json
import sys
from pathlib import Path

import pytest

from tests.deploy.tools import (
    NEED_A_SHARED_STORE,
    OF_4CEAD91,
    OF_6E4B77F,
    VARIANTS,
    refusal,
    render,
)

pytestmark = pytest.mark.deploy

RELEASES = {"4cead91": OF_4CEAD91, "6e4b77f": OF_6E4B77F}
NEW_OBJECTS = ("PersistentVolumeClaim/tokenway-state", "NetworkPolicy/tokenway-vllm")
NEW_VARIABLES = {
    "XDG_STATE_HOME",
    "VLLM_ENGINE_READY_TIMEOUT_S",
    "TOKENWAY_STORED_RESPONSES_BYTES",
    "TOKENWAY_RECORD_BYTES",
}
OLD_DEFAULTS = {"--record-bytes=268435456", "--record-ttl=604800"}


def record_of(release):
    return Path(__file__).with_name(f"rendered-{release}.json")


def drop_known_changes(deployment, values):
    """Other tests hold what these fields are now, and the changelog has their upgrade steps."""
    template = deployment["template"]
    pod, (container,) = template["spec"], template["spec"]["containers"]
    template["metadata"]["labels"].pop("tokenway/writes", None)
    pod.pop("affinity", None)
    unwanted = NEW_VARIABLES
    if container["name"] == "valkey":
        del container["args"], container["resources"]
    elif container["name"] == "vllm":
        del container["image"], container["livenessProbe"]
    elif "valkey" not in values:
        del deployment["strategy"], template["metadata"]["annotations"]
        deployment.pop("replicas", None)
        unwanted = unwanted | {"TOKENWAY_STORE", "TOKENWAY_STORE_PASSWORD"}
    container["env"] = [each for each in container["env"] if each["name"] not in unwanted]
    container["args"] = [word for word in container.get("args", []) if word not in OLD_DEFAULTS]
    for holder, field in ((pod, "volumes"), (container, "volumeMounts")):
        holder[field] = [each for each in holder[field] if each["name"] != "state"]


def digests(objects, values):
    found = {}
    for (kind, name), each in objects.items():
        if kind == "Deployment":
            drop_known_changes(each["spec"], values)
        for key, value in {
            "upstream-key": "upstreamKey",
            "valkey-password": "valkeyPassword",
        }.items():
            if kind == "Secret" and key in each["data"] and value not in values.get("secret", {}):
                each["data"][key] = "random"
        if not f"{kind}/{name}".startswith(NEW_OBJECTS):
            text = json.dumps(each, sort_keys=True)
            found[f"{kind}/{name}"] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return found


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in RELEASES[release]]
)
def test_every_object_is_as_that_release_rendered_it(release, name):
    found = digests(render(**VARIANTS[name]), RELEASES[release][name])
    assert found == json.loads(record_of(release).read_text())[name]


@pytest.mark.parametrize("name", NEED_A_SHARED_STORE)
def test_values_that_split_the_store_are_told_the_one_thing_to_add(name):
    assert "valkey.url" in refusal(OF_6E4B77F[name])


@pytest.mark.parametrize("name", ["gpu", "gateways"])
def test_an_upgrade_that_reuses_a_releases_values_lacks_the_newer_defaults(name):
    values = OF_4CEAD91[name] | {"secret": {"upstreamKey": "inner"}}
    newer = dict.fromkeys(["keys", "valkey", "record", "state", "networkPolicy", "prometheusRule"])
    secret = dict.fromkeys(["existingHasApiKeys", "keys", "upstreamKeys", "valkeyPassword"])
    reused = values | newer | {"secret": values["secret"] | secret, "timing": {"hang": None}}
    assert render(**reused) == render(**values)


if __name__ == "__main__":
    release, chart = sys.argv[1:]
    record = {name: digests(render(chart=chart, **v), v) for name, v in RELEASES[release].items()}
    record_of(release).write_text(json.dumps(record, indent=2) + "\n")
