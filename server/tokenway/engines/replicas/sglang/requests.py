"""A request in SGLang's terms, and what SGLang cannot do with one."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import orjson

from tokenway.core.conversation import Image, Json
from tokenway.core.errors import InvalidRequest
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest
from tokenway.engines.replicas.http import Body
from tokenway.engines.replicas.identity import Served
from tokenway.engines.replicas.wire import JSON_OPTIONS, UNWATCHED_TOKENS, with_images
from tokenway.engines.vllm_params import SMALLEST_TOP_P, banned_sequences
from tokenway.tokens.encoder import Encoder

_HIGHEST_REPETITION_PENALTY = 2
_DECISIVE_BIAS = 1000.0
"""It outweighs any logit, and leaves four decimals of it in single precision."""
_LOWEST_TEMPERATURE = 1e-6
"""Below it, SGLang takes the likeliest token."""


class Setup(NamedTuple):
    """How a replica was started."""

    served: Served = Served("", "")
    context_length: int = 0
    ranks: int = 1
    takes_seeds: bool = False
    sends_deltas: bool = True
    tells_experts: bool = False
    can_sleep: bool = False
    keeps_weights_asleep: bool = False
    priority_sign: int = 0
    """0 if it has no priorities. Ours are vLLM's, where the lowest goes first."""
    tempers_logprobs: bool | None = None
    """None until a trial has told, since a variable of its environment decides it."""

    def updated(self, info: Json) -> Self:
        """From /server_info, the one route whose names new weights do not replace by their path."""
        sign = 1 if info.get("schedule_low_priority_values_first") else -1
        return self._replace(
            served=Served(str(info["served_model_name"]), str(info["model_path"])),
            # The cache's size bounds it too, and SGLang keeps a few places to itself.
            context_length=int(info["max_req_input_len"]) + 1,
            ranks=(info.get("dp_size") or 1) * (info.get("attn_dp_size") or 1),
            takes_seeds=bool(info.get("enable_deterministic_inference")),
            sends_deltas=bool(info.get("incremental_streaming_output")),
            tells_experts=bool(info.get("enable_return_routed_experts")),
            can_sleep=bool(info.get("enable_memory_saver")),
            keeps_weights_asleep=bool(info.get("enable_weights_cpu_backup")),
            priority_sign=sign if info.get("enable_priority_scheduling") else 0,
        )


def refusal_of(sampling: Sampling, encoder: Encoder) -> InvalidRequest | None:
    if sampling.repetition_penalty > _HIGHEST_REPETITION_PENALTY:
        message = f"SGLang takes a `repetition_penalty` of at most {_HIGHEST_REPETITION_PENALTY}."
        return InvalidRequest(message, "repetition_penalty")
    if any(len(ids) > 1 for ids in banned_sequences(sampling.bad_words or (), encoder)):
        return InvalidRequest(
            "SGLang can ban only words of one token. Leave the longer ones out of `bad_words`, "
            "or serve the model on vLLM.",
            "bad_words",
        )
    return None


def shortfalls_of(sampling: Sampling, setup: Setup, *, has_grammar: bool) -> dict[str, str]:
    found = {}
    if sampling.seed is not None and not (setup.takes_seeds or _is_greedy(sampling)):
        found["seed"] = (
            "SGLang ignores `seed` unless it runs with --enable-deterministic-inference."
        )
    if sampling.repetition_penalty != 1:
        found["repetition_penalty"] = (
            "SGLang applies `repetition_penalty` to the reply's tokens, and not to the prompt's."
        )
    if _has_biased_logits(sampling, has_grammar):
        found["logprobs"] = "SGLang's `logprobs` are those after penalties, biases and grammars."
    elif _is_tempered(sampling, setup):
        found["logprobs"] = (
            "SGLang's `logprobs` are those after the temperature, unless it runs with "
            "SGLANG_RETURN_ORIGINAL_LOGPROB=1."
        )
    return found


