"""String formats: the pattern that a grammar holds each to, and those that the check uses."""

_DATE = (
    "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"(?:{_CLOCK}:[0-5][0-9]|23:59:60)(?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})?"
_SECONDS = r"[0-9]+(?:\.[0-9]+)?S"
_HOURS = f"T(?:[0-9]+H(?:[0-9]+M)?(?:{_SECONDS})?|[0-9]+M(?:{_SECONDS})?|{_SECONDS})"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M)?(?:[0-9]+D)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_IN_URI = r"[a-zA-Z0-9._~!$&'()*+,;=:@/?#%\[\]-]"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_URI}*"
_BASE64 = "[A-Za-z0-9+/]"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


CHECKED_FORMATS = {
    # RFC 3339 demands an offset and whole seconds. But pydantic gives these names to its naive
    # times and to `timedelta`, and zod says with a pattern where it wants an offset.
    "time": _TIME,
    "date-time": f"(?:{_DATE})[Tt]{_TIME}",
    "duration": f"-?P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    # JSON Schema does not define these.
    "url": r"[a-zA-Z][a-zA-Z0-9+.-]*:\S+",
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **dict.fromkeys(
        ("base64", "byte"), f"(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?"
    ),
}
FORMATS = CHECKED_FORMATS | {
    "date": _DATE,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "uuid": _uuid(),
    # These allow more than the format does, since their exact patterns are slow to compile.
    "ipv6": "[0-9a-fA-F:.]{2,45}",
    "hostname": "[a-zA-Z0-9.-]+",
    "uri": _URI,
    "uri-reference": f"{_IN_URI}*",
    "email": r"[ -~]+@[a-zA-Z0-9.:\[\]-]+",
}
