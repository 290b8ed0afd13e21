"""Patterns for the integers within bounds, for call formats whose values no library converts."""


def between(lowest: int | None, highest: int | None) -> str:
    """Both bounds are included."""
    options = []
    if lowest is None or lowest < 0:
        nearest = 1 if highest is None else max(1, -highest)
        options.append("-" + _magnitudes(nearest, lowest and -lowest))
    if highest is None or highest >= 0:
        options.append(_magnitudes(max(lowest or 0, 0), highest))
    return _either(options)


def _either(options: list[str]) -> str:
    return f"(?:{'|'.join(options)})"


def _magnitudes(first: int, last: int | None) -> str:
    low, high = str(first), str(last)
    options = [_digits(low, "9" * len(low))]
    if last is None:
        return _either([*options, f"[1-9][0-9]{{{len(low)},}}"])
    if len(low) == len(high):
        return _digits(low, high)
    options.append(_digits("1".ljust(len(high), "0"), high))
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
