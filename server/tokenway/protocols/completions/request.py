"""The request, and its task."""

from pydantic import Field

from tokenway.core.adjustments import Adjustments
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import RawPrompts, Task
from tokenway.protocols.fields import (
    MOST_LOGPROBS,
    Body,
    Count,
    GenerationBody,
    Texts,
    as_list,
)
from tokenway.protocols.openai_fields import ChoiceFields


class CompletionBody(ChoiceFields, GenerationBody):
    unsupported = {
        **Body.unsupported,
        "response_format": ({"type": "text"},),
        "thinking_token_budget": (),
        "tools": ([],),
    }

    prompt: Texts
    """Control strings in a text are control tokens. Ids pass untouched."""
    max_tokens: Count = 16
    max_completion_tokens: Count | None = None
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MOST_LOGPROBS)
    add_special_tokens: bool = True
    """Whether a text gets BOS, if the model uses one and the text has none."""


def to_task(body: CompletionBody, model: ModelFormat, adjustments: Adjustments) -> Task:
    scores_prompt = body.echo and body.logprobs is not None
    fields = body.task_fields(
        max_tokens=body.max_tokens
        if body.max_completion_tokens is None
        else body.max_completion_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if scores_prompt else None,
    )
    if scores_prompt:  # A scorer slices by position: unasked truncation would corrupt it silently.
        fields["truncation"] = body.truncation or "disabled"
    prompts = RawPrompts(as_list(body.prompt, "prompt"), body.add_special_tokens)
    return Task(prompts, n=body.n, rules=body.text_rules(), **fields)
