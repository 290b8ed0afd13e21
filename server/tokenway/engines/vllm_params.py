"""A request in vLLM's terms, for the engine in this process and for replicas alike."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any

from tokenway.core.conversation import Json
from tokenway.core.errors import Aborted, ContextOverflow, GenerationFailed, InvalidRequest
from tokenway.core.sampling import LOWEST_LOGPROB, Logprob, Sampling
from tokenway.engines.base import EngineRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.encoder import Encoder

_FIELDS = [field.name for field in fields(Sampling)]
_MOST_LISTED_IDS = 1024
_MOST_BAD_WORDS, _MOST_BAD_TOKENS = 128, 1024
_MOST_STOP_IDS = 128
SMALLEST_TOP_P = 1e-30
"""It keeps the likeliest token alone. In single precision less could be 0, which is forbidden."""


def check_for_vllm(
    request: EngineRequest, model_format: ModelFormat, context_length: int | None
) -> None:
    """Refuses what vLLM's frontends let through, and what then kills its engine.

    The GPU sampler has tables of fixed sizes. The engine also validates sampling values as it
    decodes them, and the Rust frontend does not validate all of them before.
    """
    sampling, stop_ids = request.sampling, {*request.sampling.stop_token_ids}
    for param in ("logit_bias", "allowed_token_ids"):
        if len(getattr(sampling, param) or ()) > _MOST_LISTED_IDS:
            raise InvalidRequest(f"vLLM takes at most {_MOST_LISTED_IDS} `{param}` entries.", param)
    # With `min_tokens`, the model's own stop ids are masked even under `ignore_eos`.
    if len(stop_ids | model_format.stop_ids if sampling.min_tokens else stop_ids) > _MOST_STOP_IDS:
        raise InvalidRequest(
            f"vLLM takes at most {_MOST_STOP_IDS} `stop_token_ids`, the model's own "
            f"{len(model_format.stop_ids)} included.",
            "stop_token_ids",
        )
    if context_length and sampling.min_tokens > context_length - len(request.prompt):
        raise InvalidRequest("`min_tokens` is more than the context has room for.", "min_tokens")
    words = sampling.bad_words or ()
    if (
        2 * len(words) > _MOST_BAD_WORDS
        or len(_bad_tokens(sampling, model_format)) > _MOST_BAD_TOKENS
    ):
        raise InvalidRequest(
            f"vLLM takes at most {_MOST_BAD_WORDS} `bad_words` of {_MOST_BAD_TOKENS} tokens "
            "together, and each word counts twice: with a space before it, and without.",
            "bad_words",
        )
    check_ids_have_rows(request, model_format)


def check_ids_have_rows(request: EngineRequest, model_format: ModelFormat) -> None:
    """A tokenizer can have more tokens than the model has rows, and engines let those through."""
    sampling = request.sampling
    rows = model_format.files.setting("vocab_size") or model_format.vocabulary_size
    used: dict[str, Iterable[int]] = {
        "logit_bias": sampling.logit_bias or (),
        "allowed_token_ids": sampling.allowed_token_ids or (),
        "bad_words": _bad_tokens(sampling, model_format),
        "stop_token_ids": {*sampling.stop_token_ids} - model_format.stop_ids,
        "prompt": request.prompt
        if rows < model_format.vocabulary_size and not request.images
        else (),
    }
    for param, ids in used.items():
        if (largest := max(ids, default=0)) >= rows:
            message = f"`{param}` holds the token id {largest}; the model's ids end at {rows - 1}."
            raise InvalidRequest(message, param)


def _bad_tokens(sampling: Sampling, model_format: ModelFormat) -> list[int]:
    """Both spellings of every word count, whichever of them a frontend would go on to use."""
    pairs = spellings(sampling.bad_words, model_format.encoder) if sampling.bad_words else ()
    return [id for pair in pairs for ids in pair for id in ids]


def sampling_params(sampling: Sampling) -> Json:
    """Every value is explicit: vLLM's frontends disagree on what an omitted one means."""
    params = {name: value for name in _FIELDS if (value := getattr(sampling, name)) is not None}
    params |= {name: list(value) for name, value in params.items() if type(value) is tuple}
    params["top_p"] = max(sampling.top_p, SMALLEST_TOP_P)
    return params


def to_logprob(
    token_id: int,
    candidates: Iterable[tuple[int, float | None]],
    count: int,
    rank: int | None = None,
) -> Logprob:
    """vLLM reports the token itself and the likeliest ones together."""
    values = {
        id: value if value is not None and value > LOWEST_LOGPROB else LOWEST_LOGPROB
        for id, value in candidates
    }
    top = sorted(values.items(), key=lambda item: -item[1])[:count]
    return Logprob(token_id, values[token_id], tuple(top), rank or 0)


def refusal(message: str, param: str | None) -> InvalidRequest:
    """Only the engine can tell that images overflow the context, and clients look for the code."""
    error = InvalidRequest(f"The engine refused the request: {message}", param)
    if "maximum model length" in message or "maximum context length" in message:
        error.code = ContextOverflow.code
    return error


def check_finish(reason: str | None) -> Any:
    """Returns the reasons that are ordinary ends, and raises for the others."""
    if reason in (None, "stop", "length"):
        return reason
    if reason == "abort":
        raise Aborted("The engine aborted the generation.")
    raise GenerationFailed(f"The engine ended the generation with {reason!r}.")


@lru_cache(8)  # Every choice of a request has the same.
def spellings(words: tuple[str, ...], encoder: Encoder) -> list[tuple[list[int], list[int]]]:
    """Each word's ids, without and with a space before it."""
    return [(encoder.encode(word).tolist(), encoder.encode(f" {word}").tolist()) for word in words]


def banned_sequences(words: tuple[str, ...], encoder: Encoder) -> list[Sequence[int]]:
    """The spelling with a space counts where the space joins the first token."""
    sequences: list[Sequence[int]] = []
    for bare, spaced in spellings(words, encoder):
        sequences += [bare] if bare else []
        if len(spaced) == len(bare) and spaced[:1] != bare[:1]:
            sequences.append(spaced)
    return sequences