def logprobs_mode(sampling: Sampling, setup: Setup, *, has_grammar: bool) -> str | None:
    """SGLang takes them midway through sampling, so the request decides if vLLM has a name."""
    if not (_has_biased_logits(sampling, has_grammar) or _is_tempered(sampling, setup)):
        return "raw_logprobs"
    is_cut = _is_greedy(sampling) or sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
    has_temperature = sampling.temperature == 1 or setup.tempers_logprobs
    return "processed_logprobs" if has_temperature and not is_cut else None


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _LOWEST_TEMPERATURE or sampling.top_k == 1


def _is_tempered(sampling: Sampling, setup: Setup) -> bool:
    is_plain = sampling.temperature == 1 or _is_greedy(sampling)
    return not is_plain and setup.tempers_logprobs is not False


def _has_biased_logits(sampling: Sampling, has_grammar: bool) -> bool:
    penalties = (sampling.presence_penalty, sampling.frequency_penalty, sampling.min_tokens)
    lists = (sampling.logit_bias, sampling.allowed_token_ids, sampling.bad_words)
    return has_grammar or any(penalties) or any(lists) or sampling.repetition_penalty != 1


def request_fields(request: EngineRequest, setup: Setup, encoder: Encoder) -> Json:
    sampling = request.sampling
    fields: Json = {
        # SGLang aborts every request whose id starts with the given one, and takes no id twice.
        "rid": f"{request.id}:{secrets.token_hex(4)}",
        "input_ids": np.frombuffer(request.prompt, dtype=np.uint32),
        "sampling_params": _sampling_params(request, setup, encoder),
        "cache_salt": request.cache_salt,
        "lora_path": request.adapter,
        "priority": request.priority * setup.priority_sign if setup.priority_sign else None,
    }
    if sampling.logprobs is not None or sampling.prompt_logprobs is not None:
        fields["return_logprob"] = True
        fields["top_logprobs_num"] = max(sampling.logprobs or 0, sampling.prompt_logprobs or 0)
    if sampling.prompt_logprobs is not None:
        fields["logprob_start_len"] = 0
    if setup.tells_experts:
        fields["return_routed_experts"] = True
        fields["routed_experts_start_len"] = sampling.routed_experts_prompt_start or 0
    return fields


def _sampling_params(request: EngineRequest, setup: Setup, encoder: Encoder) -> Json:
    """Every value is explicit, since a replica may have defaults of its own."""
    sampling = request.sampling
    return {
        "max_new_tokens": sampling.max_tokens,
        "min_new_tokens": sampling.min_tokens,
        # Under `top_k` 1, a temperature would show in the logprobs in some batches only.
        "temperature": 0 if _is_greedy(sampling) else sampling.temperature,
        "top_p": max(sampling.top_p, SMALLEST_TOP_P),
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": _biases(sampling, encoder) or None,
        "sampling_seed": sampling.seed if setup.takes_seeds else None,
        "stop": None,
        "stop_token_ids": sampling.stop_token_ids,
        "ignore_eos": sampling.ignore_eos,
        "stream_interval": 1 if request.is_watched else UNWATCHED_TOKENS,
        "n": 1,
    }


def _biases(sampling: Sampling, encoder: Encoder) -> dict[int, float]:
    """SGLang has no lists of tokens to allow or to ban, but a bias does the same."""
    biases, decisive = (
        dict(sampling.logit_bias or {}),
        _DECISIVE_BIAS * max(1, sampling.temperature),
    )
    for id in {*(sampling.allowed_token_ids or ())}:
        biases[id] = biases.get(id, 0) + decisive
    for ids in banned_sequences(sampling.bad_words or (), encoder):
        biases[ids[0]] = -decisive
    return biases


def to_body(fields: Json, images: Sequence[Image]) -> Body:
    body = orjson.dumps(fields, option=JSON_OPTIONS)
    return with_images(body, b"image_data", images) if images else body
