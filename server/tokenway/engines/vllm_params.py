"""A request in vLLM's terms, for the engine in this process and for replicas alike."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from pydantic_core import to_json

from tokenway.conversation import Json
from tokenway.engines.base import EngineRequest
from tokenway.errors import ContextOverflow, GenerationFailed, Interrupted, InvalidRequest
from tokenway.grammar import (
    Grammar,
    JsonValue,
    Many,
    Maybe,
    OneOf,
    Pattern,
    Series,
    Until,
    Without,
)
from tokenway.sampling import LOWEST_LOGPROB, Logprob, Sampling
from tokenway.tokens.vocabulary import Vocabulary

_FIELDS = [field.name for field in fields(Sampling)]


def sampling_params(request: EngineRequest, vocabulary: Vocabulary) -> Json:
    """Every value is explicit: vLLM's frontends disagree on what an omitted one means."""
    sampling = request.sampling
    params = {name: value for name in _FIELDS if (value := getattr(sampling, name)) is not None}
    params["stop_token_ids"] = list(sampling.stop_token_ids)
    if request.grammar is not None:
        # A structural tag spans the reasoning, so the engine needs no reasoning parser of its own.
        tag = {"type": "structural_tag", "format": structural_tag(request.grammar, vocabulary)}
        params["structured_outputs"] = {"structural_tag": to_json(tag).decode()}
    return params


def structural_tag(grammar: Grammar, vocabulary: Vocabulary) -> Json:
    """xgrammar's form.

    Control tokens go by id, so that a model pushed towards one cannot spell it out instead. Where
    free text is allowed nothing pushes, and they go by spelling: xgrammar loses track when one
    token matches both ways.
    """
    ids = {} if _allows_free_text(grammar) else vocabulary.controls

    def convert(node: Grammar) -> Json:
        match node:
            case str():
                pieces = [piece for piece in vocabulary.control_pattern.split(node) if piece]
                return {"type": "sequence", "elements": [literal(p) for p in pieces or [""]]}
            case Pattern(regex):
                return {"type": "regex", "pattern": regex}
            case JsonValue(schema):
                return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 64}
            case Until(marker) if marker in ids:
                text = {"type": "any_tokens", "exclude_tokens": [ids[marker]]}
                return {"type": "sequence", "elements": [text, literal(marker)]}
            case Until(marker):
                return {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": marker}
            case Without(markers):
                return {"type": "any_text", "excludes": list(markers)}
            case Series(items):
                return {"type": "sequence", "elements": [convert(item) for item in items]}
            case OneOf(items):
                return {"type": "or", "elements": [convert(item) for item in items]}
            case Maybe(item):
                return {"type": "optional", "content": convert(item)}
            case Many(item):
                return {"type": "star", "content": convert(item)}

    def literal(text: str) -> Json:
        if text in ids:
            return {"type": "token", "token": ids[text]}
        return {"type": "const_string", "value": text}

    return convert(grammar)


def _allows_free_text(grammar: Grammar) -> bool:
    if isinstance(grammar, Series | OneOf):
        return any(map(_allows_free_text, grammar.items))
    return isinstance(grammar, Without)


def to_logprob(
    token_id: int, candidates: Iterable[tuple[int, float | None]], count: int
) -> Logprob:
    """vLLM reports the token itself and the likeliest ones together."""
    values = {
        id: value if value is not None and value > LOWEST_LOGPROB else LOWEST_LOGPROB
        for id, value in candidates
    }
    top = sorted(values.items(), key=lambda item: -item[1])[:count]
    return Logprob(token_id, values[token_id], tuple(top))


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
    if reason == "abort":  # Not at our request: the engine is being paused or shut down.
        raise Interrupted("The engine aborted the generation.")
    raise GenerationFailed(f"The engine ended the generation with {reason!r}.")
