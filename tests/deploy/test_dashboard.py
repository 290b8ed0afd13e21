"""tokenway's half of the dashboard. test_pods.py runs all its queries on a real Prometheus."""

import re
import signal
from collections import defaultdict

import pytest
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.tools import DASHBOARD, QUERIES
from tests.support.gateway import serve, wait_for
from tests.support.requests import WEATHER
from tokenway.core import metrics

OURS = re.compile(r"tokenway_\w+")
ADDED_BY_PROMETHEUS = {"job", "instance"}
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]


@pytest.fixture(scope="module")
def exposed(gateway, tmp_path_factory):
    """Label names by series name. A series with labels shows only once its event has happened."""
    client = gateway("qwen", '<tool_call>\n{"name": oops}\n</tool_call>')
    client.chat(tools=[WEATHER])
    client.chat(verbosity="low")
    pages = [client.http.get("/metrics").text]
    # Not a vLLM server, but an unfit replica is reported too.
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(client.key)
    with serve("qwen", "--upstream", client.url, "--api-key-file", keys) as front:
        front.wait("/live").popen.send_signal(signal.SIGHUP)
        wait_for(lambda: front.client.metric("tokenway_reloads_total"))
        wait_for(lambda: "tokenway_replica_healthy{" in front.client.http.get("/metrics").text)
        pages.append(front.client.http.get("/metrics").text)
    labels = defaultdict(set)
    for page in pages:
        for family in text_string_to_metric_families(page):
            for sample in family.samples:
                labels[sample.name].update(sample.labels)
    return dict(labels)


def test_every_metric_on_the_dashboard_is_exposed(exposed):
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
    used = set(OURS.findall(" ".join(QUERIES + variables)))
    assert used
    assert used <= exposed.keys()


def test_every_metric_is_on_the_dashboard():
    ours = {each._name for each in vars(metrics).values() if isinstance(each, MetricWrapperBase)}
    used = OURS.findall(" ".join(QUERIES))
    assert ours == {name.removesuffix("_total").removesuffix("_bucket") for name in used}


@pytest.mark.parametrize("label", ["model", "key"])
def test_a_variable_narrows_every_series_that_has_its_label(exposed, label):
    (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["name"] == label)
    assert re.fullmatch(variable["allValue"], ""), "a request with a wrong key has neither label"
    for name, selector in re.findall(r"(tokenway_\w+){(.*?)}", " ".join(QUERIES)):
        assert (f'{label}=~"${label}"' in selector) == (label in exposed[name]), name


def test_queries_and_legends_use_only_labels_that_exist(exposed):
    for target in TARGETS:
        query = target["expr"]
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        filtered = set(re.findall(r'(\w+)[=!]~?"', query))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= grouped, query
        for name in OURS.findall(query):
            assert grouped | filtered <= exposed[name] | ADDED_BY_PROMETHEUS, query
