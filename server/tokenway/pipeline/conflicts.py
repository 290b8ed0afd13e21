"""Fields of a request that cannot hold together. One gives way, or the request is refused."""

from dataclasses import replace

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest
from tokenway.core.sampling import Sampling
from tokenway.engines.bad_words import banned_sequences
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import Scope, Task


def without_conflicts(task: Task, scope: Scope, adjustments: Adjustments) -> Task:
    conversation = task.source if isinstance(task.source, Conversation) else None
    if "allowed_token_ids" in task.sampling and (
        task.answer_format or (conversation and conversation.needs_grammar)
    ):
        raise InvalidRequest(
            "`allowed_token_ids` cannot stand beside a schema, a grammar or an enforced call, "
            "since together they could allow no token. Leave one of them out.",
            "allowed_token_ids",
        )
    if conversation is None:
        return task
    if task.append_only and not scope.memory:
        adjustments.add("replay", "This server does not run with --replay.")
        task = replace(task, append_only=False)
    if task.most_prompt_tokens is not None and conversation.images:
        adjustments.add("truncate_prompt_tokens", "It could cut through an image.")
        task = replace(task, most_prompt_tokens=None, truncation="auto")
    return task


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
