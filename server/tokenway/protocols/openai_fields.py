"""Request fields that chat and text completions share."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from tokenway.core.conversation import ResponseFormat
from tokenway.formats.reader import TextRules
from tokenway.grammars.reading import KEYWORDS
from tokenway.protocols.fields import Items, PositiveCount
from tokenway.protocols.loose import Nested, Schema
from tokenway.protocols.vllm_fields import ScoringFields

_DEFAULT_NAME = "response"


class StreamOptions(BaseModel, frozen=True):  # pydantic copies a default that is not frozen.
    include_usage: bool | None = None


class ChoiceFields(ScoringFields):
    n: PositiveCount = 1
    stop: str | Items[str] = Field(
        default_factory=list, validation_alias=AliasChoices("stop", "stop_sequences")
    )
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    def text_rules(self) -> TextRules:
        # Harnesses pad their stop lists with empty strings, which can match nothing.
        stops = filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)
        return TextRules(
            tuple(stops), self.include_stop_str_in_output, not self.skip_special_tokens
        )


def _or_default_name(name: Any) -> Any:
    return _DEFAULT_NAME if name is None else name


class NamedSchema(BaseModel):
    name: Annotated[str, BeforeValidator(_or_default_name)] = _DEFAULT_NAME
    description: str | None = None
    schema_: Schema = Field(default=None, alias="schema")

    def response_format(self) -> ResponseFormat:
        return ResponseFormat(self.schema_, self.name, self.description)


def _as_named(raw: Any) -> Any:
    """The schema itself often stands where it belongs one level down, beside a name."""
    is_bare = isinstance(raw, dict) and "schema" not in raw and not KEYWORDS.isdisjoint(raw)
    return {"schema": raw} if is_bare or isinstance(raw, bool) else raw


class SchemaFormat(Nested):
    type: Literal["json_schema"]
    json_schema: Annotated[NamedSchema, BeforeValidator(_as_named)]

    def response_format(self) -> ResponseFormat:
        return self.json_schema.response_format()


class PlainFormat(BaseModel):
    type: Literal["text", "json_object"]
    schema_: Schema = Field(default=None, alias="schema")
    """llama.cpp takes a schema here."""

    def response_format(self) -> ResponseFormat | None:
        return ResponseFormat(self.schema_) if self.type == "json_object" else None
