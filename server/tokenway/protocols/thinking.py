"""The many ways to switch thinking, made one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Json
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.protocols.fields import Effort


def thinking_fields(
    model: ModelFormat, options: Json, mode: str | None, effort: str | None
) -> dict[str, Any]:
    """The arguments for `Conversation`. `mode` is `thinking.type`."""
    controls = model.template.value.thinking
    switches, own_effort, options = controls.take_choices(options)
    votes = {f"chat_template_kwargs.{name}": value for name, value in switches.items()}
    for name in ("thinking", "enable_thinking"):
        if (value := options.pop(name, None)) is not None:
            param = f"chat_template_kwargs.{name}"
            if not isinstance(value, bool):
                raise InvalidRequest(f"`{param}` must be true or false.", param)
            votes[param] = value
    if (own := options.pop("reasoning_effort", None)) is not None:
        param = "chat_template_kwargs.reasoning_effort"
        if own not in get_args(Effort) or effort not in (None, own):
            raise InvalidRequest(
                f"`{param}` is unknown, or differs from `reasoning_effort`.", param
            )
        effort = own
    if effort:
        votes["reasoning_effort"] = effort != "none"
    if mode in ("enabled", "disabled"):
        votes["thinking"] = mode == "enabled"
    if len(set(votes.values())) > 1:
        names = " and ".join(f"`{name}`" for name in votes)
        raise InvalidRequest(
            f"{names} conflict: one switches thinking on, another off.", [*votes][-1]
        )

    thinking = next(iter(votes.values()), None)
    if thinking and not model.can_think:
        raise InvalidRequest("This model has no thinking mode to switch on.", next(iter(votes)))
    if thinking is False and model.always_thinks:
        raise InvalidRequest("This model's thinking cannot be switched off.", next(iter(votes)))
    if mode == "adaptive" and model.can_think and thinking is not False:
        thinking = True
        options = options if switches else controls.adaptive | options
    if own_effort and effort not in (None, own_effort):
        raise InvalidRequest(
            f"`chat_template_kwargs` has the effort {own_effort}, and the request {effort}.",
            "reasoning_effort",
        )
    return {
        "thinking": thinking,
        "effort": own_effort or (None if effort == "none" else effort),
        "options": options,
    }


def with_defaults(conversation: Conversation, defaults: Mapping[str, Any]) -> Conversation:
    """`defaults` are from `thinking_fields`. However a request spells a choice, it wins."""
    thinking = defaults["thinking"] if conversation.thinking is None else conversation.thinking
    return replace(
        conversation,
        thinking=thinking,
        effort=conversation.effort or (None if thinking is False else defaults["effort"]),
        options=defaults["options"] | conversation.options,
    )


def with_known_effort(
    conversation: Conversation, model: ModelFormat, adjustments: Adjustments
) -> Conversation:
    """For a model without levels, any effort is just a way to switch thinking on."""
    controls, wanted = model.template.value.thinking, conversation.effort
    if not wanted or (nearest := controls.nearest_effort(wanted)) == wanted:
        return conversation
    levels = ", ".join(controls.efforts)
    adjustments.add("reasoning_effort", f"This model has no effort {wanted}, only {levels}.")
    return replace(conversation, effort=nearest)
