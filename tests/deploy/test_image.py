"""The Dockerfile's own commands, run without a container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import CHART, stages, tool
from tests.support.gateway import Process, free_port
from tests.support.models import ROOT, SMOL
from tests.support.page_files import assert_serves_the_page

pytestmark = pytest.mark.deploy

STAGES = stages()
PINS = set(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
PYTHON = re.match(r"python:([\d.]+)", STAGES["gateway"].base)[1]
"""The Python of vLLM's image too."""
GPU_PACKAGES = ("torch", "vllm", "triton", "nvidia", "cuda")
TEST_PACKAGES = (
    "pytest pytest-timeout pytest-xdist hypothesis httpx psutil aiohttp openai anthropic".split()
)
ON_THE_IMAGES_PYTHON = [
    "api/test_protocols_agree.py",
    "api/test_stored_responses.py",
    "engines/test_replica_streams.py",
    "http/test_plain_tokens.py",
    "sessions/test_routes.py",
]


def output(command, environment):
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def normal(name):
    return re.sub(r"[_.]", "-", name.lower())


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """Only what .dockerignore lets through."""
    folder = tmp_path_factory.mktemp("context")
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / name)
    return folder


def clean_python(folder, *options):
    """The variables under which a new virtual environment stands in for an image's Python."""
    subprocess.run([tool(f"python{PYTHON}"), "-m", "venv", *options, folder], check=True)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV"))}
    return inherited | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.defpath}"}


@pytest.fixture(scope="module")
def slim(context, tmp_path_factory):
    environment = clean_python(tmp_path_factory.mktemp("slim"))
    # Compiling every module ahead would take most of the time.
    output(STAGES["gateway"].install(context), environment | {"PIP_COMPILE": "false"})
    return environment


def test_the_slim_target_installs_pinned_versions_and_no_torch(slim):
    listed = subprocess.check_output(["pip", "list", "--format=json"], env=slim)
    versions = {normal(each["name"]): each["version"] for each in json.loads(listed)}
    assert "transformers" in versions
    assert not [name for name in versions if name.startswith(GPU_PACKAGES)]
    unpinned = {name for name, _ in versions.items() - PINS}
    assert unpinned - {"pip", "setuptools"} == {"tokenway"}


def test_the_installed_package_holds_the_licence_and_the_notice(slim):
    prefix = Path(slim["PATH"].partition(os.pathsep)[0]).parent
    (folder,) = prefix.glob("lib/*/site-packages/tokenway-*.dist-info/licenses")
    for name in ("LICENSE", "NOTICE"):
        assert (folder / name).read_bytes() == (ROOT / name).read_bytes()


def test_the_slim_target_starts_and_its_health_check_follows_the_server(slim, tmp_path):
    stage, port = STAGES["gateway"], free_port()
    assert stage.environment["TOKENWAY_HOST"] == "0.0.0.0"
    environment = slim | {
        name: re.sub("^/", f"{tmp_path}/", value) for name, value in stage.environment.items()
    }
    environment |= {"TOKENWAY_HOST": "127.0.0.1", "TOKENWAY_PORT": str(port)}

    def is_healthy():
        check = subprocess.run(stage.health_check, env=environment, capture_output=True)
        return check.returncode == 0

    command = [*stage.entrypoint, SMOL, "--api-key=unused"]
    with Process([*command, "--engine=none"], port, environment, cwd=tmp_path) as server:
        assert "Hi" in server.wait().client.render(model=SMOL)["prompt"]
        assert is_healthy()
        assert_serves_the_page(server.client)
        server.popen.terminate()
        assert server.popen.wait(10) == 0
    # A gateway is no vLLM server, so with itself as upstream it is alive but not ready.
    with Process([*command, f"--upstream={server.client.url}"], port, environment) as server:
        server.wait("/live")
        assert not is_healthy()


def test_the_way_of_a_request_passes_its_tests_on_the_images_python(slim):
    """The other tests may run on another Python. This one adds to `slim`, so it is its last."""
    python = shutil.which("python", path=slim["PATH"])
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "--python", python]
    output([*install, "--constraint", ROOT / "constraints.txt", *TEST_PACKAGES], slim)
    files = [ROOT / "tests" / name for name in ON_THE_IMAGES_PYTHON]
    environment = {k: v for k, v in slim.items() if not k.startswith("PYTEST")}
    report = output([python, "-m", "pytest", "-m", "not slow", *files], environment)
    assert f"Python {PYTHON}." in report


def test_the_gpu_target_installs_nothing_that_would_replace_torch_or_cuda(context, tmp_path):
    environment = clean_python(tmp_path, "--without-pip")
    program, *arguments = STAGES["gpu"].install(context)
    command = [Path(sys.executable).with_name(program), *arguments]
    plan = output([*command, "--dry-run", "--python", tmp_path / "bin" / "python"], environment)
    added = set(re.findall(r"^ \+ (\S+)==(\S+)", plan, re.MULTILINE))
    assert "transformers" in dict(added)
    assert added <= PINS
    assert not [name for name, _ in added if name.startswith(GPU_PACKAGES)]


def test_the_default_target_is_on_the_pinned_vllm_and_runs_like_the_slim_one():
    name, gpu = list(STAGES.items())[-1]
    assert name == "gpu"
    assert gpu.base == f"vllm/vllm-openai:v{dict(PINS)['vllm']}"
    assert gpu.base == yaml.safe_load((CHART / "values.yaml").read_text())["image"]["vllm"]
    for keyword in ("USER", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT"):
        assert gpu.all(keyword) == STAGES["gateway"].all(keyword)
    assert int(gpu.all("USER")[-1].partition(":")[0]) > 0
    minutes = int(re.search(r"--start-period=(\d+)m", gpu.all("HEALTHCHECK")[-1])[1])
    ready_timeout = {"VLLM_ENGINE_READY_TIMEOUT_S": str(60 * minutes)}
    assert gpu.environment == STAGES["gateway"].environment | ready_timeout


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_the_default_store_is_on_a_volume_that_the_user_owns(stage):
    place, user = stage.environment["XDG_STATE_HOME"], stage.all("USER")[-1].partition(":")[0]
    # A change to a folder after VOLUME is lost.
    earlier = stage.instructions[: stage.instructions.index(("VOLUME", place))]
    assert any(re.search(f"--directory --owner {user} .* {place}$", rest) for _, rest in earlier)
