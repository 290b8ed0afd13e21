"""Sums up the rewards of a run, by the version of the weights and by group.

A reward counts once, however many trajectories inherit it. Those of sessions and those of calls are
kept apart, since they are seldom on one scale.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import starmap
from typing import Literal, NamedTuple

from tokenway.core.conversation import Json
from tokenway.protocols.long_json import LargeItems
from tokenway.sessions.notes import SAMPLED, is_rewarded
from tokenway.sessions.session import Summary
from tokenway.store.holders import Holders

_MOST_GROUPS = 1000
_MOST_SERIES = 32
_MOST_VERSIONS = 5000

_Group = tuple[str, str]
"""Its key's holder, and its name."""
_Version = tuple[str, str | None]
"""Its model, and its name if that is known."""
_Level = Literal["sessions", "calls"]


def _new_values() -> "array[float]":
    return array("d")


@dataclass(slots=True)
class _Members:
    started_at: float
    sessions: int = 0
    closed: int = 0


class _Series(NamedTuple):
    """The values of one reward."""

    values: "array[float]"
    by_version: "defaultdict[_Version, array[float]]"
    by_group: "defaultdict[_Group, array[float]]"


def _statistics(values: Sequence[float]) -> Json:
    count, least, most = len(values), min(values), max(values)
    # A reward may be any float, so the sums are made on a scale at which they cannot overflow.
    _, exponent = math.frexp(max(-least, most))
    scaled = [math.ldexp(value, -exponent) for value in values]
    mean = min(max(math.fsum(scaled) / count, min(scaled)), max(scaled))
    deviation = math.sqrt(math.fsum([(value - mean) ** 2 for value in scaled]) / count)
    return {
        "count": count,
        "mean": math.ldexp(mean, exponent),
        "deviation": math.ldexp(min(deviation, max(map(abs, scaled))), exponent),
        "min": least,
        "max": most,
    }


def _named(rewards: Json) -> Iterator[tuple[str | None, float]]:
    if rewards["reward"] is not None:
        yield None, rewards["reward"]
    yield from rewards["rewards"].items()


class RewardTally:
    """Give it the newest sessions first: beyond its limits, it leaves out what comes last."""

    def __init__(self) -> None:
        self.left_out: set[str] = set()
        self._session_count = 0
        self._groups: dict[_Group, _Members] = {}
        self._first_sampled: dict[_Version, float] = {}
        self._series: dict[tuple[_Level, str | None], _Series] = {}

    def add_session(self, summary: Summary, notes: Json) -> None:
        self._session_count += 1
        group = self._join_group(summary, notes["group"])
        if is_rewarded(notes):
            # A reward that came before the first call is for none of them.
            models = () if notes["rewarded_calls"] == 0 else summary.models
            unknown = [(model, None, 0) for model in models]
            self._add("sessions", notes, notes[SAMPLED] or unknown, group)

    def add_calls(self, summary: Summary, notes: Json, by_call: dict[str, Json]) -> None:
        """For a session that has been added."""
        group = (summary.key, notes["group"])
        for rewards in by_call.values():
            sampled = rewards.get(SAMPLED, ())
            self._add("calls", rewards, sampled, group if group in self._groups else None)

    def _join_group(self, summary: Summary, name: str | None) -> _Group | None:
        if name is None:
            return None
        if (members := self._groups.get(group := (summary.key, name))) is None:
            if len(self._groups) == _MOST_GROUPS:
                self.left_out.add("groups")
                return None
            members = self._groups[group] = _Members(summary.created_at)
        members.started_at = min(members.started_at, summary.created_at)
        members.sessions += 1
        members.closed += summary.closed_at is not None
        return group

    def _add(
        self,
        level: _Level,
        rewards: Json,
        sampled: Sequence[tuple[str, str | None, float]],
        group: _Group | None,
    ) -> None:
        versions = [(m, name) for m, name, at in sampled if self._note_version((m, name), at)]
        for name, value in _named(rewards):
            if series := self._series.get((level, name)) or self._start_series(level, name):
                series.values.append(value)
                for version in versions:
                    series.by_version[version].append(value)
                if group:
                    series.by_group[group].append(value)

    def _note_version(self, version: _Version, at: float) -> bool:
        """Returns whether there is room for it."""
        first = self._first_sampled.get(version)
        if first is None and len(self._first_sampled) == _MOST_VERSIONS:
            self.left_out.add("versions")
            return False
        if first is None or at < first:
            self._first_sampled[version] = at
        return True

    def _start_series(self, level: _Level, name: str | None) -> _Series | None:
        if name is not None and len(self._series) >= _MOST_SERIES:
            self.left_out.add("rewards")
            return None
        series = _Series(_new_values(), defaultdict(_new_values), defaultdict(_new_values))
        self._series[level, name] = series
        return series

    def json(self, holders: Holders) -> Json:
        groups = sorted(self._groups.items(), key=lambda item: -item[1].started_at)
        named = {group: {"group": group[1], "key": holders.label(group[0])} for group, _ in groups}

        def shown(level: _Level, name: str | None) -> Json:
            values, by_version, by_group = self._series[level, name]
            return {
                "of": level,
                "name": name,
                **_statistics(values),
                "by_version": [
                    {"model": model, "version": version, **_statistics(by_version[model, version])}
                    for model, version in sorted(by_version, key=self._first_sampled.__getitem__)
                ],
                "by_group": [
                    names | _statistics(by_group[group])
                    for group, names in named.items()
                    if group in by_group
                ],
            }

        order = sorted(self._series, key=lambda s: (s[0] == "calls", s[1] is not None, s[1]))
        return {
            "object": "rewards",
            "session_count": self._session_count,
            "left_out": sorted(self.left_out),
            "groups": [named[group] | asdict(members) for group, members in groups],
            "rewards": LargeItems(starmap(shown, order)),
        }
