"""For formats that write each argument between tags, strings raw and unescaped."""

from abc import abstractmethod
from json.encoder import encode_basestring
from typing import ClassVar

from pydantic_core import from_json

from tokenway.conversation import Json
from tokenway.errors import InvalidRequest
from tokenway.grammar import Grammar, JsonValue, Many, Maybe, Pattern, Until, one_of, series
from tokenway.parsers.constraint import Signature
from tokenway.parsers.scanner import Ended, Reading
from tokenway.parsers.tools import ToolParser
from tokenway.schemas import alternatives, as_list, as_object, types_of


def is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


class TaggedToolParser(ToolParser):
    """Builds the arguments' JSON. Strings stream; other values are checked once they are whole."""

    value_ends: ClassVar[tuple[str, ...]]
    not_in_bounded_strings: ClassVar[str]
    """A character of the closing tag, which keeps a string of bounded length from running on."""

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
    def parameters_grammar(cls, tool: Signature) -> Grammar:
        root = tool.parameters
        schema, *others = alternatives(root, root) or [{}]
        if others and tool.strict:
            raise InvalidRequest(f"Tool {tool.name!r} cannot be strict: it is a union.", "tools")
        if others or ("properties" not in schema and schema.get("additionalProperties") != False):  # noqa: E712
            extra = as_object(schema.get("additionalProperties"))
            return Many(cls._parameter(Pattern(r'[^"<>\n]{1,64}'), extra, tool))
        required = as_list(schema.get("required"))
        return series(
            *(
                parameter if name in required else Maybe(parameter)
                for name, value in as_object(schema.get("properties")).items()
                for parameter in [cls._parameter(name, as_object(value), tool)]
            )
        )

    @classmethod
    def _parameter(cls, name: Grammar, schema: Json, tool: Signature) -> Grammar:
        root, end = tool.parameters, cls.value_ends[0]
        definitions: Json = {key: root[key] for key in ("$defs", "definitions") if key in root}
        choices: list[Grammar] = []
        for option in alternatives(schema, root) or [{}]:
            types = types_of(option, root)
            if not types or "string" in types:
                opening = cls.parameter_opening(name, is_string=True)
                choices.append(series(opening, cls._raw_string(option, tool)))
            if not types or types - {"string"}:
                rest: Json = {**option, **definitions}
                if "string" in types:
                    rest["type"] = sorted(types - {"string"})
                    if "enum" in rest:
                        rest["enum"] = [v for v in as_list(rest["enum"]) if not isinstance(v, str)]
                if rest.get("enum") != []:
                    opening = cls.parameter_opening(name, is_string=False)
                    choices.append(series(opening, JsonValue(rest), end))
        return series(one_of(*choices), "\n")

    @classmethod
    def _raw_string(cls, schema: Json, tool: Signature) -> Grammar:
        end = cls.value_ends[0]
        values = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
        if texts := [value + end for value in values if isinstance(value, str)]:
            return one_of(*texts)
        if tool.strict and schema.keys() & {"format", "pattern"}:
            raise InvalidRequest(
                f"Tool {tool.name!r} cannot be strict: this model writes strings raw, where "
                "`format` and `pattern` cannot be enforced.",
                "tools",
            )
        if tool.strict and schema.keys() & {"minLength", "maxLength"}:
            bounds = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            return series(Pattern(f"[^{cls.not_in_bounded_strings}]{{{bounds}}}"), end)
        return Until(end)
