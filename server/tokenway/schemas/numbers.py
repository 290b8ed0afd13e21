"""Patterns for the JSON numbers between two bounds, written without an exponent."""

from decimal import Decimal

LARGEST = 9 * 10**18
"""The bound where a schema has only the other, or a larger one. llguidance has 64 bits."""


def between(lowest: Decimal, highest: Decimal, *, whole: bool) -> str:
    """Both bounds are included. With `whole` they are integers, and so are the numbers."""
    options = []
    if lowest < 0:
        nearest = min(highest, Decimal(-1 if whole else 0))
        options.append(f"-{_magnitudes(nearest.copy_abs(), lowest.copy_abs(), whole)}")
    if highest >= 0:
        options.append(_magnitudes(max(lowest, Decimal(0)).copy_abs(), highest.copy_abs(), whole))
    return _either(options)


def _either(options: list[str]) -> str:
    return f"(?:{'|'.join(options)})"


def _magnitudes(lowest: Decimal, highest: Decimal, whole: bool) -> str:
    first, last = int(lowest), int(highest)
    if whole:
        return _integers(first, last)
    low, high = (f"{bound:f}".partition(".")[2].rstrip("0") for bound in (lowest, highest))
    if first == last:
        return f"{first}{_decimals(low, high, '[.]')}"
    options = [f"{first}{_decimals(low, None, '[.]')}", f"{last}{_decimals('', high, '[.]')}"]
    if last - first > 1:
        options.append(_integers(first + 1, last - 1) + _decimals("", None, "[.]"))
    return _either(options)


def _integers(first: int, last: int) -> str:
    low, high = str(first), str(last)
    if len(low) == len(high):
        return _digits(low, high)
    options = [_digits(low, "9" * len(low)), _digits("1".ljust(len(high), "0"), high)]
    if len(high) - len(low) > 1:
        options.append(f"[1-9][0-9]{{{len(low)},{len(high) - 2}}}")
    return _either(options)


def _digits(low: str, high: str) -> str:
    """The strings from `low` to `high`, which are equally long."""
    if low == high:
        return low
    rest = len(low) - 1
    if not low[1:].strip("0") and not high[1:].strip("9"):
        return f"[{low[0]}-{high[0]}]" + (f"[0-9]{{{rest}}}" if rest else "")
    if low[0] == high[0]:
        return low[0] + _digits(low[1:], high[1:])
    options = [low[0] + _digits(low[1:], "9" * rest), high[0] + _digits("0" * rest, high[1:])]
    if int(high[0]) - int(low[0]) > 1:
        options.append(f"[{int(low[0]) + 1}-{int(high[0]) - 1}][0-9]{{{rest}}}")
    return _either(options)


def _decimals(low: str, high: str | None, lead: str = "") -> str:
    """Digits d with 0.low <= 0.d <= 0.high, after `lead`; optional if zero is among them."""
    first, last = int(low[:1] or 0), 10 if high is None else int(high[:1] or 0)
    if not low and not high:
        options = ["[0-9]+" if high is None else "0+"]
    elif high is not None and first == last:
        options = [f"{first}{_decimals(low[1:], high[1:])}"]
    else:
        options = [f"{first}{_decimals(low[1:], None)}"]
        if last - first > 1:
            options.append(f"[{first + 1}-{last - 1}][0-9]*")
        if high is not None:
            options.append(f"{last}{_decimals('', high[1:])}")
    return f"(?:{lead}{_either(options)}){'' if low else '?'}"
