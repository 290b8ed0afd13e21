"""The engine's own flags. A line that was written for vLLM has others too."""

import argparse
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from tokenway.config.engine_flags import CHANGE_RESULTS, ENGINE_FLAGS, FOR_TRANSFORMERS
from tokenway.config.layers import OUR_FLAGS
from tokenway.config.vllm_flags import (
    MATRYOSHKA_KEYS,
    did_you_mean,
    find_flag,
    hf_overrides,
    is_flag,
)
from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError

logger = logging.getLogger(__name__)

_DTYPES = {"half": "float16", "float": "float32"}


class Options(NamedTuple):
    device: str
    dtype: str
    most_running: int
    processor: Json
    """Arguments for a vision model's processor."""


class GenerationOptions(NamedTuple):
    cache_bytes: int
    """For the states of the running sequences and the cached prefixes together."""
    caches_prefixes: bool
    logprobs_mode: str


def _in_full(word: str) -> str:
    written, equals, value = word.partition("=")
    flag = find_flag(written) if is_flag(word) else None
    if flag and flag.name in FOR_TRANSFORMERS:
        return f"--{'no-' * flag.is_off}{flag.name}{equals}{value}"
    return word


def _byte_count(text: str) -> int:
    """As in vLLM, 4g is 4 * 1000**3 and 4G is 4 * 1024**3."""
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kmgtKMGT]?)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 4G")
    number, unit = found.groups()
    power = " kmgt".index(unit.lower() or " ")
    return int(float(number) * (1024 if unit.isupper() else 1000) ** power)


def _parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="tokenway serve MODEL --", allow_abbrev=False, exit_on_error=False
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["auto", "float32", "float16", "bfloat16", *_DTYPES])
    parser.add_argument("--max-num-seqs", type=int, default=16)
    parser.add_argument("--mm-processor-kwargs", default="{}")
    parser.add_argument(
        "--logprobs-mode", choices=["raw_logprobs", "processed_logprobs"], default="raw_logprobs"
    )
    parser.add_argument("--kv-cache-memory-bytes", type=_byte_count, default="4G")
    parser.add_argument(
        "--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True
    )
    try:
        return parser.parse_known_args([_in_full(word) for word in words])
    except argparse.ArgumentError as error:
        raise SetupError(f"The transformers engine refuses its flags: {error}") from None


def read_generation_options(words: Sequence[str]) -> GenerationOptions:
    given, _ = _parse(words)
    return GenerationOptions(
        given.kv_cache_memory_bytes, given.enable_prefix_caching, given.logprobs_mode
    )


def read_options(words: Sequence[str]) -> Options:
    given, others = _parse(words)
    if others and not is_flag(others[0]):
        raise SetupError(f"The transformers engine does not take {others[0]}.")
    for written in (word.partition("=")[0] for word in others if is_flag(word)):
        if not (flag := find_flag(written)):
            raise SetupError(
                f"The transformers engine does not take {written}."
                f"{did_you_mean(written, [*OUR_FLAGS, *ENGINE_FLAGS])} If it is a flag of vLLM's, "
                "leave it out, or use vLLM: --engine vllm or --upstream URL."
            )
        if flag.name == "hf-overrides" and hf_overrides(others).keys() <= MATRYOSHKA_KEYS:
            continue
        if flag.name in CHANGE_RESULTS and not flag.is_off:
            raise SetupError(
                f"The transformers engine cannot honour {written}. Leave it out, or use vLLM: "
                "--engine vllm or --upstream URL."
            )
        logger.info("%s is not needed: it tunes vLLM, and the engine is transformers", written)
    # Most CPUs only emulate half precision: it is slower there, and coarser.
    dtype = given.dtype or ("float32" if given.device == "cpu" else "auto")
    processor = _processor_options(given.mm_processor_kwargs)
    return Options(given.device, _DTYPES.get(dtype, dtype), max(1, given.max_num_seqs), processor)


def _processor_options(text: str) -> Json:
    with suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise SetupError("--mm-processor-kwargs takes a JSON object.")
