"""The request, and its task."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tokenway.core.adjustments import Adjustments, document_note
from tokenway.core.conversation import Conversation, Message, Tool
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.task import Task
from tokenway.protocols.content import TextPart, as_parts, or_foreign
from tokenway.protocols.field_groups import ChoicesBody, PlainFormat, SchemaFormat, TokenFields
from tokenway.protocols.fields import (
    Items,
    Name,
    ReplyLimit,
)
from tokenway.protocols.loose import Foreign, Nested, Text, as_schema, by_type
from tokenway.protocols.seen_items import Reused
from tokenway.protocols.thinking import ThinkingBody
from tokenway.protocols.tools import (
    custom_tool,
    leave_out_hosted,
    refuse_only_hosted,
    with_additions,
)
from tokenway.protocols.turns import Turn, TurnPart

_OWN = {"functions", "function_call", "documents", "web_search_options"}
_SYSTEM = Message("system")


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


def _as_sent(raw: Any, validate: ValidatorFunctionWrapHandler) -> Tool:
    """Templates print the definition, so it keeps the client's key order and gains no field."""
    if isinstance(raw, dict) and "parameters" not in raw:  # Messages has another name for them.
        raw = {"parameters" if k == "input_schema" else k: v for k, v in raw.items()}
    if isinstance(raw, dict) and "parameters" in raw:
        raw = raw | {"parameters": as_schema(raw["parameters"])}
    strict = bool(validate(raw).strict)
    return Tool({k: v for k, v in raw.items() if v is not None and k != "strict"}, strict)


_SentFunction = Annotated[
    Tool, GetPydanticSchema(lambda _, schema_of: schema_of(Function)), WrapValidator(_as_sent)
]


class ChatTool(Nested):
    type: Literal["function"] = "function"
    function: _SentFunction


class InputGrammar(BaseModel):
    syntax: str = ""
    definition: str = ""


class InputFormat(Nested):
    grammar: InputGrammar = InputGrammar()


class Custom(BaseModel):
    name: Name
    description: str | None = None
    format: InputFormat | None = None


class CustomTool(Nested):
    type: Literal["custom"]
    custom: Custom


class Named(BaseModel):
    name: str


class NamedChoice(Nested):
    type: Literal["function", "custom"] = "function"
    function: Named = Field(validation_alias=AliasChoices("function", "custom"))


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice]


class AllowedChoice(Nested):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _as_choice(raw: Any) -> Any:
    """Messages has an object for every choice, and calls a function a `tool`."""
    kind = raw.get("type") if isinstance(raw, dict) else None
    if kind in ("none", "auto", "required", "any"):
        return kind
    return raw | {"type": "function"} if kind == "tool" else raw


_AnyTool = Annotated[ChatTool | CustomTool | Foreign, by_type("function")]
_ToolChoice = Annotated[
    Literal["none", "auto", "required", "any"] | NamedChoice | AllowedChoice,
    BeforeValidator(_as_choice),
]


_Part = Annotated[TurnPart | Foreign, by_type(), or_foreign("text", "refusal", "image_url", "file")]


class ChatMessage(Turn):
    content: str | Items[_Part] | None = None
    tools: Items[_AnyTool] | None = None
    """They join the request's tools."""
    prefix: bool | None = Field(default=None, validation_alias=AliasChoices("prefix", "partial"))
    """On a final assistant message, it means `continue_final_message`."""

    @property
    def may_say_nothing(self) -> bool:
        return bool(self.tools)


_SystemText = Annotated[str | Items[TextPart], BeforeValidator(as_parts)]


class ChatBody(TokenFields, ThinkingBody, ChoicesBody):
    unsupported = {name: v for name, v in ThinkingBody.unsupported.items() if name not in _OWN}
    left_out = {**ThinkingBody.left_out, "add_special_tokens": (False,)}

    messages: Annotated[Items[ChatMessage], Field(min_length=1), Reused(8)]
    max_tokens: ReplyLimit | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "max_output_tokens")
    )
    max_completion_tokens: ReplyLimit | None = None
    """Wins over `max_tokens`."""
    system: _SystemText = ""
    instructions: _SystemText = ""
    """This and `system` are the other protocols' fields for a first system message."""
    tools: Annotated[Items[_AnyTool], Reused(1)] = Field(default_factory=list)
    tool_choice: _ToolChoice = "auto"
    functions: Items[_SentFunction] = Field(default_factory=list)
    """The older form of `tools`. Without those, the reply has a `function_call`."""
    function_call: Literal["none", "auto"] | Named = "auto"
    parallel_tool_calls: bool = True
    web_search_options: dict[str, Any] | None = None
    """It counts as a tool that the server would have to run."""
    documents: Items[dict[str, Text]] = Field(default_factory=list)
    """Sources for the answer, each usually with a `title` and a `text`."""
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    add_generation_prompt: bool | None = None
    """True by default, unless the final message is continued."""
    continue_final_message: bool = False

    @property
    def continues(self) -> bool:
        last = self.messages[-1]
        return self.continue_final_message or (last.role == "assistant" and bool(last.prefix))

    @property
    def declared_tools(self) -> list[_AnyTool]:
        """With those that arrive in the history."""
        return [*self.tools, *(tool for message in self.messages for tool in message.tools or ())]

    @property
    def wants_function_call(self) -> bool:
        return bool(self.functions) and not self.declared_tools

    @property
    def system_texts(self) -> tuple[str, ...]:
        fields = (self.system, self.instructions)
        texts = (t for f in fields for t in ([f] if isinstance(f, str) else [p.text for p in f]))
        return tuple(dict.fromkeys(filter(None, texts)))

    def forget_input(self) -> None:
        self.tools = self.declared_tools  # The reply's calls take their form from them.
        self.documents = []
        super().forget_input()

    def sampling_fields(self, adjustments: Adjustments) -> dict[str, Any]:
        """The arguments for `Task` that say how to sample."""
        logprobs = self.logprob_sampling(adjustments)
        limit = self.max_completion_tokens or self.max_tokens or None
        if limit is None and 0 in (self.max_completion_tokens, self.max_tokens):
            adjustments.add("max_tokens", "A reply has at least one token.")
        fields = self.task_fields(max_tokens=limit, **logprobs)
        return self.with_vllm_fields(fields, adjustments)


