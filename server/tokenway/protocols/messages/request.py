"""The request, and its task."""

import json
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    field_validator,
    model_validator,
)

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Json, Message, Part, Role, Tool
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.reader import TextRules
from tokenway.pipeline.task import Task
from tokenway.protocols.content import (
    ContentPart,
    TextPart,
    ToolReference,
    as_parts,
    foreign_item,
    or_foreign,
    parts_of,
)
from tokenway.protocols.field_groups import NamedSchema, PlainFormat, TranslatedBody
from tokenway.protocols.fields import OTHER_LIMITS, Items, ReplyLimit
from tokenway.protocols.loose import (
    Flat,
    Foreign,
    Schema,
    by_type,
    unnested,
)
from tokenway.protocols.seen_items import Reused
from tokenway.protocols.thinking import AnyEffort
from tokenway.protocols.tools import (
    function_tool,
    leave_out_hosted,
    refuse_only_hosted,
    with_additions,
)
from tokenway.protocols.turns import ResultBlock, Turn, TurnPart

_OWN_NAMES = {
    "stop": "stop_sequences",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "response_format": "output_format",
}
_OWN_CHOICES = {"required": "any", "function": "tool"}
_CHOICES: dict[str, Literal["none", "auto", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_USERS = ("user", "tool")
"""This protocol has a result in a user's turn."""
_ATTRIBUTION = "x-anthropic-billing-header:"
"""Claude Code leads with this block. It tells the model nothing, and it breaks the prefix cache."""


class ToolDefinition(Flat):
    type: str | None = None
    """With a type but no schema, it is one of Anthropic's own, which the model is not told of."""
    name: str = Field(default="", max_length=256)
    description: str | None = None
    input_schema: Schema = Field(
        default=None, validation_alias=AliasChoices("input_schema", "parameters")
    )
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None
    defer_loading: bool | None = None
    """The model is told of the tool once the history refers to it."""

    @property
    def is_hosted(self) -> bool:
        return self.type not in (None, "custom", "function") and self.input_schema is None

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if not (self.name or self.is_hosted):
            raise ValueError("a tool needs a `name`")
        return self

    @cached_property
    def function(self) -> Tool:
        examples = [
            f"Example input: {json.dumps(example, ensure_ascii=False)}"
            for example in self.input_examples or ()
        ]
        description = "\n".join(filter(None, [self.description, *examples])) or self.description
        return function_tool(self.name, description, self.input_schema, self.strict)


class ChangedTool(BaseModel):
    type: str = "tool_reference"
    name: str | None = None
    definition: ToolDefinition | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type.startswith("mcp_") or bool(self.definition and self.definition.is_hosted)


class ToolChange(ContentPart):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        if self.tool.is_hosted:
            adjustments.add(field, f"`{field}` names a tool that the server would have to run.")
        return []


class Compaction(ContentPart):
    type: Literal["compaction"]
    content: str | None = None
    tool_changes: Items[ToolChange] | None = None

    def read(self, field: str, adjustments: Adjustments) -> list[Part]:
        return [*parts_of(self.tool_changes, field, adjustments), *filter(None, [self.content])]


_Block = Annotated[
    TurnPart | ToolChange | Compaction | Foreign,
    by_type(),
    or_foreign("text", "image", "document", "tool_reference", "tool_addition", "tool_removal"),
]


class TurnConfig(BaseModel):
    effort: AnyEffort = None


class MessagesTurn(Turn):
    content: str | Items[_Block] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    @field_validator("role")
    @staticmethod
    def _has_no_developer(role: Role) -> Role:
        return "system" if role == "developer" else role

    @property
    def blocks(self) -> list[_Block]:
        return self.content if isinstance(self.content, list) else []

    @property
    def may_say_nothing(self) -> bool:
        has_changes = any(isinstance(block, ToolChange | Compaction) for block in self.blocks)
        return has_changes or (self.role == "system" and self.output_config is not None)

    @cached_property
    def tool_changes(self) -> list[ToolChange]:
        """With an addition for each tool that a search has found."""
        changes = []
        for block in self.blocks:
            inner = block.content if isinstance(block, ResultBlock) else None
            for each in inner if isinstance(inner, list) else [block]:
                if isinstance(each, ToolReference):
                    found = ChangedTool(name=each.tool_name)
                    changes.append(ToolChange(type="tool_addition", tool=found))
                elif isinstance(each, ToolChange):
                    changes.append(each)
                elif isinstance(each, Compaction):
                    changes += each.tool_changes or ()
        return changes


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(NamedSchema, Flat):
    type: Literal["json_schema"]


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None
    task_budget: Any = None


class ContextEdit(BaseModel):
    type: str
    """None is made. As for `clear_thinking`, the template decides which past thinking is kept."""


class ContextManagement(BaseModel):
    edits: Items[ContextEdit] = []


class CountBody(TranslatedBody):
    unsupported = {**TranslatedBody.unsupported, "compaction": (), "thread": ()}
    advice = {
        **TranslatedBody.advice,
        "compaction": "Ask the model for a summary in a message.",
        "thread": "Send the whole history as `messages`.",
    }
    spellings = {
        **TranslatedBody.spellings,
        "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", *OTHER_LIMITS),
        "stop": ("stop_sequences", "stop"),
        "response_format": ("output_config.format", "output_format", "response_format"),
    }

    messages: Annotated[Items[MessagesTurn], Field(min_length=1), Reused(8)]
    system: Annotated[
        str | Items[Annotated[TextPart | Foreign, by_type()]], BeforeValidator(as_parts)
    ] = []
    instructions: str = ""
    """Responses' name for `system`. It follows that."""
    max_tokens: ReplyLimit | None = None
    stop_sequences: Items[str] = []
    tools: Annotated[Items[ToolDefinition], Reused(1)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: Annotated[OutputFormat | PlainFormat, Field(discriminator="type")] | None = None
    context_management: ContextManagement | None = None
    container: Any = None
    mcp_servers: Items[Any] = []

    @model_validator(mode="wrap")
    @classmethod
    def _translate(cls, raw: Json, validate: ModelWrapValidatorHandler[Self]) -> Self:
        field = "output_format" if "output_format" in raw else "response_format"
        overruled = _rename(raw)
        body = validate(raw)
        if (own := body.output_config.format) and body.output_format not in (None, own):
            overruled.append(field)
        body._overruled = overruled
        return body

    def own_name(self, field: str) -> str:
        return field.replace("].parameters", "].input_schema", 1)


class MessagesBody(CountBody):
    max_tokens: ReplyLimit


def _rename(raw: Json) -> list[str]:
    """Renames OpenAI's fields in place. Returns those that lose to a value under the own name."""
    if isinstance(raw.get("stop"), str):
        raw["stop"] = [raw["stop"]]
    overruled = [
        name
        for name, own in _OWN_NAMES.items()
        if name in raw and raw.setdefault(own, raw[name]) != raw[name]
    ]
    raw["tool_choice"] = choice = _as_choice(raw.get("tool_choice", "auto"))
    if isinstance(choice, dict) and isinstance(parallel := raw.get("parallel_tool_calls"), bool):
        if choice.get("disable_parallel_tool_use") is None:
            choice["disable_parallel_tool_use"] = not parallel
        elif choice["disable_parallel_tool_use"] == parallel:
            overruled.append("parallel_tool_calls")
    return overruled


def _as_choice(sent: Any) -> Any:
    choice = {"type": sent} if isinstance(sent, str) else unnested(sent)
    if not isinstance(choice, dict) or not isinstance(kind := choice.get("type"), str):
        return choice
    return choice | {"type": _OWN_CHOICES.get(kind, kind)}


def to_task(body: CountBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    fields = body.generation_fields(body.max_tokens, adjustments)
    rules = TextRules(tuple(filter(None, body.stop_sequences)))
    # The protocol demands max_tokens, so clients send a large one whatever the context is.
    return Task(
        _conversation(body, model_format, adjustments),
        rules=rules,
        max_tokens_is_ceiling=True,
        **fields,
    )


def _conversation(
    body: CountBody, model_format: ModelFormat, adjustments: Adjustments
) -> Conversation:
    system = _system(body, adjustments)
    messages = [Message("system", system)] if system else []
    effort, turns = body.output_config.effort, body.messages
    last_user = next((i for i in reversed(range(len(turns))) if turns[i].role in _USERS), -1)
    for index, turn in enumerate(turns):
        said = turn.unadjusted or list(turn.messages(f"messages[{index}]", adjustments))
        if turn.role == "system":
            effort = (turn.output_config and turn.output_config.effort) or effort
            if turn.clear_at == "next_user_message" and index < last_user:
                continue
        messages += said
    if not messages:
        raise InvalidRequest("No message has content.", "messages")

    choice = body.tool_choice
    if choice.type == "tool" and not choice.name:
        raise InvalidRequest("`tool_choice.name`: Field required", "tool_choice.name")
    _note_unserved(body, adjustments)
    wanted = body.output_config.format or body.output_format
    is_prefill = messages[-1].role == "assistant" and not messages[-1].calls
    return Conversation(
        tuple(messages),
        _tools(body, messages, adjustments),
        tool_choice=_CHOICES[choice.type],
        forced_tool=choice.name if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        response_format=wanted.response_format() if wanted else None,
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        # Here effort is a hint for any reply, so it counts only where there is thinking.
        **body.thinking_fields(model_format, adjustments, hint=effort),
    )


def _system(body: CountBody, adjustments: Adjustments) -> tuple[str, ...]:
    if isinstance(body.system, str):
        texts = [body.system]
    else:
        texts = [
            b.text if isinstance(b, TextPart) else foreign_item(b.fields, "system", adjustments)
            for b in body.system
        ]
    if body.instructions not in ("", *texts):
        texts.append(body.instructions)
    return tuple(t for t in texts if not (t.startswith(_ATTRIBUTION) and "\n" not in t.strip()))


def _tools(body: CountBody, messages: list[Message], adjustments: Adjustments) -> tuple[Tool, ...]:
    hosted = [index for index, tool in enumerate(body.tools) if tool.is_hosted]
    for index in hosted:
        leave_out_hosted(f"tools[{index}]", adjustments)
    # A deferred tool is found through a search tool, which has to be one that the client runs.
    can_search = not any("tool_search" in (body.tools[at].type or "") for at in hosted) and any(
        not (tool.is_hosted or tool.defer_loading) for tool in body.tools
    )
    offered = {call.name: True for message in messages for call in message.calls}
    added: list[ToolDefinition] = []
    for change in (change for turn in body.messages for change in turn.tool_changes):
        if not (tool := change.tool).is_hosted:
            added += filter(None, [tool.definition])
            name = tool.definition.name if tool.definition else tool.name
            offered[name or ""] = change.type == "tool_addition"
    offered[body.tool_choice.name or ""] = True

    def shown(tools: list[ToolDefinition]) -> list[Tool]:
        return [
            tool.function
            for tool in tools
            if not tool.is_hosted
            and offered.get(tool.name, not (tool.defer_loading and can_search))
        ]

    tools = with_additions(shown(body.tools), shown(added))
    refuse_only_hosted(
        tools,
        has_hosted=bool(hosted or body.mcp_servers),
        may_call=body.tool_choice.type != "none",
    )
    return tools


def _note_unserved(body: CountBody, adjustments: Adjustments) -> None:
    edits = body.context_management.edits if body.context_management else ()
    asked = {
        "context_management": any(not edit.type.startswith("clear_thinking") for edit in edits),
        "output_config.task_budget": body.output_config.task_budget,
        "container": body.container,
        "mcp_servers": body.mcp_servers,
    }
    for field in filter(asked.get, asked):
        adjustments.add(field, f"`{field}` is not supported.")
