"""Generated inputs that lean on the awkward cases."""

from hypothesis import strategies as st

AWKWARD = [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    "<",
    ">",
    "</",
    "|",
    "｜",
    "[",
    "]",
    '"',
    "\\",
    "{",
    "}",
]
WORDS = ["the", "It's", "123456", "größe", "e\u0301", "鱻", "🦉", "\ufffd", "think", "null", ","]


def texts(*extra, max_size=12):
    piece = st.sampled_from([*AWKWARD, *WORDS, *extra]) | st.characters(codec="utf-8")
    return st.lists(piece, max_size=max_size).map("".join)


def json_values(strings):
    scalars = st.none() | st.booleans() | st.integers() | st.sampled_from([0.5, -1e30]) | strings
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
        max_leaves=5,
    )