class _ToolDemand(NamedTuple):
    mode: Literal["none", "auto", "required"]
    forced: str | None = None
    allowed: set[str] | None = None


def to_task(body: ChatBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    fields = body.sampling_fields(adjustments)
    return Task(
        _conversation(body, model_format, adjustments), n=body.n, rules=body.text_rules(), **fields
    )


def _conversation(
    body: ChatBody, model_format: ModelFormat, adjustments: Adjustments
) -> Conversation:
    if body.continues and body.add_generation_prompt:
        cause = "`continue_final_message` and `add_generation_prompt` cannot both be true."
        adjustments.add("add_generation_prompt", cause)
    demand, wanted = _tool_demand(body), body.response_format
    messages = [
        each
        for index, message in enumerate(body.messages)
        for each in message.unadjusted or message.messages(f"messages[{index}]", adjustments)
    ]
    if not messages:
        raise InvalidRequest("No message has content.", "messages")
    # A proxy may have written it in both ways.
    if (texts := body.system_texts) and messages[0] != (system := Message("system", texts)):
        first = messages[0]
        if first.is_instruction:
            messages[0] = replace(first, parts=(*texts, *first.parts))
        else:
            messages.insert(0, system)
    thinking = body.thinking_fields(model_format, adjustments)
    if body.documents:
        if model_format.template.value.takes_documents and "documents" not in thinking["options"]:
            thinking["options"] = thinking["options"] | {"documents": body.documents}
        else:
            adjustments.add("documents", "The template has no place for `documents`.")
            messages = _with_documents(messages, body.documents)
    return Conversation(
        tuple(messages),
        _tools(body, demand, adjustments),
        tool_choice=demand.mode,
        forced_tool=demand.forced,
        parallel_calls=body.parallel_tool_calls and not body.wants_function_call,
        response_format=wanted.response_format() if wanted else None,
        add_generation_prompt=body.add_generation_prompt is not False and not body.continues,
        continue_final_message=body.continues,
        **thinking,
    )


def _with_documents(messages: list[Message], documents: list[dict[str, str]]) -> list[Message]:
    """They follow the system text."""
    texts = []
    for document in documents:
        lines = [f"{key}: {text}" for key, text in document.items() if key not in ("title", "text")]
        text = "\n".join(filter(None, [*lines, document.get("text")]))
        texts.append(document_note(text, document.get("title")))
    first, rest = (messages[0], messages[1:]) if messages[0].is_instruction else (_SYSTEM, messages)
    return [first.with_more(("\n".join(texts),), "\n\n"), *rest]


def _tool_demand(body: ChatBody) -> _ToolDemand:
    is_legacy = "tool_choice" not in body.model_fields_set
    match body.function_call if is_legacy else body.tool_choice:
        case Named(name=name) | NamedChoice(function=Named(name=name)):
            return _ToolDemand("required", name)
        case AllowedChoice(allowed_tools=allowed):
            return _ToolDemand(allowed.mode, None, {tool.function.name for tool in allowed.tools})
        case "none":
            return _ToolDemand("none")
        case "required" | "any":
            return _ToolDemand("required")
    return _ToolDemand("auto")


def _tools(body: ChatBody, demand: _ToolDemand, adjustments: Adjustments) -> tuple[Tool, ...]:
    own = _functions(body.tools, "tools", adjustments)
    added = [
        tool
        for index, message in enumerate(body.messages)
        if message.tools
        for tool in _functions(message.tools, f"messages[{index}].tools", adjustments)
    ]
    tools = with_additions([*own, *body.functions], added)
    has_hosted = len(own) + len(added) < len(body.declared_tools)
    if body.web_search_options is not None:
        leave_out_hosted("web_search_options", adjustments)
        has_hosted = True
    refuse_only_hosted(tools, has_hosted=has_hosted, may_call=demand.mode != "none")
    return tuple(tool for tool in tools if demand.allowed is None or tool.name in demand.allowed)


def _functions(tools: list[_AnyTool], field: str, adjustments: Adjustments) -> list[Tool]:
    functions = []
    for index, tool in enumerate(tools):
        if isinstance(tool, ChatTool):
            functions.append(tool.function)
        elif isinstance(tool, CustomTool):
            custom, grammar = tool.custom, (tool.custom.format or InputFormat()).grammar
            functions.append(
                custom_tool(custom.name, custom.description, grammar.syntax, grammar.definition)
            )
        else:
            leave_out_hosted(f"{field}[{index}]", adjustments)
    return functions
