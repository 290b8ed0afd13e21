"""Which engine the settings ask for."""

import logging
import subprocess
import sys
from importlib.util import find_spec

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError
from tokenway.core.registry import Registry
from tokenway.engines.base import Engine
from tokenway.formats.model_format import ModelFormat

logger = logging.getLogger(__name__)

ENGINES: Registry[type[Engine]] = Registry(
    "engine",
    "tokenway.engines",
    {
        "vllm": "tokenway.engines.vllm.engine:VllmEngine",
        "transformers": "tokenway.engines.transformers.engine:TransformersEngine",
        "remote": "tokenway.engines.upstream.pool:Pool",
        "none": "tokenway.engines.base:NoEngine",
    },
)
_NEEDS = {"vllm": ("vllm", "vllm"), "transformers": ("torch", "local")}


def _sees_gpu() -> bool:
    # In a process of its own: counting can initialise CUDA, which vLLM must do itself.
    program = "import sys, torch; sys.exit(not torch.cuda.device_count())"
    return not subprocess.run([sys.executable, "-c", program], check=False).returncode


def _choose(settings: PipelineSettings) -> tuple[str, str]:
    if settings.upstream:
        if settings.engine not in ("auto", "remote"):
            raise SetupError(f"--upstream cannot be used with --engine {settings.engine}.")
        return "remote", "--upstream is given"
    if settings.engine == "remote":
        raise SetupError("--engine remote needs --upstream URL.")
    if settings.engine != "auto":
        return settings.engine, "--engine names it"
    if not find_spec("vllm"):
        return "transformers", "vLLM is not installed"
    if not _sees_gpu():
        return "transformers", "vLLM is installed but sees no GPU"
    return "vllm", "vLLM is installed and sees a GPU"


def is_in_process(settings: PipelineSettings) -> bool:
    return not settings.upstream and settings.engine not in ("none", "remote")


def create_engine(settings: PipelineSettings, model: ModelFormat) -> Engine:
    name, reason = _choose(settings)
    if name in _NEEDS and not find_spec(_NEEDS[name][0]):
        raise SetupError(
            f"The {name} engine needs tokenway's `{_NEEDS[name][1]}` extra. "
            "Install it, or give --upstream URL."
        )
    if settings.engine_args and name in ("remote", "none"):
        raise SetupError(f"Flags after -- are for an engine in this process, not for {name!r}.")
    logger.info("engine: %s, because %s", name, reason)
    return ENGINES[name](settings, model)
