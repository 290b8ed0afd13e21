"""The chart on a real kube-apiserver. There is no kubelet, so no pod runs."""

import json
import secrets
import subprocess

import pytest

from tests.deploy.tools import CHART, VARIANTS, attempt, run, tool, values_file
from tests.support.gateway import Process, free_port, wait_for

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A function that runs helm or kubectl against it."""
    folder = tmp_path_factory.mktemp("cluster")
    token, port, etcd_port = secrets.token_hex(16), free_port(), free_port()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True)
    store, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{free_port()}"
    etcd = [
        tool("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    api = [
        tool("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # The default refuses a loopback address.
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={folder}/key.pem",
        f"--service-account-signing-key-file={folder}/key.pem",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24",
        # These look for objects that a controller or an administrator would have made.
        "--disable-admission-plugins=ServiceAccount,RuntimeClass",
    ]
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))
    options = {"environment": {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}}

    def call(name, *arguments, stdin=""):
        return run(name, *arguments, stdin=stdin, **options)

    with Process(etcd, etcd_port) as etcd, Process(api, port) as api:

        def is_ready():
            assert etcd.popen.poll() is None, etcd.log
            assert api.popen.poll() is None, api.log
            if not (folder / "apiserver.crt").exists():
                return False
            return attempt("kubectl", "get", "--raw=/readyz", **options).returncode == 0

        wait_for(is_ready, 90)
        call.config = folder / "config"
        yield call


def install(cluster, namespace, values, release="tokenway"):
    # The ServiceMonitor kind belongs to an operator that is not here.
    values = values_file(values | {"serviceMonitor": {"enabled": False}})
    place = ["--namespace", namespace, "--create-namespace"]
    return cluster(
        "helm", "upgrade", "--install", release, CHART, *place, "--values=-", stdin=values
    )


def get(cluster, namespace, *what):
    return json.loads(cluster("kubectl", "get", "--namespace", namespace, *what, "--output=json"))


@pytest.mark.parametrize("name", VARIANTS)
def test_the_chart_installs_and_its_pods_meet_the_restricted_standard(cluster, name):
    install(cluster, name, VARIANTS[name])
    cluster("kubectl", "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    deployments = get(cluster, name, "deployments")["items"]
    assert deployments
    for deployment in deployments:
        spec = deployment["spec"]["template"]["spec"]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
        cluster("kubectl", "create", "-n", name, "--dry-run=server", "-f-", stdin=json.dumps(pod))


def test_an_upgrade_can_add_gateways_and_the_next_keeps_the_generated_key(cluster):
    install(cluster, "upgraded", {})
    keys = []
    for api_key in ("one", "two"):
        values = {"gateway": {"enabled": True}, "secret": {"apiKeys": [api_key]}}
        install(cluster, "upgraded", values)
        keys.append(get(cluster, "upgraded", "secret", "tokenway")["data"])
    assert keys[0]["api-keys"] != keys[1]["api-keys"]
    assert keys[0]["upstream-key"] == keys[1]["upstream-key"]
    names = [each["metadata"]["name"] for each in get(cluster, "upgraded", "deployments")["items"]]
    assert names == ["tokenway-gateway", "tokenway-vllm"]


def test_the_longest_release_name_gives_valid_names(cluster):
    install(cluster, "long", VARIANTS["gateways-with-everything"], release="a" * 53)
    alike = [{"model": f"org/{'m' * 40}-{number}"} for number in (1, 2)]
    install(cluster, "long", {"models": alike, "valkey": {"enabled": True}}, release="a" * 53)
    assert len(get(cluster, "long", "deployments")["items"]) == 4


def test_an_upgrade_can_add_or_remove_valkey_which_keeps_its_generated_password(cluster):
    passwords = set()
    for _ in range(2):
        notes = install(cluster, "store", {"valkey": {"enabled": True}})
        passwords.add(get(cluster, "store", "secret", "tokenway")["data"]["valkey-password"])
    assert len(passwords) == 1
    assert "tokenway-state" not in notes
    assert "tokenway-state" in install(cluster, "store", {})
    strategy = get(cluster, "store", "deployment", "tokenway-gpu")["spec"]["strategy"]
    assert strategy == {"type": "Recreate"}


@pytest.mark.parametrize(("name", "values"), [("state", {}), ("valkey", VARIANTS["recording"])])
def test_a_stores_claim_outlasts_the_release_and_the_next_takes_it_over(cluster, name, values):
    def identity():
        metadata = get(cluster, f"kept-{name}", "pvc", f"tokenway-{name}")["metadata"]
        return metadata["uid"], metadata.get("deletionTimestamp")

    install(cluster, f"kept-{name}", values)
    first = identity()
    cluster("helm", "uninstall", "tokenway", "--namespace", f"kept-{name}")
    assert identity() == first
    install(cluster, f"kept-{name}", values)
    assert identity() == first


@pytest.fixture(scope="module")
def scheduler(cluster):
    """A real one, with two nodes that exist only as objects."""
    room = {"cpu": "64", "memory": "256Gi", "pods": "100", "nvidia.com/gpu": "8"}
    for name in ("one", "two"):
        labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}
        cluster("kubectl", "create", "-f-", stdin=json.dumps(node | {"status": {"capacity": room}}))
        cluster("kubectl", "taint", "node", name, "node.kubernetes.io/not-ready-")
    flags = [f"--kubeconfig={cluster.config}", "--secure-port=0", "--leader-elect=false"]
    with Process([tool("kube-scheduler"), *flags], 0):
        yield


@pytest.mark.usefixtures("scheduler")
@pytest.mark.parametrize(
    ("component", "values"),
    # Without claims, which nothing here would bind.
    [("gpu", {"state": {"storage": ""}}), ("valkey", {"valkey": {"enabled": True, "storage": ""}})],
)
def test_a_stores_next_pod_gets_no_node_until_the_last_has_ended(cluster, component, values):
    namespace = f"one-{component}"
    install(cluster, namespace, values)
    template = get(cluster, namespace, "deployment", f"tokenway-{component}")["spec"]["template"]

    def create(name):
        metadata = template["metadata"] | {"name": name}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        cluster("kubectl", "create", "-n", namespace, "-f-", stdin=json.dumps(pod))

    def verdict(name):
        return wait_for(
            lambda: get(cluster, namespace, "pod", name)["status"].get("conditions"), 60
        )[0]

    create("old")
    wait_for(lambda: verdict("old")["status"] == "True", 60)
    cluster("kubectl", "delete", "pod", "old", "-n", namespace, "--wait=false")
    create("new")
    assert "2 node(s) didn't match pod anti-affinity" in verdict("new")["message"]
    cluster("kubectl", "delete", "pod", "old", "-n", namespace, "--force")
    wait_for(lambda: verdict("new")["status"] == "True", 60)
