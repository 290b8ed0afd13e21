"""Does the kubelet's part for a rendered pod, with a folder as the container's root.

Only addresses and mount points change.
"""

import os
import re
import subprocess
import sys
import tempfile
from base64 import b64decode
from contextlib import nullcontext, suppress
from pathlib import Path

import httpx

from tests.deploy.tools import pod_of, stages, tool
from tests.support.gateway import Process, free_port

PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def secret_value(objects, reference):
    return b64decode(objects["Secret", reference["name"]]["data"][reference["key"]]).decode()


def _files_of(objects, source):
    """The texts that a volume, or one source of a projected volume, holds by name."""
    if "projected" in source:
        parts = (_files_of(objects, part) for part in source["projected"]["sources"])
        return {name: text for part in parts for name, text in part.items()}
    if "configMap" in source:
        return objects["ConfigMap", source["configMap"]["name"]]["data"]
    if not (secret := source.get("secret")):
        return {}
    name = secret.get("secretName") or secret["name"]
    items = secret.get("items") or [{"key": k, "path": k} for k in objects["Secret", name]["data"]]
    return {i["path"]: secret_value(objects, {"name": name, "key": i["key"]}) for i in items}


class Pod:
    """`addresses` has the loopback address that stands for each Service's name and port.

    Claims are folders in `claims`, so that a later pod can find them.
    """

    def __init__(self, objects, component, folder, addresses=None, claims=None):
        self._claims = claims or folder / "claims"
        self.objects, self._folder, self._addresses = objects, folder, addresses or {}
        self._spec, self.container = pod_of(objects, component)
        self.mount(objects)

    def _local(self, text):
        for old, new in self._addresses.items():
            text = text.replace(old, new)
        # /tmp stays, since the tests' own models are there.
        paths = {mount["mountPath"] for mount in self.container["volumeMounts"]} - {"/tmp"}
        return re.sub(rf'(^|[="])({"|".join(paths)})\b', rf"\1{self._folder}\2", text)

    def mount(self, objects):
        """Writes each volume's files anew, and then swaps the one link that leads to them all."""
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            assert "subPath" not in mount, "such a file would never be updated"
            path = Path(f"{self._folder}{mount['mountPath']}")
            if (claim := volumes[mount["name"]].get("persistentVolumeClaim")) and not path.exists():
                (kept := self._claims / claim["claimName"]).mkdir(parents=True, exist_ok=True)
                path.symlink_to(kept)
            path.mkdir(parents=True, exist_ok=True)
            if not (files := _files_of(objects, volumes[mount["name"]])):
                continue
            version = Path(tempfile.mkdtemp(prefix="..", dir=path))
            for name, text in files.items():
                (version / name).write_text(self._local(text))
            (path / "..next").symlink_to(version.name)
            (path / "..next").replace(path / "..data")
            for name in files.keys() - {each.name for each in path.iterdir()}:
                (path / name).symlink_to(f"..data/{name}")

    @property
    def environment(self):
        found = {}
        for each in self.container["env"]:
            if "value" in each:
                found[each["name"]] = self._local(each["value"])
                continue
            reference = each["valueFrom"]["secretKeyRef"]
            with suppress(KeyError) if reference.get("optional") else nullcontext():
                found[each["name"]] = secret_value(self.objects, reference)
        return found

    @property
    def arguments(self):
        words = list(map(self._local, self.container["args"]))
        for name, value in self.environment.items():
            words = [word.replace(f"$({name})", value) for word in words]
        return words

    def start(self, port=None, **overrides):
        port, declared = port or free_port(), self.container["ports"][0]["containerPort"]
        arguments, environment = self.arguments, self.environment
        if (role := self.container["name"]) == "valkey":
            command = [tool(*self.container["command"])]
            arguments += ["--bind", "127.0.0.1", "--port", port]
        elif role == "vllm":
            command = self.container["command"]
            arguments[arguments.index("--host=0.0.0.0")] = "--host=127.0.0.1"
            arguments[arguments.index(f"--port={declared}")] = f"--port={port}"
        else:
            stage = stages()[self.container["image"].rpartition("-")[2]]
            command, environment = stage.entrypoint, stage.environment | environment
            assert environment["TOKENWAY_PORT"] == str(declared)
            overrides |= {"TOKENWAY_HOST": "127.0.0.1", "TOKENWAY_PORT": str(port)}
        self.process = Process([*command, *arguments], port, environment | PATH | overrides)
        return self.process

    def passes(self, name):
        """Runs a probe once."""
        probe, client = self.container[name], self.process.client
        seconds = probe["timeoutSeconds"]
        if "httpGet" in probe:
            return httpx.get(client.url + probe["httpGet"]["path"], timeout=seconds).is_success
        declared = str(self.container["ports"][0]["containerPort"])
        command = [str(client.port) if w == declared else w for w in probe["exec"]["command"]]
        result = subprocess.run(command, env=PATH, timeout=seconds, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        return result.returncode == 0
