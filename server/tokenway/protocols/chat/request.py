"""The request."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    Field,
    GetPydanticSchema,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Tool
from tokenway.protocols.fields import (
    MOST_LOGPROBS,
    Body,
    ConversationBody,
    Count,
    Effort,
    Items,
    Name,
    ReplyLimit,
)
from tokenway.protocols.openai_fields import ChoiceFields, PlainFormat, SchemaFormat


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class CalledFunction(BaseModel):
    name: Name
    arguments: str | dict[str, Any] | None = None


class PastCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Items[PastCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


def _as_sent(raw: Any, validate: ValidatorFunctionWrapHandler) -> Tool:
    """Templates print the definition, so it keeps the client's key order and gains no field."""
    strict = bool(validate(raw).strict)
    return Tool({k: v for k, v in raw.items() if v is not None and k != "strict"}, strict)


class ChatTool(BaseModel):
    type: Literal["function"] = "function"
    function: Annotated[
        Tool, GetPydanticSchema(lambda _, schema_of: schema_of(Function)), WrapValidator(_as_sent)
    ]


class FunctionName(BaseModel):
    name: str


class NamedChoice(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class Thinking(BaseModel):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None


class ChatBody(ChoiceFields, ConversationBody):
    unsupported = {
        **Body.unsupported,
        "reasoning": (),
    }
    left_out = {**ConversationBody.left_out, "add_special_tokens": (False,)}

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_tokens: ReplyLimit | None = None
    max_completion_tokens: ReplyLimit | None = None
    """Wins over `max_tokens`."""
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_LOGPROBS)
    tools: Items[ChatTool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    reasoning_effort: Effort | None = None
    thinking: Thinking | None = None
    add_generation_prompt: bool | None = None
    """True by default, unless the final message is continued."""
    continue_final_message: bool = False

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
