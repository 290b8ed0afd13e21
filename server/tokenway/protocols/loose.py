"""Values in the shapes that clients give them, and unions that take types which are new to us."""

from collections.abc import Callable
from typing import Annotated, Any, Union, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    GetPydanticSchema,
    Tag,
    model_validator,
)

from tokenway.core.conversation import Json
from tokenway.protocols.long_json import dumps


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else dumps(value).decode()


Text = Annotated[str, BeforeValidator(as_text)]
"""Null is empty, and any other value is its JSON."""


def as_schema(value: Any) -> Any:
    """A schema may be a boolean, and Lua and PHP write an empty object as `[]`."""
    return {} if value is True or value == [] else {"not": {}} if value is False else value


Schema = Annotated[dict[str, Any] | None, BeforeValidator(as_schema)]
"""None is unset, and `{}` allows any value."""


def unnested(raw: Any) -> Any:
    """Chat completions has an object's fields one level down, under the name of its type."""
    if isinstance(raw, dict):
        inner = raw.get(str(raw.get("type") or "function"))
        return {**inner, **raw} if isinstance(inner, dict) else raw
    return raw


def nested(raw: Any) -> Any:
    """The reverse, for chat completions."""
    if not isinstance(raw, dict):
        return raw
    kind = str(raw.get("type") or "function")
    fields = {name: value for name, value in raw.items() if name != "type"}
    return raw if kind in raw or not fields else {"type": kind, kind: fields}


class Flat(BaseModel):
    _unnest = model_validator(mode="before")(staticmethod(unnested))


class Nested(BaseModel):
    _nest = model_validator(mode="before")(staticmethod(nested))


_OTHER = "of another type"


class Foreign(BaseModel, extra="allow"):
    """A block of any other type. Clients gain new types faster than a server does."""

    type: str = ""

    @property
    def fields(self) -> Json:
        return {"type": self.type, **(self.model_extra or {})}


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
