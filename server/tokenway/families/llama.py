"""The calls of Llama 3 and 4. Most have no opener, so only a tool's name tells them from text."""

from tokenway.parsers.declarations import CallFormat
from tokenway.parsers.declared_calls import call_parser

_OBJECT = CallFormat(
    shape="json-object",
    call='{"name": "{name}", "parameters": {arguments}}',
    separator="; ",
    # Llama 3's template refuses a history with several calls in one turn.
    parallel=False,
)
JSON_CALLS = call_parser(
    _OBJECT,
    _OBJECT.but(block="<|python_tag|>{calls}", use="accept"),
    _OBJECT.but(block="<|python_start|>{calls}<|python_end|>", use="accept"),
    # Llama 4's template writes past calls so.
    _OBJECT.but(block="<|python_start|><|python_end|>{calls}", use="accept"),
    CallFormat(
        shape="name-then-json", call="<function={name}>{arguments}</function>", use="accept"
    ),
)

_LIST = CallFormat(
    shape="literal",
    block="[{calls}]",
    call="{name}({arguments})",
    separator=", ",
    argument="{key}={value}",
    argument_separator=", ",
)
PYTHON_CALLS = call_parser(
    _LIST, _LIST.but(block="<|python_start|>[{calls}]<|python_end|>", use="accept")
)
