"""Each folder beside this file holds what one release offered, and files that it wrote."""

import json
import shutil
from pathlib import Path

import pytest

from tests.compatibility.surface import surface
from tests.support import models
from tests.support.engine import ScriptedEngine
from tests.support.gateway import run_batch
from tests.support.requests import THINK, user
from tokenway.config.settings import PipelineSettings

HERE = Path(__file__).parent


@pytest.fixture
def release():
    """The one that brought the formats of batch files and of thoughts."""
    return HERE / "4cead91"


@pytest.mark.parametrize("release", [HERE / "4cead91", HERE / "6e4b77f"], ids=lambda f: f.name)
def test_all_that_it_offered_is_still_there(release):
    offered = set((release / "surface.txt").read_text(encoding="utf-8").splitlines())
    assert sorted(offered - surface()) == []


def test_its_batch_output_is_resumed(release, tmp_path):
    """The release ran all lines but the last. Among them are bad ones, with and without an id."""
    target = Path(shutil.copy(release / "batch-output.jsonl", tmp_path))
    written = target.read_bytes()
    settings, model = PipelineSettings(model="m"), models.model("qwen")
    engine = ScriptedEngine(settings, model)
    engine.play("Hello")
    run_batch(engine, release / "batch-input.jsonl", target)
    assert target.read_bytes().startswith(written)
    added = json.loads(target.read_bytes().removeprefix(written))
    assert (added["custom_id"], added["response"]["status_code"]) == ("last", 200)


def test_its_encrypted_content_gives_the_thought_back(release, gateway):
    stored = json.loads((release / "thought.json").read_bytes())
    client = gateway("v32")
    items = [
        user("Go"),
        {"type": "reasoning", "summary": [], "encrypted_content": stored["encrypted_content"]},
        {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "Done"},
    ]
    client.ok("/v1/responses", input=items, **THINK)
    prompt = client.engine.model_format.vocabulary.decode_text(client.engine.requests[-1].prompt)
    assert f"<think>{stored['text']}</think>" in prompt
