"""Refuses a task that is over a limit or that the model cannot honour."""

from collections.abc import Collection
from dataclasses import replace

from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest
from tokenway.core.sampling import Sampling
from tokenway.engines.vllm_params import banned_sequences
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import RawPrompts, Scope, Task


def check_limit(count: int, limits: Limits, name: str, param: str) -> None:
    if count > (limit := getattr(limits, name)):
        flag = "--" + name.replace("_", "-")
        raise InvalidRequest(
            f"`{param}` is over this server's limit: {count} > {limit} ({flag}).", param
        )


def check_ids(token_ids: Collection[int], model_format: ModelFormat, param: str) -> None:
    if (largest := max(token_ids, default=0)) >= (size := model_format.vocabulary_size):
        raise InvalidRequest(
            f"`{param}` holds the token id {largest}; ids end at {size - 1}.", param
        )
    if (smallest := min(token_ids, default=0)) < 0:
        raise InvalidRequest(f"`{param}` holds the token id {smallest}; ids start at 0.", param)


def check_task(task: Task, model_format: ModelFormat, limits: Limits) -> None:
    check_limit(task.n, limits, "max_n", "n")
    check_limit(len(task.rules.stop), limits, "max_stop_strings", "stop")
    check_limit(max(map(len, task.rules.stop), default=0), limits, "max_stop_length", "stop")
    for param in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        check_ids(task.sampling.get(param, ()), model_format, param)
    if isinstance(task.source, RawPrompts):
        check_limit(task.n * len(task.source.prompts), limits, "max_choices", "prompt")
    else:
        _check_conversation(task.source, limits)


def check_scoring(task: Task, conversation: Conversation) -> None:
    if "prompt_logprobs" in task.sampling and conversation.images:
        raise InvalidRequest(
            "A prompt with images cannot be scored. Leave out `prompt_logprobs`, or the images.",
            "prompt_logprobs",
        )


def _check_conversation(conversation: Conversation, limits: Limits) -> None:
    if not conversation.messages:
        raise InvalidRequest("There must be at least one message.", "messages")
    check_limit(len(conversation.messages), limits, "max_messages", "messages")
    check_limit(len(conversation.tools), limits, "max_tools", "tools")
    if conversation.tool_choice == "required" and not conversation.callable_tools:
        wanted = f"the tool {conversation.forced_tool!r}" if conversation.forced_tool else "a tool"
        raise InvalidRequest(f"tool_choice demands {wanted}, which `tools` lacks.", "tool_choice")


def check_readable(
    conversation: Conversation, model_format: ModelFormat, adjustments: Adjustments
) -> None:
    """Says where the template writes what the parsers do not read back."""
    parsers = model_format.parsers
    is_switched_off = conversation.thinking is False and model_format.switches_thinking
    if parsers.misses_thought and not is_switched_off:
        adjustments.add("reasoning", "This model's reasoning cannot be told from its answer.")
    if parsers.misreads_calls and conversation.callable_tools:
        adjustments.add("tools", "Not every call that this model writes can be read.")


def check_generation(
    task: Task, conversation: Conversation, model_format: ModelFormat, adjustments: Adjustments
) -> None:
    """What rendering alone would not need."""
    if conversation.callable_tools and model_format.calls.value is None:
        cause = (
            "This model has no known tool-call format. Leave out `tools`, or start the server "
            "with --tool-call-parser or --format-file."
        )
        is_demanded = (
            conversation.tool_choice == "required" and not model_format.parsers.call_parser
        )
        if is_demanded or model_format.parsers.loses_calls:
            raise InvalidRequest(cause, "tools")
        adjustments.add("tools", cause)
    if task.thinking_budget is not None and not model_format.reasons:
        adjustments.add("thinking_token_budget", "This model has no reasoning to limit.")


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


def check_allowed_ids(sampling: Sampling, model_format: ModelFormat) -> None:
    """A sampler must have a token left at every step."""
    if not sampling.allowed_token_ids:
        return
    banned = {ids[-1] for ids in banned_sequences(sampling.bad_words or (), model_format.encoder)}
    if sampling.min_tokens:
        banned |= {*sampling.stop_token_ids, *model_format.stop_ids}
    if banned.issuperset(sampling.allowed_token_ids):
        raise InvalidRequest(
            "`bad_words` or `min_tokens` can rule out all of `allowed_token_ids`.",
            "allowed_token_ids",
        )
