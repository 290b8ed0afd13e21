"""For protocols whose reply is a list of choices, as with chat and text completions.

A `Choice` is the pipeline's. What stands for one in a reply's `choices` is an entry.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import orjson

from tokenway.core.conversation import Json
from tokenway.core.errors import TokenwayError
from tokenway.core.events import Content, Finish
from tokenway.core.sampling import Logprob
from tokenway.pipeline.choice import Delta
from tokenway.protocols.field_groups import ChoicesBody
from tokenway.protocols.long_json import LargeItems, as_array, dumps_long
from tokenway.protocols.writer import TextWriter, Writer, data_frame, openai_error
from tokenway.tokens.vocabulary import Vocabulary

B = TypeVar("B", bound=ChoicesBody)
_DONE = b"data: [DONE]\n\n"
SLOT = "\0"
"""Stands for the text in a frame that is serialised once and filled in for every token."""


class ChoicesWriter(Writer[B]):
    head: Json
    """The fields with which each chunk begins."""

    def openai_head(self, id_prefix: str, chunk_object: str) -> Json:
        return {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": chunk_object,
            "created": self.created,
            "model": self.model_name,
        }

    def label(self, token_id: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return id_label(token_id)
        return _token_label(self.vocabulary, token_id)

    def weight_versions(self, delta: Delta) -> Json:
        """They come with a choice's last ids."""
        if not (delta.finish and self.body.return_token_ids):
            return {}
        return {"weight_versions": self.job.choices[delta.index].weight_versions}

    def prompt_scores(self, delta: Delta) -> Json:
        """vLLM's field, if it was asked for and the delta has them."""
        count, prompt = self.body.prompt_logprobs, self.job.prompts[delta.index // self.job.n]
        if count is None or (delta.prompt_logprobs is None and len(prompt.ids) > 1):
            return {}
        rows = _prompt_logprob_rows(self.vocabulary, delta.prompt_logprobs, len(prompt.ids), count)
        return {"prompt_logprobs": rows}

    def long_chunk(self, entry: Json, **fields: object) -> bytes:
        chunk = {**self.head, "choices": LargeItems([entry]), **fields}
        return b"".join([b"data: ", dumps_long(chunk), b"\n\n"])

    def chunk(self, *entries: Json, **fields: object) -> bytes:
        return data_frame({**self.head, "choices": entries, **fields})

    def slot_filler(self, entry: Json) -> TextWriter:
        """It gives the entry's frame with a text in each slot."""
        pieces = tuple(self.chunk(entry).split(rb'"\u0000"'))
        return lambda text: orjson.dumps(text).join(pieces)

    def usage(self) -> Json:
        usage = self.job.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, **self.prompt_notes()},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def closing(self) -> bytes:
        wants_usage = self.body.stream_options.include_usage or self.context.always_streams_usage
        return self.chunk(usage=self.usage()) + _DONE if wants_usage else _DONE

    def failure(self, error: TokenwayError) -> bytes:
        return data_frame(openai_error(error)) + _DONE


def _token_label(vocabulary: Vocabulary, token_id: int) -> str:
    """Half a character is spelled as OpenAI does, so that no two tokens look alike."""
    data = vocabulary.bytes_of(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def id_label(token_id: int) -> str:
    return f"token_id:{token_id}"


def logprob_entries(
    vocabulary: Vocabulary, logprobs: Sequence[Logprob], label: Callable[[int], str] | None = None
) -> Iterable[Json]:
    def entry(token_id: int, logprob: float) -> Json:
        data = list(vocabulary.bytes_of(token_id))
        token = label(token_id) if label else _token_label(vocabulary, token_id)
        return {"token": token, "logprob": logprob, "bytes": data}

    return as_array(
        logprobs,
        lambda own: {**entry(*own[:2]), "top_logprobs": [entry(*other) for other in own.top]},
    )


def content_of(delta: Delta) -> str:
    return "".join([event.text for event in delta.events if isinstance(event, Content)])


def finish_fields(finish: Finish | None) -> Json:
    if finish is None:
        return {"finish_reason": None}
    fields: Json = {"finish_reason": finish.reason, "stop_reason": finish.matched}
    if finish.malformed:
        fields["malformed"] = finish.malformed
    if finish.forced:
        fields["forced_token_indices"] = finish.forced
    return fields


def _prompt_logprob_rows(
    vocabulary: Vocabulary, scores: Sequence[Logprob] | None, length: int, count: int
) -> Iterator[Json | None]:
    """One for each of the prompt's tokens: its own id first, then the likeliest."""

    def entry(id: int, logprob: float, rank: int | None) -> Json:
        text = vocabulary.bytes_of(id).decode(errors="replace")
        return {"logprob": logprob, "rank": rank, "decoded_token": text}

    yield None
    # The engine may also have scored the tokens that closed a thought.
    for own in islice(scores or (), length - 1):
        row = {str(own.token_id): entry(own.token_id, own.logprob, own.rank or None)}
        for rank, (id, logprob) in enumerate(own.top[:count], 1):
            row[str(id)] = entry(id, logprob, rank)
        yield row
