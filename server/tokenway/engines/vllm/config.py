"""Builds and starts vLLM's engine as `vllm serve` would from the same flags."""

import logging
import os
from argparse import Namespace
from typing import Any, NoReturn

from vllm import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError
from tokenway.engines.vllm.link import EngineLink

logger = logging.getLogger(__name__)

# These would change the prompt or the defaults behind the gateway's back, or do nothing.
_OURS = ("model", "tokenizer", "revision", "generation_config", "override_generation_config")
_PASSED_ON = ("tokenizer_revision", "runner", "convert")
_USAGE = UsageContext.OPENAI_API_SERVER
"""The default batch sizes depend on this: without it an H100 runs an eighth of the sequences."""


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        """Without the usage, which fills several screens."""
        raise SetupError(f"vLLM refuses its flags: {message}")


def parse_flags(settings: PipelineSettings) -> Namespace:
    parser = AsyncEngineArgs.add_cli_args(_Parser(prog="tokenway serve MODEL --"))
    arguments: Namespace = parser.parse_args(settings.engine_args)
    for name in _OURS:
        if getattr(arguments, name) != parser.get_default(name):
            flag = "--" + name.replace("_", "-")
            raise SetupError(f"Give {flag} before --: tokenway reads the model's files itself.")
    if arguments.served_model_name not in (None, [settings.name], settings.names):
        raise SetupError("Give --served-model-name once, before --.")
    if settings.max_model_len and arguments.max_model_len not in (None, settings.max_model_len):
        logger.warning("--max-model-len is given twice; the one before -- counts")
    if arguments.otlp_traces_endpoint:
        logger.info("--otlp-traces-endpoint is for the engine; for requests, give --otlp-endpoint")
    _keep_xgrammar(arguments.structured_outputs_config)
    arguments.model, arguments.revision = settings.model, settings.revision
    arguments.tokenizer = settings.tokenizer
    for name in _PASSED_ON:
        if (value := getattr(settings, name)) not in (None, "auto"):
            setattr(arguments, name, value)
    if settings.lora_modules:
        arguments.enable_lora = True
    arguments.served_model_name = [settings.name]
    arguments.trust_remote_code |= settings.trust_remote_code
    arguments.max_model_len = settings.max_model_len or arguments.max_model_len
    arguments.max_logprobs = settings.most_logprobs
    return arguments


def _keep_xgrammar(config: Any) -> None:
    """No other backend reads our grammars, so every request with one would fail."""
    if config.backend not in ("auto", "xgrammar"):
        logger.info("the backend %s is not needed: grammars are for xgrammar", config.backend)
        config.backend, config.disable_additional_properties = "auto", False


def engine_config(arguments: Namespace, workers: int = 1, index: int = 0) -> tuple[Any, Any]:
    """The `AsyncEngineArgs` and the `VllmConfig` of one worker, or with -1, of their supervisor."""
    # A forked engine would inherit our sockets, and whatever has touched CUDA.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    engine_args = AsyncEngineArgs.from_cli_args(arguments)
    engine_args._api_process_count, engine_args._api_process_rank = workers, index
    return engine_args, engine_args.create_engine_config(usage_context=_USAGE)


def start_engine(arguments: Namespace, link: EngineLink | None = None) -> Any:
    """Returns an `AsyncLLM`, once its engine process is up. With a link, it starts none."""
    count, index = (link.count, link.index) if link else (1, 0)
    engine_args, config = engine_config(arguments, count, index)
    return AsyncLLM.from_vllm_config(
        config,
        usage_context=_USAGE,
        enable_log_requests=engine_args.enable_log_requests,
        aggregate_engine_logging=engine_args.aggregate_engine_logging,
        disable_log_stats=engine_args.disable_log_stats,
        client_addresses=link.addresses if link else None,
        client_count=count,
        client_index=index,
    )
