"""Runs the manual's examples as a reader would, on real weights. See tests/support/manual.py."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.deploy.tools import run
from tests.support.gateway import Process, free_port
from tests.support.manual import PAGES, blocks_of, fits
from tests.support.models import ROOT

pytestmark = pytest.mark.slow

ADDRESS = "http://127.0.0.1:8000"
SERVES = re.compile(r"(\w+=\S+ )*tokenway serve ")
USUAL_SERVER = blocks_of("docs/serving.md")[0].code
"""The one that a page uses until it starts its own."""
EXAMPLES = {
    str(page.relative_to(ROOT)): [block for block in blocks_of(page) if not block.excuse]
    for page in PAGES
}


def environment():
    variables = {name: v for name, v in os.environ.items() if not name.startswith("TOKENWAY_")}
    return variables | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def serve(command):
    port = free_port()
    variables = environment() | {"TOKENWAY_PORT": str(port)}
    return Process(["bash", "-c", command], port, variables, inherit=False)


@pytest.fixture(scope="module")
def usual_server():
    with serve(USUAL_SERVER) as server:
        yield server.wait()


def run_shell(code):
    command = ["bash", "-euo", "pipefail", "-c", code]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [page for page in EXAMPLES if EXAMPLES[page]])
def test_the_examples_run_and_print_what_is_shown(
    page, usual_server, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    server, names = usual_server, {}
    with ExitStack() as servers:
        for block in EXAMPLES[page]:
            # That script would first install into .venv, under the feet of the other tests.
            code = block.code.replace("scripts/serve", "tokenway serve")
            code = code.replace(ADDRESS, server.client.url)
            if block.file:
                Path(block.file).write_text(code, encoding="utf-8")
            elif code == USUAL_SERVER:
                server = usual_server
            elif SERVES.match(code):
                server = servers.enter_context(serve(code)).wait()
            else:
                if block.language == "python":
                    exec(compile(code, str(block), "exec"), names)
                output = capsys.readouterr().out if block.language == "python" else run_shell(code)
                assert fits(output, block.output or ""), f"{block} printed:\n{output}"


@pytest.mark.deploy
def test_the_chart_renders_for_each_command_that_needs_a_cluster(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = [b for page in PAGES for b in blocks_of(page) if "cluster" in (b.excuse or "")]
    commands = [shlex.split(command) for block in blocks for command in block.commands]
    assert commands
    for _, verb, *words in commands:
        assert verb == "install"
        assert "kind: Deployment" in run("helm", "template", *words)
