"""The call format of Qwen3-Coder and Qwen3.5.

    <tool_call>
    <function=get_weather>
    <parameter=city>
    Paris
    </parameter>
    </function>
    </tool_call>

Nothing marks a value's type, so it comes from the tool's schema.
"""

from json.encoder import encode_basestring

from tokenway.core.grammar import Grammar, Many, one_of, series
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.scanner import Ended, Reading
from tokenway.parsers.tagged_calls import TaggedToolParser, is_json
from tokenway.schemas.lookup import alternatives, as_object, types_of

_FUNCTION, _PARAMETER = "<function=", "<parameter="
# The template prints scalars as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


class QwenXmlParser(TaggedToolParser):
    openers = ("<tool_call>", _FUNCTION)
    lead_ins = ("\n", "\n\n")
    hint = "<tool_call>\n<function="
    value_ends = ("\n</parameter>", "</parameter>\n")

    def block(self, opener: str) -> Reading[None]:
        if opener != _FUNCTION:
            yield from self.expect(_FUNCTION)
        name, _ = yield from self.read_name(">")
        self.start_call(name)
        while (yield from self.skip_to(_PARAMETER, "</function>")) == _PARAMETER:
            key, _ = yield from self.read_name(">\n", ">")
            self.key(key)
            types = self._types(name, key)
            if types == {"string"}:
                yield from self.string_value()
            elif types == {"string", "null"}:
                yield from self._optional_string()
            else:
                self._typed((yield from self.whole_value()), types)
        self.end_call()
        yield from self.expect("</tool_call>")

    def _types(self, name: str, key: str) -> set[str]:
        root = (self.tools[name].parameters if name in self.tools else None) or {}
        objects = alternatives(root, root, "properties")
        declared = [as_object(schema.get("properties")).get(key) for schema in objects]
        further = [schema.get("additionalProperties") for schema in objects]
        return types_of({"anyOf": declared if any(declared) else further}, root)

    def _optional_string(self) -> Reading[None]:
        """Streams as soon as the value is too long to be null."""
        held: str | None = ""

        def receive(text: str) -> None:
            nonlocal held
            if held is not None:
                held += text
                if len(held) <= len("null"):
                    return
                self.arguments('"')
                text, held = held, None
            self.string_piece(text)

        try:
            yield from self.until(*self.value_ends, into=receive)
        except Ended:
            self.arguments(held or "")
            raise
        if held is None:
            self.arguments('"')
        else:
            self._typed(held, {"string", "null"})

    def _typed(self, text: str, types: set[str]) -> None:
        value = _PYTHON_WORDS.get(text.strip(), text.strip())
        is_value = value[:1] != '"' and is_json(self.out.vocabulary.from_symbols(value))
        kinds = {_TYPES_BY_START[value[0]]} if value[:1] in _TYPES_BY_START else {"number"}
        if value.lstrip("-").isdigit():
            kinds.add("integer")
        if is_value and (kinds & types or "string" not in types):
            self.arguments(value)
        elif not types or "string" in types:
            self.arguments(encode_basestring(text))
        else:
            self.json_or_string(text)

    @classmethod
    def parameter_opening(cls, name: Grammar, is_string: bool) -> Grammar:
        return series(_PARAMETER, name, ">\n")

    @classmethod
    def block_grammar(cls, constraint: Constraint) -> Grammar:
        calls = (
            series(cls.name_grammar(tool.name, tool), ">\n", cls.parameters_grammar(tool))
            for tool in constraint.tools
        )
        call = series(f"\n{_FUNCTION}", one_of(*calls), "</function>\n</tool_call>")
        return series(call, Many(series("\n<tool_call>", call)) if constraint.parallel else "")
