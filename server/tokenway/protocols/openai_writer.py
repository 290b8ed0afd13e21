"""What the writers for chat and text completions share."""

import secrets
from typing import ClassVar, TypeVar

import orjson

from tokenway.core.conversation import Json
from tokenway.core.errors import TokenwayError
from tokenway.core.events import Finish
from tokenway.pipeline.choice import Delta
from tokenway.pipeline.job import Job
from tokenway.protocols.chat.request import ChatBody
from tokenway.protocols.completions.request import CompletionBody
from tokenway.protocols.long_json import LargeItems, dumps_long
from tokenway.protocols.prompt_logprobs import prompt_logprob_rows
from tokenway.protocols.writer import ReplyContext, TextWriter, Writer, data_frame, openai_error
from tokenway.tokens.vocabulary import Vocabulary

B = TypeVar("B", bound=ChatBody | CompletionBody)
_DONE = b"data: [DONE]\n\n"
SLOT = "\0"
"""Stands for the text in a frame that is serialised once and filled in for every token."""


def token_label(vocabulary: Vocabulary, token_id: int) -> str:
    """Half a character is spelled as OpenAI does, so that no two tokens look alike."""
    data = vocabulary.bytes_of(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def id_label(token_id: int) -> str:
    return f"token_id:{token_id}"


def finish_fields(finish: Finish | None) -> Json:
    if finish is None:
        return {"finish_reason": None}
    fields: Json = {"finish_reason": finish.reason, "stop_reason": finish.matched}
    if finish.malformed:
        fields["malformed"] = finish.malformed
    if finish.forced:
        fields["forced_token_indices"] = finish.forced
    return fields


class ChoicesWriter(Writer[B]):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: B, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self.head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object,
            "created": self.created,
            "model": self.model_name,
        }

    def label(self, token_id: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return id_label(token_id)
        return token_label(self.vocabulary, token_id)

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
        rows = prompt_logprob_rows(self.vocabulary, delta.prompt_logprobs, len(prompt.ids), count)
        return {"prompt_logprobs": rows}

    def long_chunk(self, choice: Json, **fields: object) -> bytes:
        chunk = {**self.head, "choices": LargeItems([choice]), **fields}
        return b"".join([b"data: ", dumps_long(chunk), b"\n\n"])

    def chunk(self, *choices: Json, **fields: object) -> bytes:
        return data_frame({**self.head, "choices": choices, **fields})

    def slot_filler(self, choice: Json) -> TextWriter:
        """It gives the choice's frame with a text in each slot."""
        pieces = tuple(self.chunk(choice).split(rb'"\u0000"'))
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
