"""Unions whose members go by `type`, and whose last member takes every other type."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, Discriminator, GetPydanticSchema, Tag

from tokenway.core.conversation import Json


class Other(BaseModel, extra="allow"):
    """Clients gain new types faster than a server does."""

    type: str = ""


def _without_nulls(value: Any) -> Any:
    """Clients send null for "not set"."""
    if isinstance(value, dict) and None in value.values():
        return {name: inner for name, inner in value.items() if inner is not None}
    return value


def by_type(untyped: Callable[[Json], str]) -> GetPydanticSchema:
    """Annotates such a union. `untyped` gives the type of an object that names none."""

    def schema_of(union: Any, handler: Any) -> Any:
        *known, other = get_args(union)
        names = {
            kind: member.__name__
            for member in known
            for kind in get_args(member.model_fields["type"].annotation)
        }

        def choose(value: Any) -> str:
            kind = value.get("type") or untyped(value) if isinstance(value, dict) else None
            return str(names.get(str(kind), other.__name__))

        members = (Annotated[member, Tag(member.__name__)] for member in (*known, other))
        tagged = Annotated[reduce(or_, members), Discriminator(choose)]  # type: ignore[valid-type]
        return handler(Annotated[tagged, BeforeValidator(_without_nulls)])

    return GetPydanticSchema(schema_of)
