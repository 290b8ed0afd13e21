"""Which engine the settings ask for."""

import logging
import subprocess
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tokenway.config.layers import MODEL_FIELDS, SERVER_FIELDS, flag_of
from tokenway.config.settings import PipelineSettings
from tokenway.config.vllm_flags import FIT_TO_MEMORY, IMPOSSIBLE, RENAMED, find_flag, is_flag
from tokenway.core.errors import SetupError
from tokenway.core.location import beside_gguf, is_in_bucket
from tokenway.core.registry import Registry
from tokenway.engines.base import Engine
from tokenway.engines.vllm.link import EngineLink
from tokenway.engines.vllm.release import IN_PROCESS, WORKERS, relying_on_vllm
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.files import read_model_files

if TYPE_CHECKING:
    from tokenway.engines.vllm.shared import SharedEngine

logger = logging.getLogger(__name__)

ENGINES: Registry[type[Engine]] = Registry(
    "engine",
    "tokenway.engines",
    {
        "vllm": "tokenway.engines.vllm.engine:VllmEngine",
        "transformers": "tokenway.engines.transformers.engine:TransformersEngine",
        "remote": "tokenway.engines.replicas.pool:Pool",
        "none": "tokenway.engines.base:NoEngine",
    },
)
_NEEDS = {"vllm": ("vllm", "vllm"), "transformers": ("torch", "local")}


_FIND_DEVICE = """
import sys, torch
if not torch.cuda.device_count():
    from vllm.platforms import current_platform
    sys.exit(current_platform.is_unspecified())
"""


@cache
def _vllm_has_device() -> bool:
    """A GPU, or whatever else this build of vLLM or one of its plugins is for."""
    # In a process of its own: counting can initialise CUDA, which vLLM must do itself.
    command = [sys.executable, "-c", _FIND_DEVICE]
    return not subprocess.run(command, capture_output=True, check=False).returncode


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
    if any(word.partition("=")[0] == "--device" for word in settings.engine_args):
        return "transformers", "--device is a flag of that engine"
    if not _vllm_has_device():
        return "transformers", "vLLM is installed but sees no GPU"
    return "vllm", "vLLM is installed and has a device"


def _check_is_installed(name: str) -> None:
    if name in _NEEDS and not find_spec(_NEEDS[name][0]):
        raise SetupError(
            f"The {name} engine needs tokenway's `{_NEEDS[name][1]}` extra. "
            "Install it, or give --upstream URL."
        )


def create_shared_engine(settings: PipelineSettings, workers: int) -> "SharedEngine":
    """For the supervisor of several workers, each of which gives a link to `create_engine`."""
    name, reason = _choose(settings)
    if name != "vllm":
        raise SetupError(
            f"--workers needs vLLM or --upstream: with the {name} engine, each worker would load "
            f"the model again. That is the engine because {reason}."
        )
    _check_is_installed(name)
    read_model_files(*settings.location)  # For our own errors, which name the cause.
    logger.info("engine: %s for %d workers, because %s", name, workers, reason)
    with relying_on_vllm(*WORKERS):
        from tokenway.engines.vllm.shared import SharedEngine

        return SharedEngine(settings, workers)


def create_engine(
    settings: PipelineSettings, model_format: ModelFormat, link: EngineLink | None = None
) -> Engine:
    name, reason = ("vllm", "the supervisor has started it") if link else _choose(settings)
    _check_is_installed(name)
    if settings.engine_args and name == "remote":
        raise SetupError(
            f"{settings.engine_args[0]} is for an engine in this process. With --upstream, give it "
            "to `vllm serve` on the replicas."
        )
    if name in ("transformers", "none"):
        _check_are_for_engine(settings.engine_args)
    if name == "transformers":
        _check_has_plain_weights(settings, model_format)
    if settings.engine_args and name == "none":
        logger.info("the engine's flags are not needed: there is no engine")
    with relying_on_vllm(*IN_PROCESS) if name == "vllm" else nullcontext():
        kind = ENGINES[name]
    if settings.lora_modules and not kind.takes_adapters:
        raise SetupError(
            f"The {name} engine loads no adapters. Give --lora-modules to `vllm serve`: those that "
            "replicas list are served."
        )
    if (
        settings.is_in_process
        and not kind.takes_pairs_as_text
        and _needs_pair_template(settings, model_format)
    ):
        raise SetupError(
            "This model ranks with a prompt around the query and the document, which only vLLM's "
            "server writes. Run `vllm serve` with it, and give its address to --upstream."
        )
    logger.info("engine: %s, because %s", name, reason)
    if link:
        from tokenway.engines.vllm.engine import VllmEngine

        return VllmEngine(settings, model_format, link)
    return kind(settings, model_format)


def _check_are_for_engine(words: Sequence[str]) -> None:
    """These engines pass over vLLM's flags, and must not pass over a key or a template."""
    ours = {flag_of(name) for name in MODEL_FIELDS | SERVER_FIELDS} - {"--served-model-name"}
    ours |= {f"--{name}" for name in ("model", "config", *RENAMED, *IMPOSSIBLE)}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        written, _, value = word.partition("=")
        flag = find_flag(written) if is_flag(word) else None
        name = f"--{flag.name}" if flag else written.replace("_", "-")
        is_left_to_engine = (
            name == "--max-model-len" and (value or following).lower() in FIT_TO_MEMORY
        )
        if name in ours and not is_left_to_engine:
            raise SetupError(f"{written} is not one of the engine's flags. Give it before --.")


def _check_has_plain_weights(settings: PipelineSettings, model_format: ModelFormat) -> None:
    if is_in_bucket(settings.model):
        kind, instead = "from object storage", "a folder with a copy of it"
    elif beside_gguf(settings.model):
        kind, instead = "in GGUF", "the model that it was made from"
    elif model_format.files.verifier:
        kind, instead = "that is a speculator", f"its verifier, {model_format.files.verifier}"
    else:
        return
    raise SetupError(
        f"The transformers engine loads no model {kind}. Name {instead}, or use vLLM: "
        "--engine vllm or --upstream URL."
    )


def _needs_pair_template(settings: PipelineSettings, model_format: ModelFormat) -> bool:
    """Unlike a cross-encoder's, a chat model's tokenizer puts nothing between two texts."""
    if model_format.purpose != "rank":
        return False
    added = model_format.vocabulary.tokenizer.num_special_tokens_to_add
    return bool(settings.chat_template) or added(True) == added(False)
