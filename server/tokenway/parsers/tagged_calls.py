"""For formats that write each argument between tags, strings raw and unescaped."""

import re
from abc import abstractmethod
from json.encoder import encode_basestring
from typing import ClassVar

from pydantic_core import from_json

from tokenway.core.conversation import Json
from tokenway.core.grammar import (
    Grammar,
    JsonValue,
    Literal,
    Many,
    Maybe,
    Pattern,
    Until,
    one_of,
    series,
)
from tokenway.parsers.constraint import Signature
from tokenway.parsers.scanner import LONGEST_NAME, Ended, Reading
from tokenway.parsers.tools import ToolParser
from tokenway.schemas.parts import Fault
from tokenway.schemas.soundness import options

_NAME = re.compile(rf'[^">\n]{{1,{LONGEST_NAME}}}')


def is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


class TaggedToolParser(ToolParser):
    """Builds the arguments' JSON. Strings stream; other values are checked once they are whole."""

    value_ends: ClassVar[tuple[str, ...]]

    def start_call(self, name: str) -> None:
        super().start_call(name)
        self._separator = "{"

    def key(self, name: str) -> None:
        self.arguments(f"{self._separator}{encode_basestring(name)}: ")
        self._separator = ", "

    def end_call(self) -> None:
        self.arguments("{}" if self._separator == "{" else "}")
        super().end_call()

    def string_piece(self, text: str) -> None:
        self.arguments(encode_basestring(text)[1:-1])

    def string_value(self) -> Reading[None]:
        self.arguments('"')
        yield from self.until(*self.value_ends, into=self.string_piece)
        self.arguments('"')

    def whole_value(self) -> Reading[str]:
        pieces: list[str] = []
        try:
            yield from self.until(*self.value_ends, into=pieces.append)
        except Ended:
            self.arguments("".join(pieces))
            raise
        return self.out.vocabulary.from_symbols("".join(pieces))

    def json_or_string(self, text: str) -> None:
        """Text that should have been JSON and is not arrives as a string."""
        if is_json(text):
            self.arguments(text.strip())
        else:
            self.out.flag("tool_arguments")
            self.arguments(encode_basestring(text))

    def finish(self, *, cut_off: bool) -> None:
        self.drop_cut_marker(*self.value_ends)
        super().finish(cut_off=cut_off)

    @classmethod
    @abstractmethod
    def parameter_opening(cls, name: Grammar, is_string: bool) -> Grammar: ...

    @classmethod
    def name_grammar(cls, name: str, tool: Signature, path: str = "#") -> Grammar:
        if not _NAME.fullmatch(name):
            cause = "this model's call format cannot spell such a name"
            raise tool.refusal(Fault("name", path, cause))
        return Literal(name)

    @classmethod
    def parameters_grammar(cls, tool: Signature) -> Grammar:
        definitions = tool.parameters.get("$defs", {})
        objects = [o for o in options(tool.parameters, definitions) if o.get("type") == "object"]
        if not objects:
            raise tool.refusal(Fault("type", "#", "arguments are an object"))
        return one_of(*(cls._object(schema, tool) for schema in objects))

    @classmethod
    def _object(cls, schema: Json, tool: Signature) -> Grammar:
        for keyword in schema.keys() & {"minProperties", "maxProperties"}:
            tool.give_up(Fault(keyword, "#", "this model's call format cannot count parameters"))
        if not schema["properties"] and (extra := schema["additionalProperties"]) is not False:
            name = Pattern(r'[^"<>\n]{1,64}')
            return Many(cls._parameter(name, extra, tool, "#/additionalProperties"))
        required, parameters = set(schema["required"]), []
        for key, value in schema["properties"].items():
            path = f"#/properties/{key}"
            parameter = cls._parameter(cls.name_grammar(key, tool, path), value, tool, path)
            parameters.append(parameter if key in required else Maybe(parameter))
        return series(*parameters)

    @classmethod
    def _parameter(cls, name: Grammar, schema: Json, tool: Signature, path: str) -> Grammar:
        definitions, end = tool.parameters.get("$defs", {}), cls.value_ends[0]
        strings: list[Grammar] = []
        others: list[Json] = []
        for option in options(schema, definitions):
            if "enum" in option:
                texts = [value for value in option["enum"] if isinstance(value, str)]
                if any(end.strip() in text for text in texts):
                    raise tool.refusal(
                        Fault("enum", path, "a value holds this model's closing tag")
                    )
                strings += [series(Literal(text), end) for text in texts]
                if values := [value for value in option["enum"] if not isinstance(value, str)]:
                    others.append({"enum": values})
                continue
            if option.get("type", "string") == "string":
                strings.append(cls._raw_string(option, tool, path))
            if option.get("type") != "string":
                others.append(option)
        choices = [series(cls.parameter_opening(name, True), one_of(*strings))] if strings else []
        if others:
            value = JsonValue({"anyOf": others, "$defs": definitions})
            choices.append(series(cls.parameter_opening(name, False), value, end))
        return series(one_of(*choices), "\n")

    @classmethod
    def _raw_string(cls, schema: Json, tool: Signature, path: str) -> Grammar:
        if "pattern" in schema:
            cause = "this model writes strings raw, where no `pattern` or `format` can be held to"
            tool.give_up(Fault("pattern", path, cause))
        return Until(cls.value_ends[0], schema.get("minLength", 0), schema.get("maxLength"))
