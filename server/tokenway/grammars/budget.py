"""What the schemas of one request may cost, counted before any grammar compiler sees them."""

from tokenway.config.limits import Limits
from tokenway.grammars import regex

DEEPEST = 100
"""Subschemas and references inside one another. Compilers recurse, and crash on thousands."""
_STEPS_PER_PART = 20


class OverLimit(Exception):
    """The message names the limit."""


class Budget:
    """A subschema, a value of an `enum`, or 32 characters of a name or a value each count one.

    What is harder for a grammar compiler counts more, about in proportion to xgrammar's time.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._seen: set[object] = set()
        self._steps = 0
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self._limits.max_schema_size:
            raise OverLimit(
                "with references expanded, the request's schemas are over this server's limit of "
                f"{self._limits.max_schema_size} parts (--max-schema-size)"
            )

    def spend_once(self, part: object, size: int) -> None:
        """For a part that is compiled once, however often it is used."""
        if part not in self._seen:
            self._seen.add(part)
            self.spend(size)

    def affords(self, part: object, size: int) -> bool:
        """For what can be done without. It gets half, so that the rest still has room."""
        return part in self._seen or 2 * (self.spent + size) <= self._limits.max_schema_size

    def spend_steps(self, count: int = 1) -> None:
        """For the gateway's own work on a pattern or a grammar."""
        parts, self._steps = divmod(self._steps + count, _STEPS_PER_PART)
        self.spend(parts)

    def check_depth(self, depth: int) -> None:
        if depth > DEEPEST:
            raise OverLimit(f"with references followed, it is nested over {DEEPEST} deep")

    def check_pattern(self, pattern: str) -> None:
        if len(pattern) > (longest := self._limits.max_pattern_length):
            raise OverLimit(
                f"it is over this server's limit of {longest} characters (--max-pattern-length)"
            )
        self.spend(len(pattern) // 8)
        if regex.nesting(pattern) > regex.DEEPEST_NESTING:
            raise OverLimit(f"its groups are nested over {regex.DEEPEST_NESTING} deep")
