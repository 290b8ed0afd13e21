"""The request."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from tokenway.core.adjustments import Adjustments
from tokenway.protocols.chat.history import ChatMessage, TextPart
from tokenway.protocols.chat.tools import AnyTool, Named, SentFunction, ToolChoice
from tokenway.protocols.fields import (
    Alternatives,
    Items,
    ReplyLimit,
)
from tokenway.protocols.loose import Text, as_parts
from tokenway.protocols.openai_fields import ChoiceFields, PlainFormat, SchemaFormat
from tokenway.protocols.thinking import ThinkingBody

_OWN = {"functions", "function_call", "documents", "web_search_options"}
_SystemText = Annotated[str | Items[TextPart], BeforeValidator(as_parts)]


class ChatBody(ChoiceFields, ThinkingBody):
    unsupported = {name: v for name, v in ThinkingBody.unsupported.items() if name not in _OWN}
    left_out = {**ThinkingBody.left_out, "add_special_tokens": (False,)}

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_tokens: ReplyLimit | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "max_output_tokens")
    )
    max_completion_tokens: ReplyLimit | None = None
    """Wins over `max_tokens`."""
    system: _SystemText = ""
    instructions: _SystemText = ""
    """This and `system` are the other protocols' fields for a first system message."""
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Items[AnyTool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    functions: Items[SentFunction] = Field(default_factory=list)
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
    def declared_tools(self) -> list[AnyTool]:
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

    @property
    def wants_logprobs(self) -> bool:
        """`top_logprobs` alone asks for them too."""
        return self.logprobs if "logprobs" in self.model_fields_set else self.top_logprobs > 0

    def sampling_fields(self, adjustments: Adjustments) -> dict[str, Any]:
        """The arguments for `Task` that say how to sample."""
        if self.top_logprobs and not self.wants_logprobs:
            adjustments.add("top_logprobs", "`top_logprobs` needs `logprobs: true`.")
        limit = self.max_completion_tokens or self.max_tokens or None
        if limit is None and 0 in (self.max_completion_tokens, self.max_tokens):
            adjustments.add("max_tokens", "A reply has at least one token.")
        logprobs = self.top_logprobs if self.wants_logprobs else None
        fields = self.task_fields(max_tokens=limit, logprobs=logprobs)
        return self.with_vllm_fields(fields, adjustments)
