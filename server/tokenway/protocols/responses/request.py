"""The request, and its task."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Json, Message
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.reader import TextRules
from tokenway.pipeline.summaries import summary_task
from tokenway.pipeline.task import Task
from tokenway.protocols.field_groups import TranslatedBody
from tokenway.protocols.fields import OTHER_LIMITS, Items, PositiveCount, ReplyLimit
from tokenway.protocols.responses.history import (
    PREVIOUS,
    ActiveTools,
    Exchange,
    Exchanges,
    History,
    opens_exchange,
)
from tokenway.protocols.responses.items import (
    CompactionTrigger,
    Item,
    MessageItem,
    Reference,
    TextOptions,
    ToolsItem,
    UpdateItem,
)
from tokenway.protocols.responses.tools import AnyTool, Declared, ToolName
from tokenway.protocols.seen_items import Reused, SeenItems
from tokenway.protocols.thinking import ReasoningOptions, as_reasoning
from tokenway.protocols.tools import refuse_only_hosted

_Mode = Literal["none", "auto", "required"]
_OWN_NAMES = {
    "messages": "input",
    "system": "instructions",
    "max_completion_tokens": "max_output_tokens",
    "max_tokens": "max_output_tokens",
    "stop_sequences": "stop",
    "functions": "tools",
    "function_call": "tool_choice",
    "response_format": "text.format",
}
_MODES = {"any": "required", "required": "required", "auto": "auto", "none": "none"}


class ToolChoice(ToolName):
    """One tool, or with the type `allowed_tools` several."""

    mode: _Mode = "auto"
    tools: Items[ToolName] = []


class ResponsesReasoning(ReasoningOptions):
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        default=None, validation_alias=AliasChoices("summary", "generate_summary")
    )
    mode: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class Recalled(NamedTuple):
    """What a request names but does not hold, as the store has it."""

    earlier: list[Json] = []
    """The items up to the end of the previous response."""
    is_cut: bool = False
    """Whether there were yet earlier ones."""
    referenced: dict[str, Item] = {}


class ResponsesBody(TranslatedBody):
    unsupported = {**TranslatedBody.unsupported, "conversation": (), "prompt": ()}
    advice = {
        **TranslatedBody.advice,
        "conversation": "Use `previous_response_id`, or send the whole history as `input`.",
        "prompt": "This server has no stored prompts. Use `instructions` and `input`.",
    }
    spellings = {
        **TranslatedBody.spellings,
        "max_tokens": ("max_output_tokens", "max_completion_tokens", "max_tokens", *OTHER_LIMITS),
        **dict.fromkeys(("messages", "input"), ("input", "messages", "previous_response_id")),
        "response_format": ("text.format", "response_format"),
    }

    input: str | Exchanges = []
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=4096)
    store: bool | None = None
    """True by default, unless the server stores nothing."""
    max_output_tokens: ReplyLimit | None = None
    stop: str | Items[str] = []
    tools: Annotated[Items[AnyTool], Reused(1)] = []
    tool_choice: _Mode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: PositiveCount | None = None
    """It counts the calls of hosted tools, and there never is one."""
    text: TextOptions = TextOptions()
    reasoning: Annotated[ResponsesReasoning | bool | None, BeforeValidator(as_reasoning)] = None
    include: Items[str] = []
    metadata: dict[str, Any] = {}
    safety_identifier: str | None = None
    add_generation_prompt: bool | None = None
    """True by default, unless the final message is continued."""
    continue_final_message: bool = False

    background: bool = False
    """This field and the next are only reported as adjusted."""
    context_management: Items[Any] = []

    _sent_input: list[Json] = PrivateAttr()
    _seen: SeenItems | None = PrivateAttr()
    _recalled: Recalled | None = PrivateAttr(default=None)
    _declared: dict[str, Declared] = PrivateAttr()
    _changes: list[ToolsItem | UpdateItem] = PrivateAttr()
    _has_trigger: bool = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _translate(
        cls, raw: Json, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        overruled = _rename(raw)
        body, sent = validate(raw), raw.get("input", [])
        body._overruled, body._seen = overruled, info.context
        body._sent_input = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
        last = body.input[-1].items[-1] if body.input and isinstance(body.input, list) else None
        body._has_trigger, body._changes = isinstance(last, CompactionTrigger), []
        return body

    @property
    def compacts(self) -> bool:
        """Whether it asks for a summary of its history, and not for an answer."""
        return self._has_trigger

    @property
    def changes(self) -> list[ToolsItem | UpdateItem]:
        """The items of the history that have changed its tools or options."""
        return self._changes

    @property
    def sent_input(self) -> list[Json]:
        """The items with every field that the client gave them."""
        return self._sent_input

    @property
    def wants_logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include or super().wants_logprobs

    @property
    def reasoning_options(self) -> ResponsesReasoning:
        return self.reasoning if isinstance(self.reasoning, ResponsesReasoning) else _NO_OPTIONS

    @property
    def summary(self) -> str | None:
        return None if (wanted := self.reasoning_options.summary) == "none" else wanted

    @property
    def needs_recall(self) -> bool:
        """Whether it names stored responses or items, which have not been looked for yet."""
        has_references = isinstance(self.input, list) and any(e.has_references for e in self.input)
        return (has_references or bool(self.previous_response_id)) and self._recalled is None

    @property
    def recalled(self) -> Recalled:
        return self._recalled or Recalled()

    def recall(self, recalled: Recalled) -> None:
        self._recalled = recalled

    def exchanges(self) -> list[Exchange]:
        """The whole history, from the start of its chain."""
        own = self.input
        if isinstance(own, str):
            own = [Exchange([MessageItem(content=own)])]
        if not (earlier := self.recalled.earlier):
            return own
        *before, last = _EXCHANGES.validate_python(earlier, context=self._seen)
        if own and not opens_exchange(self.sent_input[0]):
            last, own = Exchange(last.items + own[0].items), own[1:]
        return [*before, last, *own]

    @property
    def declared(self) -> dict[str, Declared]:
        """The tools of the request and of its history, by the names that the model sees."""
        return self._declared

    def declare(self, tools: dict[str, Declared]) -> None:
        self._declared = tools

    def forget_input(self) -> None:
        super().forget_input()
        self._sent_input, self._recalled = [], Recalled()


class CompactBody(ResponsesBody):
    unsupported = {**ResponsesBody.unsupported, "stream": (False,), "store": (False,)}
    advice = {
        **ResponsesBody.advice,
        **dict.fromkeys(
            ("stream", "store"), "Use /v1/responses, with a `compaction_trigger` as the last item."
        ),
    }

    store: bool | None = False

    @property
    def compacts(self) -> bool:
        return True


_NO_OPTIONS = ResponsesReasoning()
_EXCHANGES: TypeAdapter[list[Exchange]] = TypeAdapter(Exchanges)


def _rename(raw: Json) -> list[str]:
    """Renames other protocols' fields in place. Returns those that lose to another value."""
    overruled = []
    for name, own in _OWN_NAMES.items():
        if name not in raw:
            continue
        holder, value = raw, _joined(raw.pop(name)) if name == "system" else raw.pop(name)
        if own.startswith("text.") and isinstance(text := raw.get("text", {}), dict):
            holder = raw["text"] = dict(text)
        if holder.get(key := own.removeprefix("text.")) is None:
            holder[key] = value
        elif holder[key] != value:
            overruled += _settle(holder, key, name, value)
    if isinstance(sent := raw.get("input"), dict | list):
        items = sent if isinstance(sent, list) else [sent]
        raw["input"] = [{"role": "user", "content": i} if isinstance(i, str) else i for i in items]
    if isinstance(choice := raw.get("tool_choice"), str):
        raw["tool_choice"] = _MODES.get(choice, choice)
    elif isinstance(choice, dict):
        if choice.get("disable_parallel_tool_use"):
            raw.setdefault("parallel_tool_calls", False)
        raw["tool_choice"] = _MODES.get(str(choice.get("type")), choice)
    return overruled


