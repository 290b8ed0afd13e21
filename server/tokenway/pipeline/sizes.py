"""How large a request becomes, for the engine and in its reply, known before it is that large."""

from collections.abc import Sequence

from tokenway.config.limits import Limits
from tokenway.parsers.constraint import Constraint
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import Task

TOKEN_BYTES = 16
LOGPROB_BYTES = 80
NUMBER_BYTES = 22
_PROMPT_LOGPROB_BYTES = 160
"""A replica sends them all at once, so they are in memory as text and as objects together."""
_SCHEMA_PART_BYTES = 256
"""More than its text: vLLM's frontend also parses the grammar of every choice."""
_LISTS = ("logit_bias", "stop_token_ids", "allowed_token_ids")


def check_sizes(
    task: Task, prompts: Sequence[Prompt], constraint: Constraint | None, limits: Limits
) -> None:
    tokens = task.n * sum(len(prompt.ids) for prompt in prompts)
    images = sum(len(image.url) for prompt in prompts for image in prompt.images)
    listed = sum(len(task.sampling.get(name, ())) for name in _LISTS)
    listed += sum(map(len, task.sampling.get("bad_words", ()))) // 4
    grammar = _SCHEMA_PART_BYTES * constraint.size if constraint else 0
    sent = 7 * tokens + task.n * (images + len(prompts) * (grammar + 16 * listed))
    check_limit(sent, limits, "max_request_bytes", "n")
    if (count := task.sampling.get("prompt_logprobs")) is not None:
        scored = _PROMPT_LOGPROB_BYTES * tokens * (count + 1)
        check_limit(scored, limits, "max_reply_bytes", "logprobs")
