"""A model's files are read whole, or the message says what is missing."""

import dataclasses
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import models
from tests.support.engine import ScriptedEngine
from tokenway.config.settings import PipelineSettings
from tokenway.core.adjustments import Adjustments
from tokenway.core.errors import SetupError
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.pipeline import Pipeline
from tokenway.pipeline.task import RawPrompts, Scope, Task
from tokenway.tokens.files import read_model_files


@pytest.mark.slow
@pytest.mark.parametrize(("status", "is_mirror"), [(404, False), (404, True), (503, False)])
def test_a_hub_that_fails_on_the_generation_config_is_not_taken_to_lack_it(
    tmp_path, monkeypatch, status, is_mirror
):
    """The hub is a stand-in on loopback, and the other files are in the cache."""
    commit, repository = "a" * 40, tmp_path / "models--org--model"
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    for file in Path(models.folder("qwen")).iterdir():
        if file.name != "generation_config.json":
            (snapshot / file.name).write_bytes(file.read_bytes())

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_failing = "generation_config" in self.path and status != 404
            self.send_response(status if is_failing else 404)
            if not (is_failing or (is_mirror and "generation_config" in self.path)):
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Retry-After", "0")
            self.end_headers()

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        try:
            if status == 404:
                assert read_model_files("org/model", commit).generation_config == {}
            else:
                with pytest.raises(SetupError, match=r"generation_config\.json"):
                    read_model_files("org/model", commit)
        finally:
            hub.shutdown()


@pytest.mark.parametrize("source", ["", " \n", "{# later #}", "{{ bos_token }}"])
def test_a_template_that_writes_nothing_is_refused(tmp_path, source):
    (tmp_path / "empty.jinja").write_text(source)
    with pytest.raises(SetupError, match="writes no text"):
        models.model("llama", chat_template=str(tmp_path / "empty.jinja"))


def pipeline_with(**generation_config):
    settings = PipelineSettings(model="m")
    files = dataclasses.replace(models.files("qwen"), generation_config=generation_config)
    model = ModelFormat(settings, files)
    return Pipeline(settings, model, ScriptedEngine(settings, model))


def test_the_penalties_of_the_generation_config_are_defaults_too():
    pipeline = pipeline_with(presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.1)
    task = Task(RawPrompts(["a"]), {"frequency_penalty": 0})
    job = pipeline.job(task, Scope(), Adjustments())
    sampling = job.choices[0]._first_request.sampling
    assert (sampling.presence_penalty, sampling.frequency_penalty) == (1.5, 0)
    assert sampling.repetition_penalty == 1.1


@pytest.mark.parametrize("config", [{"temperature": 5}, {"top_k": "9"}, {"repetition_penalty": 0}])
def test_a_default_that_would_kill_an_engine_stops_the_start(config):
    with pytest.raises(SetupError, match=next(iter(config))):
        pipeline_with(**config)
