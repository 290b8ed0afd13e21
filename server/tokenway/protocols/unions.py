"""Unions of blocks that are told apart by `type`, and that take types which are new to us."""

from collections.abc import Callable
from typing import Annotated, Any, Union, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    GetPydanticSchema,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tokenway.core.conversation import Json

_OTHER = "of another type"


class Foreign(BaseModel, extra="allow"):
    """A block of any other type. Clients gain new types faster than a server does."""

    type: str = ""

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


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict) and None in value.values():
        return {name: inner for name, inner in value.items() if inner is not None}
    return value


NULL_IS_UNSET = BeforeValidator(_without_nulls)


def by_type(untyped: str | Callable[[Json], str] = "") -> GetPydanticSchema:
    """For `Annotated[A | B | Foreign, by_type()]`. A fault in a known type is an error.

    `untyped` is, or gives, the type of a block that names none.
    """

    def schema(union: Any, schema_of: Any) -> Any:
        *known, foreign = get_args(union)
        tags = {
            name: f"of type {member.__name__}"
            for member in known
            for name in get_args(member.model_fields["type"].annotation)
        }

        def tag_of(block: Any) -> str:
            if isinstance(block, dict):
                name = block.get("type") or (untyped(block) if callable(untyped) else untyped)
            else:
                name = getattr(block, "type", None)
            return tags.get(str(name), _OTHER)

        members = [Annotated[member, Tag(f"of type {member.__name__}")] for member in known]
        tagged = Union[(*members, Annotated[foreign, Tag(_OTHER)])]  # type: ignore[valid-type]
        return schema_of.generate_schema(Annotated[tagged, Discriminator(tag_of)])

    return GetPydanticSchema(schema)
