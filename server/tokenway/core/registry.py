"""Things that are chosen by name, from this package or from another's entry points."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar, cast

from tokenway.core.errors import SetupError

T = TypeVar("T")


class Registry(Generic[T]):
    """Entries are imported when asked for, so an unused engine costs nothing."""

    def __init__(self, kind: str, group: str, built_in: Mapping[str, str]) -> None:
        self._kind = kind
        self._group = group
        self._built_in = built_in

    @cached_property
    def _entries(self) -> dict[str, EntryPoint]:
        # Other packages come first, so that they can replace a built-in or be detected before it.
        entries = {entry.name: entry for entry in entry_points(group=self._group)}
        for name, target in self._built_in.items():
            entries.setdefault(name, EntryPoint(name, target, self._group))
        return entries

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise SetupError(f"There is no {self._kind} {name!r}. Choose from: {', '.join(self)}.")
        return cast(T, self._entries[name].load())
