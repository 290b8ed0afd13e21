"""Refuses a task that is over a limit or that the model cannot honour."""

from collections.abc import Collection

from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import RawPrompts, Task


def check_limit(count: int, limits: Limits, name: str, param: str) -> None:
    if count > (limit := getattr(limits, name)):
        flag = "--" + name.replace("_", "-")
        raise InvalidRequest(
            f"`{param}` is over this server's limit: {count} > {limit} ({flag}).", param
        )


def check_ids(token_ids: Collection[int], model: ModelFormat, param: str) -> None:
    if (largest := max(token_ids, default=0)) >= model.vocabulary_size:
        raise InvalidRequest(
            f"`{param}` holds the token id {largest}; ids end at {model.vocabulary_size - 1}.",
            param,
        )
    if (smallest := min(token_ids, default=0)) < 0:
        raise InvalidRequest(f"`{param}` holds the token id {smallest}; ids start at 0.", param)


def check_task(task: Task, model: ModelFormat, limits: Limits) -> None:
    check_limit(task.n, limits, "max_n", "n")
    check_limit(len(task.rules.stop), limits, "max_stop_strings", "stop")
    check_limit(max(map(len, task.rules.stop), default=0), limits, "max_stop_length", "stop")
    for param in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        check_ids(task.sampling.get(param, ()), model, param)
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
    conversation: Conversation, model: ModelFormat, adjustments: Adjustments
) -> None:
    """Says where the template writes what the parsers do not read back."""
    parsers = model.parsers
    is_switched_off = conversation.thinking is False and model.switches_thinking
    if parsers.misses_thought and not is_switched_off:
        adjustments.add("reasoning", "This model's reasoning cannot be told from its answer.")
    if parsers.misreads_calls and conversation.callable_tools:
        adjustments.add("tools", "Not every call that this model writes can be read.")


def check_generation(
    task: Task, conversation: Conversation, model: ModelFormat, adjustments: Adjustments
) -> None:
    """What rendering alone would not need."""
    if conversation.callable_tools and model.calls.value is None:
        cause = (
            "This model has no known tool-call format. Leave out `tools`, or start the server "
            "with --tool-call-parser or --format-file."
        )
        is_demanded = conversation.tool_choice == "required" and not model.parsers.call_parser
        if is_demanded or model.parsers.loses_calls:
            raise InvalidRequest(cause, "tools")
        adjustments.add("tools", cause)
    if task.thinking_budget is not None and not model.reasons:
        adjustments.add("thinking_token_budget", "This model has no reasoning to limit.")
