"""The request."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    model_validator,
)

from tokenway.core.conversation import Json
from tokenway.protocols.fields import Items, PositiveCount, ReplyLimit
from tokenway.protocols.responses.items import Item, Reference, TextOptions
from tokenway.protocols.responses.spellings import translate
from tokenway.protocols.responses.tools import AnyTool, Declared, ToolName
from tokenway.protocols.spellings import OTHER_LIMITS
from tokenway.protocols.thinking import ReasoningOptions, as_reasoning
from tokenway.protocols.translated import TranslatedBody

Mode = Literal["none", "auto", "required"]


class ToolChoice(ToolName):
    """One tool, or with the type `allowed_tools` several."""

    mode: Mode = "auto"
    tools: Items[ToolName] = []


class ResponsesReasoning(ReasoningOptions):
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        default=None, validation_alias=AliasChoices("summary", "generate_summary")
    )
    mode: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class Recalled(NamedTuple):
    """What a request names but does not hold, as the store has it."""

    earlier: list[Item] = []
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

    input: str | Items[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=4096)
    store: bool | None = None
    """True by default, unless the server stores nothing."""
    max_output_tokens: ReplyLimit | None = None
    stop: str | Items[str] = []
    tools: Items[AnyTool] = []
    tool_choice: Mode | ToolChoice = "auto"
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
    _recalled: Recalled | None = PrivateAttr(default=None)
    _declared: dict[str, Declared] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _translate(cls, raw: Json, validate: ModelWrapValidatorHandler[Self]) -> Self:
        overruled = translate(raw)
        body, sent = validate(raw), raw.get("input", [])
        body._overruled = overruled
        body._sent_input = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
        return body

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
        has_references = not isinstance(self.input, str) and Reference in map(type, self.input)
        return (has_references or bool(self.previous_response_id)) and self._recalled is None

    @property
    def recalled(self) -> Recalled:
        return self._recalled or Recalled()

    def recall(self, recalled: Recalled) -> None:
        self._recalled = recalled

    @property
    def declared(self) -> dict[str, Declared]:
        """The tools of the request and of its history, by the names that the model sees."""
        return self._declared

    def declare(self, tools: dict[str, Declared]) -> None:
        self._declared = tools

    def forget_input(self) -> None:
        super().forget_input()
        self._sent_input, self._recalled = [], Recalled()


_NO_OPTIONS = ResponsesReasoning()
