"""Unions of blocks that are told apart by `type`, and that take types which are new to us."""

from typing import Annotated, Any, Union, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    GetPydanticSchema,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tokenway.core.conversation import Json

_OTHER = "of another type"


class Foreign(BaseModel):
    """A block of any other type."""

    model_config = ConfigDict(extra="allow")
    type: str

    @property
    def fields(self) -> Json:
        return {"type": self.type, **(self.model_extra or {})}


def _or_foreign(block: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(block)
    except ValidationError:
        if not any(value for name, value in block.items() if name != "type"):
            raise
        return Foreign.model_validate(block)


OR_FOREIGN = WrapValidator(_or_foreign)
"""Follows `by_type()` for content. A tool's data, or another API's block, may have the `type` of
one of ours and other fields. It is then foreign, unless it holds nothing at all."""


def by_type() -> GetPydanticSchema:
    """For `Annotated[A | B | Foreign, by_type()]`. A fault in a known type is an error."""

    def schema(union: Any, schema_of: Any) -> Any:
        *known, foreign = get_args(union)
        tags = {
            name: f"of type {member.__name__}"
            for member in known
            for name in get_args(member.model_fields["type"].annotation)
        }
        required = [member for member in known if member.model_fields["type"].is_required()]
        default = next((f"of type {m.__name__}" for m in known if m not in required), _OTHER)

        def tag_of(block: Any) -> str:
            name = block.get("type") if isinstance(block, dict) else getattr(block, "type", None)
            return tags.get(name, _OTHER) if isinstance(name, str) else default

        members = [Annotated[member, Tag(f"of type {member.__name__}")] for member in known]
        tagged = Union[(*members, Annotated[foreign, Tag(_OTHER)])]  # type: ignore[valid-type]
        return schema_of.generate_schema(Annotated[tagged, Discriminator(tag_of)])

    return GetPydanticSchema(schema)
