"""The many ways to switch thinking, made one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Json
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.protocols.fields import Budget, ConversationBody, Effort

T = TypeVar("T")
_KWARGS = "chat_template_kwargs."
_WORDS = {"true": True, "false": False}
_ON = ("on", "enable", "enabled", "adaptive", "auto")
_OFF = ("off", "disable", "disabled")


def _as_effort(value: Any) -> Any:
    if isinstance(value, dict) and "effort" in value:  # LiteLLM's way to add a `summary`.
        value = value["effort"]
    if not isinstance(value, str):
        return value
    word = value.lower()
    return None if word in ("default", "auto", "") else "none" if word in _OFF else word


AnyEffort = Annotated[Effort | None, BeforeValidator(_as_effort)]


class Thinking(BaseModel):
    type: Literal["enabled", "disabled", "adaptive", "auto", "between_tools"] = "enabled"
    budget_tokens: Budget = None


class ReasoningOptions(BaseModel):
    effort: AnyEffort = None
    enabled: bool | None = None
    max_tokens: Budget = None
    exclude: bool | None = None


def _as_switch(value: Any) -> Any:
    """Also from a word for it, or from the object that a request's `thinking` may be."""
    if isinstance(value, dict):
        value = value.get("enabled", value.get("type", value))
    word = value.lower() if isinstance(value, str) else None
    return word in _ON if word in (*_ON, *_OFF) else value


def _as_mode(value: Any) -> Any:
    if isinstance(value, dict) and value.get("enabled") is False:
        return {"type": "disabled"} | value
    return {"type": value} if value in ("enabled", "disabled", "adaptive", "auto") else value


def as_reasoning(value: Any) -> Any:
    """A bare word is an effort, unless it is a boolean."""
    switch = _as_switch(value)
    if isinstance(value, dict):
        return value | {"enabled": switch} if isinstance(switch, bool) else value
    is_effort = isinstance(value, str) and _as_effort(value) in (None, *get_args(Effort))
    return {"effort": value} if is_effort else switch


class ThinkingBody(ConversationBody):
    """Every protocol takes the others' spellings too, since proxies pass them on as they are."""

    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    thinking: Annotated[Thinking | bool | None, BeforeValidator(_as_mode)] = None
    reasoning: Annotated[ReasoningOptions | bool | None, BeforeValidator(as_reasoning)] = None
    reasoning_effort: AnyEffort = None
    thinking_budget: Budget = None

    def task_fields(self, **sampling: Any) -> dict[str, Any]:
        fields, reasoning = super().task_fields(**sampling), self._reasoning_options()
        budgets = (
            self.thinking_token_budget,
            self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None,
            reasoning.max_tokens,
            self.thinking_budget,
        )
        fields["thinking_budget"] = next((n for n in budgets if n is not None), None)
        fields["include_reasoning"] = self.include_reasoning and not reasoning.exclude
        return fields

    def _reasoning_options(self) -> ReasoningOptions:
        return self.reasoning if isinstance(self.reasoning, ReasoningOptions) else _NO_OPTIONS

    def thinking_fields(
        self, model_format: ModelFormat, adjustments: Adjustments, hint: str | None = None
    ) -> dict[str, Any]:
        """The arguments for `Conversation`. `hint` is an effort that is not meant as a switch."""
        reasoning = self._reasoning_options()
        mode = self.thinking.type if isinstance(self.thinking, Thinking) else None
        switches = {
            "enable_thinking": self.enable_thinking,
            "think": self.think,
            "thinking": {"enabled": True, "disabled": False}.get(mode) if mode else self.thinking,
            "reasoning": self.reasoning,
            "reasoning.enabled": reasoning.enabled,
            "reasoning.max_tokens": reasoning.max_tokens and True,
        }
        efforts = {
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": reasoning.effort,
            "think": self.think,
        }
        return thinking_fields(
            model_format,
            self.chat_template_kwargs,
            adjustments,
            {name: value for name, value in switches.items() if isinstance(value, bool)},
            {name: value for name, value in efforts.items() if isinstance(value, str)},
            is_adaptive=mode in ("adaptive", "auto", "between_tools"),
            hint=hint,
        )


_NO_OPTIONS = ReasoningOptions()


