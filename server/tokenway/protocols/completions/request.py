"""The request, and its task."""

from pydantic import AliasChoices, Field

from tokenway.core.adjustments import Adjustments
from tokenway.formats.model_format import ModelFormat
from tokenway.parsers.constraint import AnswerFormat
from tokenway.pipeline.task import RawPrompts, Task
from tokenway.protocols.fields import (
    Alternatives,
    GenerationBody,
    ReplyLimit,
    Texts,
    as_list,
)
from tokenway.protocols.openai_fields import ChoiceFields, PlainFormat, SchemaFormat

_OF_CHAT = ("tools", "system", "instructions")


class CompletionBody(ChoiceFields, GenerationBody):
    unsupported = {**GenerationBody.unsupported, **dict.fromkeys(_OF_CHAT, ("", []))}
    advice = {
        **GenerationBody.advice,
        **dict.fromkeys(_OF_CHAT, "Write it into `prompt`, or use /v1/chat/completions."),
    }
    left_out = {**GenerationBody.left_out, "thinking_token_budget": (-1,)}

    prompt: Texts
    """Control strings in a text are control tokens. Ids pass untouched."""
    max_tokens: ReplyLimit = Field(
        default=16, validation_alias=AliasChoices("max_tokens", "max_output_tokens")
    )
    max_completion_tokens: ReplyLimit | None = None
    response_format: PlainFormat | SchemaFormat | None = Field(default=None, discriminator="type")
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True
    """Whether a text gets BOS, if the model uses one and the text has none."""

    def answer_formats(self, adjustments: Adjustments) -> list[AnswerFormat]:
        wanted = self.response_format.response_format() if self.response_format else None
        own = [AnswerFormat.of(wanted)] if wanted else []
        return super().answer_formats(adjustments) + own


def to_task(body: CompletionBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    scores_prompt = body.echo and body.logprobs is not None
    fields = body.task_fields(
        max_tokens=body.max_tokens
        if body.max_completion_tokens is None
        else body.max_completion_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if scores_prompt else None,
    )
    fields = body.with_vllm_fields(fields, adjustments)
    prompts = RawPrompts(as_list(body.prompt, "prompt"), body.add_special_tokens)
    return Task(prompts, n=body.n, rules=body.text_rules(), **fields)
