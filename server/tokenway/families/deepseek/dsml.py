"""DSML, the call format of DeepSeek-V3.2 (`function_calls`) and V4 (`tool_calls`).

    <｜DSML｜function_calls>
    <｜DSML｜invoke name="get_weather">
    <｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜function_calls>

The `string` attribute decides a value's type. An invoke without its wrapper is still a call.
"""

from tokenway.core.grammar import Grammar, Many, Maybe, one_of, series
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.scanner import Reading
from tokenway.parsers.tagged_calls import TaggedToolParser

_INVOKE, _END_INVOKE = '<｜DSML｜invoke name="', "</｜DSML｜invoke>"
_PARAMETER = '<｜DSML｜parameter name="'


class DsmlV32Parser(TaggedToolParser):
    openers = ("<｜DSML｜function_calls>", _INVOKE)
    closer = "</｜DSML｜function_calls>"
    lead_ins = ("\n\n",)
    value_ends = ("</｜DSML｜parameter>",)

    def block(self, opener: str) -> Reading[None]:
        if opener == _INVOKE:
            self.out.flag("tool_call")
        else:
            yield from self.expect(_INVOKE)
        yield from self._invoke()
        while (yield from self.expect(_INVOKE, self.closer)) == _INVOKE:
            yield from self._invoke()

    def _invoke(self) -> Reading[None]:
        name, _ = yield from self.read_name('"')
        yield from self.expect(">")
        self.start_call(name)
        while (yield from self.skip_to(_PARAMETER, _END_INVOKE)) == _PARAMETER:
            key, _ = yield from self.read_name('"')
            attribute, _ = yield from self.read_name(">")
            self.key(key)
            if "false" in attribute:
                self.json_or_string((yield from self.whole_value()))
            else:
                yield from self.string_value()
        self.end_call()

    @classmethod
    def parameter_opening(cls, name: Grammar, is_string: bool) -> Grammar:
        return series(_PARAMETER, name, f'" string="{str(is_string).lower()}">')

    @classmethod
    def block_grammar(cls, constraint: Constraint) -> Grammar:
        calls = (
            series(cls.name_grammar(tool.name, tool), '">\n', cls.parameters_grammar(tool))
            for tool in constraint.tools
        )
        invoke = series(_INVOKE, one_of(*calls), Maybe("\n"), f"{_END_INVOKE}\n")
        return series("\n", invoke, Many(invoke) if constraint.parallel else "", cls.closer)


class DsmlV4Parser(DsmlV32Parser):
    openers = ("<｜DSML｜tool_calls>", _INVOKE)
    closer = "</｜DSML｜tool_calls>"
