"""The JSON numbers that are multiples of another, as an automaton over their characters."""

from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache

from tokenway.schemas import numbers, regex_syntax
from tokenway.schemas.automata import Automaton, Steps, TooComplex
from tokenway.schemas.regex import Characters

_LETTERS = {character: Characters.of([(ord(character),) * 2]) for character in "-.0123456789"}
_MOST_PLACES = 9
_State = tuple[int, int, int | None]
"""That of the range's automaton, the remainder so far, and the decimals read, if a point was."""


@lru_cache(64)
def multiples(
    step: float, bounds: tuple[float, float] | None, *, whole: bool
) -> tuple[Automaton | None, int]:
    """None if it is too large. Also returns the steps that it took."""
    exact, steps = Decimal(repr(step)).normalize(), Steps()
    places = len(f"{exact:f}".partition(".")[2])
    if places > _MOST_PLACES or exact > 10**_MOST_PLACES:
        return None, 0
    divisor = int(exact.scaleb(places))
    if bounds:
        source = numbers.between(Decimal(repr(bounds[0])), Decimal(repr(bounds[1])), whole=whole)
    else:
        source = "-?(?:0|[1-9][0-9]*)" + "(?:[.][0-9]+)?" * (not whole)

    def leave(at: _State) -> Iterator[tuple[Characters, _State]]:
        state, rest, decimals = at
        for character, letter in _LETTERS.items():
            to = next((to for to, each in written.moves[state].items() if character in each), None)
            if to is None:
                continue
            if not character.isdigit():
                yield letter, (to, rest, 0 if character == "." else None)
            elif decimals != places:
                after = None if decimals is None else decimals + 1
                yield letter, (to, (10 * rest + int(character)) % divisor, after)
            elif character == "0":
                yield letter, (to, rest, decimals)

    def is_end(at: _State) -> bool:
        return at[0] in written.ends and at[1] * 10 ** (places - (at[2] or 0)) % divisor == 0

    try:
        written = Automaton.of(regex_syntax.parse(source, anchored=True), steps)
        start: _State = (0, 0, None)
        return Automaton.explore(start, leave, is_end, steps), steps.taken
    except TooComplex:
        return None, steps.taken
