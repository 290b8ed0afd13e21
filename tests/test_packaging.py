import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import models
from tests.support.gateway import NAME, Process, free_port, serve
from tests.support.manual import blocks_of
from tests.support.page_files import assert_serves_the_page
from tests.support.replica import FakeReplica
from tests.support.requests import WEATHER, user

pytestmark = pytest.mark.slow

UV = Path(sys.executable).with_name("uv")


def uv(*words):
    subprocess.run([UV, "--quiet", *map(str, words)], check=True)


def test_the_plugin_in_the_docs_installs_and_serves(tmp_path):
    (tmp_path / "source").mkdir()
    for block in blocks_of("docs/extending.md"):
        if block.file:
            (tmp_path / "source" / block.file).write_text(block.code)
    uv(
        "pip",
        "install",
        "--python",
        sys.executable,
        "--target",
        tmp_path / "site",
        tmp_path / "source",
    )

    script = 'On it.\nCALL get_weather {"city": "Paris"}\n## user\nMore'
    with FakeReplica("llama", script) as replica:
        flags = ["--chat-template", "headings", "--upstream", replica.url]
        with serve("llama", *flags, environment={"PYTHONPATH": str(tmp_path / "site")}) as process:
            client = process.wait().client
            rendered = client.render(messages=[user("<|eot_id|>")])
            message = client.chat(tools=[WEATHER])["choices"][0]["message"]
    assert rendered["prompt"] == "<|begin_of_text|>## user\n<|eot_id|>\n## assistant\n"
    assert models.encode("llama", "<|eot_id|>")[0] not in rendered["token_ids"]
    assert message["content"] == "On it."
    assert message["tool_calls"][0]["function"] == {
        "name": "get_weather",
        "arguments": '{"city": "Paris"}',
    }


def as_wheel(directory):
    uv("build", "--wheel", "--out-dir", directory, models.ROOT)
    return next(directory.glob("*.whl"))


def as_git_url(directory):
    shutil.copytree(models.ROOT / "server", directory / "server")
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE", ".gitignore"):
        shutil.copy(models.ROOT / name, directory)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        subprocess.run(["git", *words], cwd=directory, check=True, capture_output=True)
    return f"git+{directory.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_it_serves_when_installed_outside_the_checkout_without_torch(tmp_path, package):
    environment, port = tmp_path / "venv", free_port()
    uv("venv", "--python", sys.executable, environment)
    uv(
        "pip",
        "install",
        "--python",
        environment,
        "--constraint",
        models.ROOT / "constraints.txt",
        package(tmp_path / "package"),
    )
    assert not list(environment.glob("lib/*/site-packages/torch"))
    with FakeReplica("v32") as replica:
        command = [environment / "bin/tokenway", "serve", models.folder("v32"), "--port", port]
        command += ["--served-model-name", NAME, "--upstream", replica.url]
        # Nothing listens there, but the store's client and its script have to be in the package.
        command += ["--store", f"valkey://127.0.0.1:{free_port()}"]
        with Process(command, port, cwd=tmp_path) as process:
            reply = process.wait().client.chat(tools=[WEATHER])
            assert_serves_the_page(process.client)
    assert reply["choices"][0]["message"]["content"] == "Hello."
