"""The text that stands in a prompt for what a model cannot be given as it is."""

_LONGEST_NAME = 200


def left_out(kind: str, name: str | None, reason: str) -> str:
    """As in `[Left out: audio "a.wav". This model cannot take it.]`."""
    return f"[Left out: {kind}{_quoted(' ', name)}. {reason}]"


def document(text: str, name: str | None) -> str:
    return f"<document{_quoted(' name=', name)}>\n{text}\n</document>"


def _quoted(lead: str, name: str | None) -> str:
    return f'{lead}"{name[:_LONGEST_NAME]}"' if name else ""
