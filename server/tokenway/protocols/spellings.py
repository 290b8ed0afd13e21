"""The several names that a field has among protocols and servers."""

from collections.abc import Mapping, Sequence

from tokenway.core.conversation import Json

Spellings = Mapping[str, Sequence[str]]
"""By the pipeline's name for a field, the request's names for it. The first that is set counts."""

OTHER_LIMITS = ("max_new_tokens", "n_predict")
"""The reply limit's names in TGI and llama.cpp."""
_TAKEN_AS = {
    **dict.fromkeys(OTHER_LIMITS, ("max_tokens", "max_completion_tokens", "max_output_tokens")),
    "repeat_penalty": ("repetition_penalty",),
}
SPELLINGS: Spellings = {
    "max_tokens": ("max_completion_tokens", "max_tokens", "max_output_tokens", *OTHER_LIMITS),
    "stop": ("stop", "stop_sequences"),
    "tools": ("tools", "functions"),
    "tool_choice": ("tool_choice", "function_call"),
    "thinking_token_budget": (
        "thinking_token_budget",
        "thinking.budget_tokens",
        "reasoning.max_tokens",
        "thinking_budget",
    ),
    "reasoning.effort": ("reasoning.effort", "reasoning", "input", "messages"),
    "reasoning.enabled": ("reasoning.enabled", "reasoning"),
    "reasoning.summary": ("reasoning.summary", "reasoning.generate_summary"),
    "reasoning_effort": (
        "reasoning_effort",
        "reasoning.effort",
        "output_config.effort",
        "think",
        "reasoning",
        "chat_template_kwargs",
        "input",
        "messages",
    ),
}
_WITH_OPTIONS = {"thinking", "reasoning", "output_config", "text"}
"""The objects whose members have a dotted name among the spellings."""


def as_sent(spellings: Spellings, raw: Json) -> dict[str, str]:
    """The request's name for each field that it has under another than the pipeline's."""
    values = dict(raw)
    for outer in _WITH_OPTIONS & raw.keys():
        if isinstance(options := raw[outer], dict):
            values |= {f"{outer}.{name}": value for name, value in options.items()}
    found = {}
    for name, others in spellings.items():
        if given := [other for other in others if values.get(other) is not None]:
            # Some clients write 0 or an empty list for a field that they do not use.
            used = [other for other in given if values[other] or values[other] is False]
            if (own := (used or given)[0]) != name:
                found[name] = own
    return found


def without_wrapper(raw: Json) -> Json:
    """An SDK adds the fields of `extra_body` to the body. Other clients send it as it is."""
    if not isinstance(extra := raw.get("extra_body"), dict):
        return raw
    fields = {name: value for name, value in raw.items() if value is not None}
    overruled = {name: value for name, value in extra.items() if fields.get(name, value) != value}
    return extra | fields | {"extra_body": overruled}


def with_common_names(raw: Json) -> Json:
    """Renames what every protocol takes. A field that loses to another value keeps its name."""
    fields = dict(raw)
    if fields.get("n_predict") == -2:  # The rest of the context.
        fields["n_predict"] = -1
    for other, names in _TAKEN_AS.items():
        if (value := fields.get(other)) is not None:
            given = [fields[name] for name in names if fields.get(name) is not None]
            if not given:
                fields[names[0]] = value
            if not given or value in given:
                del fields[other]
    first, second = (fields.get(name) for name in SPELLINGS["stop"])
    first, second = ([each] if isinstance(each, str) else each for each in (first, second))
    if isinstance(first, list) and isinstance(second, list):
        fields["stop"] = fields["stop_sequences"] = first if first == second else first + second
    return fields