def _settle(holder: Json, own: str, name: str, value: Any) -> list[str]:
    """For a field with two values. No text and no tool is dropped, but an option gives way."""
    if own == "input":
        raise InvalidRequest("`input` and `messages` differ. Send the history in one.", own)
    if own == "instructions" and isinstance(holder[own], str) and isinstance(value, str):
        holder[own] = "\n".join(filter(None, (value, holder[own])))
    elif own == "tools" and isinstance(holder[own], list) and isinstance(value, list):
        holder[own] = holder[own] + value
    else:
        return [name]
    return []


def _joined(blocks: Any) -> Any:
    if isinstance(blocks, list):
        texts = [block.get("text") if isinstance(block, dict) else None for block in blocks]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    return blocks


def to_task(body: ResponsesBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    _report_unserved(body, adjustments)
    tools = ActiveTools(body.tools, adjustments)
    history = _read_history(body, tools, adjustments)
    instructions = [] if body.instructions is None else [Message("system", (body.instructions,))]
    if not (messages := (*instructions, *history)):
        raise InvalidRequest("`input` is empty.", "input")
    if body.compacts and all(message.is_instruction for message in messages):
        raise InvalidRequest("`input` has no dialogue to compact.", "input")
    body.declare(tools.tools())
    conversation = Conversation(
        messages,
        parallel_calls=body.parallel_tool_calls,
        response_format=body.text.format.response_format() if body.text.format else None,
        add_generation_prompt=body.add_generation_prompt is not False
        and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        **_tool_fields(body, has_hosted=tools.has_hosted),
        **body.thinking_fields(model_format, adjustments),
    )
    stops = filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)
    fields = body.generation_fields(body.max_output_tokens, adjustments)
    task = Task(conversation, rules=TextRules(tuple(stops)), **fields)
    return summary_task(task, conversation) if body.compacts else task


