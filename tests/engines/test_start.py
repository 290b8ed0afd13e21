import asyncio
import sys

import pytest

from tests.support import models
from tests.support.engine import ScriptedEngine
from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError
from tokenway.engines import choose
from tokenway.gateway import loading


def test_an_engine_that_fails_to_start_is_closed(monkeypatch):
    closed = []

    class Failing(ScriptedEngine):
        async def start(self):
            raise SetupError("Out of memory.")

        async def close(self):
            closed.append(self)

    monkeypatch.setattr(
        loading, "create_engine", lambda settings, model, link: Failing(settings, model)
    )
    with pytest.raises(SetupError, match="Out of memory"):
        asyncio.run(loading.Loader().load([PipelineSettings(model=models.folder("qwen"))]))
    assert len(closed) == 1


@pytest.mark.slow
def test_looking_for_a_gpu_does_not_touch_cuda_in_this_process(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose._vllm_has_device.__wrapped__() is False


@pytest.mark.parametrize("words", [["--served-model-name", "m"], ["--served_model_name=m"]])
def test_a_served_name_among_the_engines_flags_is_the_name(words):
    assert PipelineSettings(model="org/model", engine_args=["--seed", "1", *words]).name == "m"
