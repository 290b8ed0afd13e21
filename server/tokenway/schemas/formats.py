"""The string formats that a grammar can hold to, each as a pattern of usual, valid spellings."""

_DATE = (
    "[1-9][0-9]{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
    "|(?:[1-9][0-9](?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)-02-29"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+D|[0-9]+M(?:[0-9]+D)?|[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?)"
_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(fewest: int, most: int) -> str:
    if not most:
        return ""
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(0, fewest - 1)},{most - 1}}}){'' if fewest else '?'}"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _in_uri(more: str) -> str:
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_SCHEME = "[a-z][a-z0-9+.-]*:"
_AUTHORITY = f"//(?:{_in_uri(':')}+@)?{_in_uri('')}*(?::[0-9]{{1,5}})?"
_QUERY = rf"(?:\?{_in_uri(':@/?')}*)?(?:#{_in_uri(':@/?')}*)?"
_PATH = f"(?:/{_in_uri(':@/')}*)?"
_URI = f"{_SCHEME}(?:{_AUTHORITY}{_PATH}|/?{_in_uri(':@')}+{_PATH}){_QUERY}"
_REFERENCE = f"{_URI}|(?:{_AUTHORITY}|/?{_in_uri('@')}+|){_PATH}{_QUERY}"
_BASE64 = "[A-Za-z0-9+/]"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"(?:{_DATE})T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **dict.fromkeys(("uri", "url", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _REFERENCE),
    **dict.fromkeys(
        ("base64", "byte"), f"(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?"
    ),
}
COUNTED_FORMATS = dict.fromkeys(
    ("uri", "url", "iri"), "[a-z][a-z0-9+.-]{0,15}:[a-zA-Z0-9._~!$&'()*+,;=:@/?#%-]+"
)
"""Under a `maxLength`, as in pydantic's `HttpUrl`. A grammar can only count a simpler pattern."""
ANY_TEXT = ("", "binary", "password", "path", "file-path", "directory-path", "textarea", "text")
"""These say what a string is for, and rule out none."""
