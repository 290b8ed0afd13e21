"""Who the NetworkPolicies let in. No cluster enforces them here, so `may_reach` reads them."""

import pytest

from tests.deploy.tools import TEAM, of_kind, render

pytestmark = pytest.mark.deploy

REPLICA = "tokenway-vllm-qwen3-8b"
PROMETHEUS = {"app.kubernetes.io/name": "prometheus"}
OUTSIDERS = {
    "stranger": ("default", {"app": "other"}),
    "trainer": ("default", {"app": "trainer"}),
    "prometheus": ("monitoring", PROMETHEUS),
    "grafana": ("monitoring", {"app.kubernetes.io/name": "grafana"}),
    "prometheus-elsewhere": ("metrics", PROMETHEUS),
}
TRAINER = {"podSelector": {"matchLabels": {"app": "trainer"}}}


def may_reach(values, target, port=8000):
    objects = render(**values)
    pods = OUTSIDERS | {
        name: ("default", each["spec"]["template"]["metadata"]["labels"])
        for name, each in of_kind(objects, "Deployment").items()
    }

    def selects(selector, labels):
        return selector["matchLabels"].items() <= labels.items()

    def is_peer(peer, namespace, labels):
        own = {"matchLabels": {"kubernetes.io/metadata.name": "default"}}
        is_there = selects(
            peer.get("namespaceSelector", own), {"kubernetes.io/metadata.name": namespace}
        )
        return is_there and selects(peer["podSelector"], labels)

    policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy").values()]
    policies = [each for each in policies if selects(each["podSelector"], pods[target][1])]
    if not policies:
        return "anyone"
    rules = [rule for policy in policies for rule in policy["ingress"]]
    assert all(rule["from"] for rule in rules), "an empty list admits anyone"
    rules = [rule for rule in rules if "ports" not in rule or {"port": port} in rule["ports"]]
    peers = [peer for rule in rules for peer in rule["from"]]
    return {name for name, pod in pods.items() if any(is_peer(peer, *pod) for peer in peers)}


@pytest.mark.parametrize("reused", [{}, {"networkPolicy": None}])
def test_by_default_only_gateways_reach_a_replica_and_only_its_http_port(reused):
    values = {"gateway": {"enabled": True}} | reused
    assert may_reach(values, "tokenway-vllm") == {"tokenway-gateway"}
    assert may_reach(values, "tokenway-vllm", 29500) == set()
    assert may_reach(values, "tokenway-gateway") == "anyone"


def test_only_the_gateways_reach_valkey():
    assert may_reach(TEAM, "tokenway-valkey", 6379) == {"tokenway-gateway"}


@pytest.mark.parametrize(
    ("policy", "others"),
    [
        ({}, {"prometheus"}),
        ({"prometheusNamespace": "metrics"}, {"prometheus-elsewhere"}),
        ({"prometheusNamespace": "", "peers": [TRAINER]}, {"trainer"}),
    ],
)
def test_a_monitored_release_also_admits_prometheus_and_named_peers(policy, others):
    values = TEAM | {"networkPolicy": policy}
    for replica in (REPLICA, "tokenway-vllm-embed"):
        assert may_reach(values, replica) == {"tokenway-gateway", *others}
    assert may_reach(values, REPLICA, 29500) == set()


@pytest.mark.parametrize(
    ("line", "siblings"),
    [
        ("-dp 2", set()),
        ("-pp 2 --nnodes 2", {"tokenway-vllm-a"}),
        ("-dp 4 -dpl 2 --data_parallel_address=10.0.0.1", {"tokenway-vllm-a"}),
        ("--kv-transfer-config.kv_role kv_both", {"tokenway-vllm-a"}),
    ],
)
def test_engines_that_span_pods_reach_each_other_on_every_port(line, siblings):
    values = {
        "models": [{"model": "org/a", "vllmArgs": line.split()}, {"model": "org/b"}],
        "gpu": {"count": 2},
        "networkPolicy": {"enginePeers": [TRAINER]},
    }
    assert may_reach(values, "tokenway-vllm-a", 29500) == {"trainer", *siblings}
    assert may_reach(values, "tokenway-vllm-b", 29500) == {"trainer"}


def test_the_policy_can_be_turned_off():
    assert may_reach(TEAM | {"networkPolicy": {"enabled": False}}, REPLICA) == "anyone"