def thinking_fields(
    model_format: ModelFormat,
    options: Json,
    adjustments: Adjustments,
    switches: Mapping[str, bool] = {},
    efforts: Mapping[str, str] = {},
    *,
    is_adaptive: bool = False,
    hint: str | None = None,
) -> dict[str, Any]:
    """Choices are by field, and the first wins. The template's own, in `options`, lead them all."""
    own_switches, own_efforts, options = _take_own_choices(model_format, options)
    efforts = {**own_efforts, **efforts}
    implied = {name: effort != "none" for name, effort in efforts.items()}
    votes = own_switches | {name: implied[name] for name in own_efforts} | {**switches} | implied
    thinking = _first(votes, adjustments, "one switches thinking on, another off")
    levels = {name: effort for name, effort in efforts.items() if effort != "none"}
    effort = _first(levels, adjustments, "they name two efforts") if thinking else None

    if thinking and not model_format.can_think:
        adjustments.add(next(iter(votes)), "This model has no thinking mode to switch on.")
        thinking = effort = None
    elif thinking is False and model_format.always_thinks:
        adjustments.add(next(iter(votes)), "This model's thinking cannot be switched off.")
        thinking, effort = None, next(iter(model_format.template.value.thinking.efforts), None)
    elif model_format.can_think and thinking is not False:
        effort = effort or (None if hint == "none" else hint)
        if is_adaptive or effort:
            thinking = True
        if is_adaptive and not own_switches:
            options = model_format.template.value.thinking.adaptive | options
    return {"thinking": thinking, "effort": effort, "options": options}


def _take_own_choices(
    model_format: ModelFormat, options: Json
) -> tuple[dict[str, bool], dict[str, str], Json]:
    """The switches and efforts in `chat_template_kwargs`, and its other values."""
    controls = model_format.template.value.thinking
    options = {
        name: _WORDS.get(value.lower(), value)
        if name in ("thinking", "enable_thinking") and isinstance(value, str)
        else value
        for name, value in options.items()
    }
    own, level, others = controls.take_choices(options)
    switches = {_KWARGS + name: value for name, value in own.items()}
    efforts = {_KWARGS.rstrip("."): level} if level else {}
    for name in ("enable_thinking", "thinking"):
        if (value := _as_switch(others.pop(name, None))) is not None:
            if value not in (True, False):
                raise InvalidRequest(f"`{_KWARGS}{name}` must be true or false.", _KWARGS + name)
            switches[_KWARGS + name] = bool(value)
    if (effort := _as_effort(others.pop("reasoning_effort", None))) is not None:
        param = f"{_KWARGS}reasoning_effort"
        if effort not in get_args(Effort):
            raise InvalidRequest(f"`{param}` must be one of {', '.join(get_args(Effort))}.", param)
        efforts[param] = effort
    return switches, efforts, others


def _first(choices: Mapping[str, T], adjustments: Adjustments, conflict: str) -> T | None:
    winner = next(iter(choices), "")
    for name, choice in choices.items():
        if choice != choices[winner]:
            adjustments.add(name, f"`{winner}` and `{name}` conflict: {conflict}.")
    return choices.get(winner)


def with_defaults(
    conversation: Conversation, defaults: Mapping[str, Any], model_format: ModelFormat
) -> Conversation:
    """`defaults` are from `thinking_fields`. However a request spells a choice, it wins."""
    thinking = defaults["thinking"] if conversation.thinking is None else conversation.thinking
    effort = conversation.effort or (None if thinking is False else defaults["effort"])
    return replace(
        conversation,
        thinking=thinking,
        effort=effort and model_format.template.value.thinking.nearest_effort(effort),
        options=defaults["options"] | conversation.options,
    )


def with_known_effort(
    conversation: Conversation, model_format: ModelFormat, adjustments: Adjustments
) -> Conversation:
    """For a model without levels, any effort is just a way to switch thinking on."""
    controls, wanted = model_format.template.value.thinking, conversation.effort
    if not wanted or (nearest := controls.nearest_effort(wanted)) == wanted:
        return conversation
    levels = ", ".join(controls.efforts)
    adjustments.add("reasoning_effort", f"This model has no effort {wanted}, only {levels}.")
    return replace(conversation, effort=nearest)
