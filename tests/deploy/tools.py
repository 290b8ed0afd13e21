"""The deployment files, and the programs that read them."""

import json
import os
import re
import shlex
import shutil
import subprocess
from typing import NamedTuple

import yaml

from tests.support.models import ROOT

CHART = ROOT / "deploy" / "helm" / "tokenway"
COMPOSE = ["--file", ROOT / "deploy" / "compose.yaml", "--profile", "*", "config", "--format=json"]
DASHBOARD = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())
RULES = ROOT / "deploy" / "prometheus-rules.yaml"
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def tool(name):
    places = os.pathsep.join([str(ROOT / ".venv-deploy" / "bin"), os.environ["PATH"]])
    path = shutil.which(name, path=places)
    assert path, f"{name} is missing: run scripts/install-deploy-tools"
    return path


def attempt(name, *arguments, stdin="", environment=None):
    return subprocess.run(
        [tool(name), *map(str, arguments)],
        input=stdin,
        # Never the developer's own cluster.
        env={**os.environ, "KUBECONFIG": os.devnull, **(environment or {})},
        capture_output=True,
        text=True,
        check=False,
    )


def run(name, *arguments, **options):
    result = attempt(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def values_file(values):
    return json.dumps(values if "models" in values else {"model": "org/model", **values})


def render(release="tokenway", chart=CHART, **values):
    """The chart's objects by kind and name."""
    text = run("helm", "template", release, chart, "--values", "-", stdin=values_file(values))
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def refusal(values):
    result = attempt("helm", "template", CHART, "--values", "-", stdin=values_file(values))
    assert result.returncode
    return result.stderr


def of_kind(objects, kind):
    return {name: each for (its_kind, name), each in objects.items() if its_kind == kind}


def pod_of(objects, component):
    """The pod's spec and its only container."""
    spec = objects["Deployment", f"tokenway-{component}"]["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    return spec, container


def services(**environment):
    """Those of the Compose file."""
    return json.loads(run("docker-compose", *COMPOSE, environment=environment))["services"]


class Stage(NamedTuple):
    instructions: list[tuple[str, str]]

    def all(self, keyword):
        return [rest for word, rest in self.instructions if word == keyword]

    @property
    def base(self):
        return self.all("FROM")[0].split()[0]

    @property
    def environment(self):
        return dict(pair.split("=", 1) for line in self.all("ENV") for pair in shlex.split(line))

    @property
    def entrypoint(self):
        return json.loads(self.all("ENTRYPOINT")[-1])

    @property
    def health_check(self):
        return json.loads(self.all("HEALTHCHECK")[-1].partition(" CMD ")[2])

    def install(self, context):
        """The command that installs the package, with the build context at `context`."""
        (line,) = [line for line in self.all("RUN") if "pip install" in line]
        mount, *words = shlex.split(line)
        target = mount.removeprefix("--mount=type=bind,target=")
        return [word.replace(target, str(context)) for word in words]


def stages():
    """The Dockerfile's stages by name, in order."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    found = {}
    for keyword, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if keyword == "FROM":
            stage = found[rest.split()[-1]] = Stage([])
        stage.instructions.append((keyword, rest))
    return found


_PLACED = {"nodeSelector": {"pool": "a"}, "autoscaling": {"enabled": True}}
_EVERYTHING = {
    "servedModelName": "chat",
    "revision": "main",
    "maxModelLen": 1048576,
    "trustRemoteCode": True,
    "args": ["--max-body-bytes", 67108864],
    "vllmArgs": ["--gpu-memory-utilization", 0.8],
    "env": [{"name": "TOKENWAY_LOG_LEVEL", "value": "debug"}],
    "image": {"repository": "registry.example/tokenway", "pullSecrets": [{"name": "pull"}]},
    "gpu": {"count": 8, "replicas": 2, "runtimeClassName": "nvidia", **_PLACED},
    "cache": {"existingClaim": "models"},
    "service": {"port": 80, "annotations": {"example.com/note": "a"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}
OF_4CEAD91 = {
    "gpu": {},
    "gateways": {"gateway": {"enabled": True}},
    "gpu-with-everything": _EVERYTHING | {"secret": {"existing": "mine"}},
    "gateways-with-everything": _EVERYTHING
    | {
        "gateway": {"enabled": True, **_PLACED},
        "secret": {"apiKeys": ["one", "two"], "hfToken": "token", "upstreamKey": "inner"},
    },
    "bare": {"podDisruptionBudget": {"enabled": False}, "timing": {"preStop": 0}},
}
TEAM = {
    "models": [
        {
            "model": "Qwen/Qwen3-8B",
            "served_model_name": ["coder", "claude-*"],
            "max-model-len": 1048576,
            "revision": "main",
            "lora_modules": {"sql": "/cache/sql"},
            "override_generation_config": {"temperature": 0.2},
            "gpu": {"count": 2, **_PLACED},
            "vllmArgs": ["--max-lora-rank", 64],
        },
        {"model": "org/embedder", "name": "embed", "runner": "pooling", "gpu": {"replicas": 0}},
        {"model": "org/theirs", "upstream": ["http://theirs:8000"], "upstreamKeyName": "lab"},
        {"model": "org/open", "upstream": "http://open:8000"},
    ],
    "keys": [
        {"name": "ops", "admin": True},
        {"name": "web", "models": ["coder"], "tokens_per_day": 50000001},
        {"name": "hashed", "key_sha256": "ab" * 32},
    ],
    "secret": {"keys": {"ops": "sk-ops", "web": "sk-web"}, "upstreamKeys": {"lab": "sk-lab"}},
    "vllmArgs": ["--gpu-memory-utilization", 0.8],
    "cache": {"existingClaim": "models"},
    "valkey": {"enabled": True, "storageClassName": "fast"},
    "serviceMonitor": {"enabled": True, "keyName": "ops"},
}
OF_6E4B77F = OF_4CEAD91 | {
    "team": TEAM,
    "gpu-with-keys": {
        "keys": [{"name": "web"}],
        "secret": {"existing": "mine", "existingHasApiKeys": False},
        "valkey": {"enabled": True, "storage": ""},
    },
    "three-replicas": {"gateway": {"enabled": True}, "gpu": {"replicas": 3}},
    "recording": {"record": {"mode": "sessions"}, "valkey": {"enabled": True}},
    "recording-more": {
        "record": {"mode": "all", "bytes": 1 << 30, "ttl": 3600},
        "valkey": {"enabled": True, "storage": "3Gi"},
    },
    "own-valkey": {
        "gateway": {"enabled": True, "replicas": 4},
        "valkey": {"url": "valkey://db:6379/0"},
        "secret": {"valkeyPassword": "p/w"},
    },
}
SHARED_STORE = {"valkey": {"url": "valkey://db:6379/0"}}
NEED_A_SHARED_STORE = ("gpu-with-everything", "gateways-with-everything")
VARIANTS = {
    name: values | SHARED_STORE if name in NEED_A_SHARED_STORE else values
    for name, values in OF_6E4B77F.items()
}
