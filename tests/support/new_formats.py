"""Models in made-up formats, which no built-in declaration fits."""

import json
import re

from tests.support import models
from tests.support.byte_models import byte_model

_TEXT = "(value if value is string else value | tojson)"
FORMATS = {
    "a JSON object": {
        "thought_markup": "<|muse|>TEXT<|/muse|>\n",
        "call_markup": '<|use|>{"input": ARGUMENTS, "ref": "ID", "tool": "NAME"}<|done|>',
    },
    "a JSON array": {
        "thought_markup": "[PLAN]TEXT[/PLAN]",
        "answer_markup": "<reply>\nTEXT\n</reply>",
        "block_opening": "<acts>[",
        "call_markup": '{"NAME": ARGUMENTS}',
        "separator": ",",
        "block_closing": "]</acts>",
    },
    "a name, then JSON": {
        "thought_markup": "TEXT\n[FINAL ANSWER]\n",
        "block_opening": "\n<|calls|>",
        "call_markup": "<|call|>N° NAME<|with|>ARGUMENTS<|done|>",
    },
    "a recipient": {
        "thought_markup": " for=me<|say|>TEXT<|end|><|turn|>assistant\n",
        "answer_markup": " for=you<|say|>TEXT",
        "call_markup": " for=tool.NAME<|say|>ARGUMENTS",
        "separator": "<|end|><|turn|>assistant\n",
    },
    "tags": {
        "thought_markup": "<ponder>\nTEXT\n</ponder>\n",
        "block_opening": "<run>\n",
        "call_markup": "<tool id='NAME'>\nARGUMENTS\n</tool>",
        "separator": "\n",
        "block_closing": "\n</run>",
        "argument": f"'  <set id=' ~ key ~ '>' ~ {_TEXT} ~ '</set>'",
        "argument_separator": "\n",
    },
    "tags with types": {
        "call_markup": "<|fn|>NAME<|body|>ARGUMENTS<|/fn|>",
        "argument": "'<|k|>' ~ key ~ '<|t|>' ~ ('text' if value is string else 'json') "
        f"~ '<|v|>' ~ {_TEXT} ~ '<|/v|>'",
    },
    "tags around JSON": {
        "call_markup": "<do><what>NAME</what>ARGUMENTS</do>",
        "argument": "'<' ~ key ~ '>' ~ value | tojson ~ '</' ~ key ~ '>'",
    },
    "nested tags": {
        "call_markup": '<|fn|><call to="NAME">ARGUMENTS</call>',
        "argument": "'<at name=' ~ key ~ '>' ~ nested(value) ~ '</at>'",
    },
    "a literal": {
        "block_opening": "<calls>",
        "call_markup": "NAME(ARGUMENTS)",
        "separator": "\n",
        "block_closing": "</calls>",
        "argument": "key ~ '=' ~ value | tojson",
        "argument_separator": ", ",
    },
    "a literal with raw strings": {
        "call_markup": "<|fn|>NAME{ARGUMENTS}<|/fn|>",
        "argument": "key ~ ':' ~ "
        "('<|q|>' ~ value ~ '<|q|>' if value is string else value | tojson)",
        "argument_separator": ",",
    },
}
_NESTED = """{%- macro nested(value) %}
{%- if value is mapping %}{% for k, v in value | items %}{{ argument_markup(k, v) }}{% endfor %}
{%- elif value is string %}{{ value }}
{%- elif value is iterable %}{% for v in value %}{{ argument_markup("li", v) }}{% endfor %}
{%- else %}{{ value | tojson }}{% endif %}{% endmacro %}"""


def source_of(argument=None, **markup):
    """`argument` is a Jinja expression of `key` and `value`."""
    lines = [f"{{%- set {name} = {json.dumps(text)} %}}" for name, text in markup.items()]
    if argument:
        macro = f"{{%- macro argument_markup(key, value) %}}{{{{ {argument} }}}}{{% endmacro %}}"
        lines += [_NESTED, macro]
    return "".join(lines) + models.template("parts")


def new_model(markup, **options):
    source = source_of(**markup)
    controls = dict.fromkeys(re.findall(r"<\|/?\w+\|>", source), False)
    return byte_model(controls, source, **options)
