"""Fields of a request that cannot hold together. One gives way, and the reply says which."""

from dataclasses import replace

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest
from tokenway.core.sampling import Sampling
from tokenway.engines.bad_words import banned_sequences
from tokenway.formats.model_format import ModelFormat, prefill_of
from tokenway.pipeline.task import Scope, Task


def without_conflicts(task: Task, scope: Scope, adjustments: Adjustments) -> Task:
    conversation = task.source if isinstance(task.source, Conversation) else None
    if "allowed_token_ids" in task.sampling and (
        task.answer_format or (conversation and conversation.needs_grammar)
    ):
        adjustments.add("allowed_token_ids", "With a grammar, it could leave no token to sample.")
        task = _without(task, "allowed_token_ids")
    if conversation is None:
        return task
    if task.append_only and not scope.memory:
        adjustments.add("replay", "This server does not run with --replay.")
        task = replace(task, append_only=False)
    if task.answer_format and conversation.response_format:
        cause = f"`{task.answer_format.field}` already binds the answer."
        adjustments.add("response_format", cause)
        task = replace(task, source=replace(conversation, response_format=None))
    if "prompt_logprobs" in task.sampling and conversation.images:
        adjustments.add("prompt_logprobs", "A prompt with images cannot be scored.")
        task = _without(task, "prompt_logprobs")
    if task.most_prompt_tokens is not None and conversation.images:
        adjustments.add("truncate_prompt_tokens", "It could cut through an image.")
        task = replace(task, most_prompt_tokens=None, truncation="auto")
    return task


def without_late_grammar(conversation: Conversation, adjustments: Adjustments) -> Conversation:
    """A grammar begins with the answer, so it cannot hold one that is half written."""
    if not (
        conversation.needs_grammar
        and prefill_of(conversation) == "content"
        and conversation.messages[-1].text()
    ):
        return conversation
    field = "response_format" if conversation.response_format else "tools"
    adjustments.add(field, "A grammar cannot be enforced on an answer that is half written.")
    return replace(conversation, response_format=None, tool_choice="none")


def check_allowed_ids(sampling: Sampling, model: ModelFormat) -> None:
    """A sampler must have a token left at every step."""
    if not sampling.allowed_token_ids:
        return
    banned = {ids[-1] for ids in banned_sequences(sampling.bad_words or (), model.encoder)}
    if sampling.min_tokens:
        banned |= {*sampling.stop_token_ids, *model.stop_ids}
    if banned.issuperset(sampling.allowed_token_ids):
        raise InvalidRequest(
            "`bad_words` or `min_tokens` can rule out all of `allowed_token_ids`.",
            "allowed_token_ids",
        )


def _without(task: Task, name: str) -> Task:
    return replace(task, sampling={key: v for key, v in task.sampling.items() if key != name})
