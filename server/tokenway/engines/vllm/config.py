"""Builds and starts vLLM's engine as `vllm serve` would from the same flags."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NoReturn

from vllm import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from tokenway.config.layers import OUR_FLAGS
from tokenway.config.settings import PipelineSettings
from tokenway.config.vllm_flags import did_you_mean, is_flag
from tokenway.core.errors import SetupError
from tokenway.core.location import beside_gguf
from tokenway.engines.vllm import release
from tokenway.engines.vllm.link import EngineLink
from tokenway.tokens.remote import cached_folder, is_refusal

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

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Namespace, Any]:
        """vLLM's `parse_args` calls this, after it has resolved underscores and keys."""
        arguments, left = super().parse_known_args(args, namespace)
        if unknown := next(filter(is_flag, left), None):  # Its value may be a secret.
            raise SetupError(_advice(unknown.partition("=")[0], _flags_of(self)))
        return arguments, left


def _flags_of(parser: ArgumentParser) -> set[str]:
    return set(parser._option_string_actions)


def _advice(flag: str, for_engine: set[str]) -> str:
    if flag.lstrip("-") in OUR_FLAGS:
        return f"{flag} is not one of the engine's flags. Give it before --."
    with suppress(ImportError):
        from vllm.entrypoints.common.cli_args import make_arg_parser

        if flag in _flags_of(make_arg_parser(FlexibleArgumentParser())):
            return (
                f"{flag} is for vLLM's own HTTP server, whose place tokenway takes. Leave it out, "
                "or run `vllm serve` with it and give its address to --upstream."
            )
    hint = did_you_mean(flag, [*OUR_FLAGS, *(known.lstrip("-") for known in for_engine)])
    return f"Neither tokenway nor vLLM {release.installed()} has the flag {flag}.{hint}"


def _without_idle_negations(words: Sequence[str], parser: ArgumentParser) -> list[str]:
    """A file's `false` has become `--no-NAME`, which vLLM lacks for some switches that are off."""
    flags = parser._option_string_actions
    switches = {flag for flag, action in flags.items() if action.nargs == 0}
    kept: list[str] = []
    for word in words:
        switch = word.replace("--no-", "--", 1)
        if word.startswith("--no-") and word not in flags and switch in switches:
            kept = [earlier for earlier in kept if earlier != switch]
        else:
            kept.append(word)
    return kept


def parse_flags(settings: PipelineSettings) -> Namespace:
    parser = AsyncEngineArgs.add_cli_args(_Parser(prog="tokenway serve MODEL --"))
    words = _without_idle_negations(settings.engine_args, parser)
    arguments: Namespace = parser.parse_args(words)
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
    try:
        return engine_args, engine_args.create_engine_config(usage_context=_USAGE)
    except (OSError, ValueError) as error:
        if is_refusal(error) and (folder := cached_folder(arguments.model, arguments.revision)):
            logger.warning("the hub denies access, so vLLM loads the cached %s", folder)
            from_cache = Namespace(**vars(arguments) | {"model": str(folder)})
            return engine_config(from_cache, workers, index)
        if beside_gguf(arguments.model) and not find_spec("vllm_gguf_plugin"):
            raise SetupError(f"Install vllm-gguf-plugin, which reads GGUF: {error}") from None
        raise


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