def _read_history(
    body: ResponsesBody, tools: ActiveTools, adjustments: Adjustments
) -> list[Message]:
    """It also applies the items that change the tools or the options."""
    history, (earlier, is_cut, referenced) = History(adjustments), body.recalled
    history.has_lost_start = is_cut
    start = -len(earlier)
    for exchange in body.exchanges():
        if exchange.unadjusted:
            history.extend(exchange.unadjusted)
        else:
            for index, sent in enumerate(exchange.items, start):
                item = referenced.get(sent.id, sent) if isinstance(sent, Reference) else sent
                place = PREVIOUS if index < 0 else f"input[{index}]"
                history.add(item, place)
                tools.add(item, place)
                if isinstance(item, ToolsItem | UpdateItem):
                    body.changes.append(item)
                if isinstance(item, UpdateItem):
                    _update(body, item)
        start += len(exchange.items)
    return history.messages()


def _report_unserved(body: ResponsesBody, adjustments: Adjustments) -> None:
    reasoning = body.reasoning_options
    unserved = (
        ("background", body.background, "A response is made while its request waits."),
        (
            "context_management",
            body.context_management,
            "A history is compacted only on request, as with /v1/responses/compact.",
        ),
        (
            "add_generation_prompt",
            body.add_generation_prompt and body.continue_final_message,
            "`continue_final_message` and `add_generation_prompt` cannot both be true.",
        ),
        ("text.verbosity", body.text.verbosity in ("low", "high"), "No template has a verbosity."),
        ("reasoning.summary", body.summary == "concise", "The summary is the whole reasoning."),
        ("reasoning.mode", reasoning.mode not in (None, "standard"), "There is only one mode."),
        (
            "reasoning.context",
            reasoning.context not in (None, "auto"),
            "The template decides which past reasoning the model sees.",
        ),
    )
    for field, is_asked, cause in unserved:
        if is_asked:
            adjustments.add(field, cause)


def _update(body: ResponsesBody, item: UpdateItem) -> None:
    """The response then shows the options that it was made with."""
    if item.reasoning and (effort := item.reasoning.effort):
        body.reasoning = body.reasoning_options.model_copy(update={"effort": effort})
    if item.text and item.text.format:
        body.text = body.text.model_copy(update={"format": item.text.format})


def _tool_fields(body: ResponsesBody, *, has_hosted: bool) -> dict[str, Any]:
    tools = [declared.as_function() for declared in body.declared.values()]
    choice, forced = body.tool_choice, None
    if isinstance(choice, str):
        mode, offered = choice, tools
    elif choice.type == "allowed_tools":
        names = {tool.flat_name for tool in choice.tools}
        mode, has_hosted = choice.mode, "" in names
        offered = tools = [tool for tool in tools if tool.name in names]
    else:
        mode, forced = "required", choice.flat_name
        if not forced and choice.type in ("function", "custom", "tool"):
            raise InvalidRequest("`tool_choice.name`: Field required", "tool_choice.name")
        offered, has_hosted = (tools, has_hosted) if forced else ([], True)
    refuse_only_hosted(offered, has_hosted=has_hosted, may_call=mode != "none")
    return {"tools": tuple(tools), "tool_choice": mode, "forced_tool": forced}
