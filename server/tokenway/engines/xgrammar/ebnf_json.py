"""JSON under a plain schema, as rules for xgrammar.

xgrammar can read a schema itself, but then admits control tokens into strings, raw tabs into those
of limited length, and ignores some keywords with no more than a warning.
"""

import json
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from typing import Any, cast

from tokenway.core.conversation import Json
from tokenway.engines.xgrammar.ebnf import Rules, either, quote, times
from tokenway.schemas import combining, numbers, regex, regex_syntax
from tokenway.schemas.automata import Automaton
from tokenway.schemas.multiples import multiples
from tokenway.schemas.soundness import name_of

_NEEDS_ESCAPE = '"\\' + "".join(map(chr, range(32)))
_UNESCAPED = regex.ANY.without(_NEEDS_ESCAPE)
_HEX = "[0-9a-fA-F]"
# Half a surrogate pair is not text, and strict parsers refuse it.
_ESCAPE = (
    rf'\\(?:["\\/bfnrt]|u(?:[0-9a-cefA-CEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)
_INTEGER = "-?(?:0|[1-9][0-9]{0,63})"
_NUMBER = _INTEGER + "(?:[.][0-9]+)?(?:[eE][+-]?[0-9]{1,2})?"
_parse = lru_cache(1024)(partial(regex_syntax.parse, anchored=True))
_QUOTE = quote('"')


class JsonRules:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._scopes: dict[int, str] = {}
        self._scope = ""
        self._patterns: dict[object, str] = {}

    def value(self, schema: Json) -> str:
        definitions = schema.get("$defs") or {}
        is_new = id(definitions) not in self._scopes
        if definitions:
            self._scope = self._scopes.setdefault(id(definitions), f"d{len(self._scopes)}_")
            for name, node in definitions.items() if is_new else ():
                self._rules.define_as(self._scope + name, self._node(node))
        return self._node(schema)

    def _regex(self, source: str) -> str:
        return self._rules.pattern(_parse(source))

    @cached_property
    def _space(self) -> str:
        """Enough to indent, but not for a model to write nothing else until `max_tokens`."""
        return self._regex(r"(?: |\n[ \t]{0,64})?")

    @cached_property
    def _comma(self) -> str:
        return f'"," {self._space}'

    @cached_property
    def _any_escape(self) -> str:
        """Without `\\/` where a control string starts with a slash, which it could go on as."""
        is_risky = "/" in self._rules.control_starts
        return self._regex(_ESCAPE.replace("/", "") if is_risky else _ESCAPE)

    @cached_property
    def _rest_of_string(self) -> str:
        text = self._rules.text(_NEEDS_ESCAPE)
        return self._rules.define(f"{text} ({self._any_escape} {text})* {_QUOTE}")

    @cached_property
    def _anything(self) -> str:
        kinds: list[Json] = [{"type": kind} for kind in ("string", "number", "boolean", "null")]
        self._anything = "anything"  # Arrays and objects refer to it before it is whole.
        kinds.append({"type": "array", "items": {}})
        kinds.append(
            {"type": "object", "properties": {}, "required": [], "additionalProperties": {}}
        )
        self._rules.define_as("anything", either(map(self._node, kinds)))
        return "anything"

    def _node(self, node: Json) -> str:
        if "$ref" in node:
            return self._scope + name_of(node)
        if "anyOf" in node:
            return self._rules.define(either(map(self._node, node["anyOf"])))
        if "enum" in node:
            return self._rules.define(either(map(self._constant, node["enum"])))
        match node.get("type"):
            case "object":
                return self._rules.define(self._object(node))
            case "array":
                return self._rules.define(self._array(node))
            case "string":
                return self._rules.define(f"{_QUOTE} {self._string(node)}")
            case "integer" | "number" as kind:
                if "multipleOf" in node:
                    return self._multiples(node)
                if "minimum" not in node:
                    return self._regex(_INTEGER if kind == "integer" else _NUMBER)
                bounds = (Decimal(repr(node[name])) for name in ("minimum", "maximum"))
                return self._regex(numbers.between(*bounds, whole=kind == "integer"))
            case "boolean":
                return '("true" | "false")'
            case "null":
                return '"null"'
        return self._anything

    def _constant(self, value: Any) -> str:
        """A control string in it is written with an escape, so that its token cannot match."""
        text, controls = (
            json.dumps(value, ensure_ascii=False),
            self._rules.vocabulary.control_pattern,
        )
        return quote(controls.sub(lambda found: _escape(found[0][0]) + found[0][1:], text))

    def _string(self, node: Json) -> str:
        """What follows the opening quote."""
        rules, fewest = self._rules, node.get("minLength", 0)
        if pattern := node.get("pattern"):
            key = (pattern, fewest, node.get("maxLength"))
            if key not in self._patterns:
                self._patterns[key] = (
                    self._pattern(regex_syntax.parse(pattern))
                    if key[1:] == (0, None)
                    else self._counted(*key)
                )
            return self._patterns[key]
        if "maxLength" in node:
            return rules.define(f"{rules.run(_UNESCAPED, fewest, node['maxLength'])} {_QUOTE}")
        if not fewest:
            return self._rest_of_string
        first = either([rules.harmless_start(_UNESCAPED), self._any_escape])
        more = rules.define(rules.run(_UNESCAPED, fewest - 1, fewest - 1))
        return rules.define(f"{first} {more} {self._rest_of_string}")

    def _pattern(self, tree: regex.Regex) -> str:
        rules = self._rules
        escaped = _NEEDS_ESCAPE + rules.control_starts
        match tree:
            case regex.Repeat(regex.Characters() as allowed, fewest, int(most)):
                if (plain := allowed.without(escaped)).ranges:
                    return rules.define(f"{rules.run(plain, fewest, most)} {_QUOTE}")

        if isinstance(tree, regex.Sequence) and len(tree.items) > 1:
            *start, last = tree.items
            if isinstance(last, regex.Repeat) and (last.most or 0) > regex.LONGEST_UNROLLED:
                written = regex.restrict(regex.joined(*start), self._as_json) or tree
                return rules.define(f"{rules.pattern(written)} {self._pattern(last)}")
        written = regex.restrict(tree, self._as_json) or tree
        return rules.pattern(regex.Sequence((written, regex.literal('"'))))

    def _as_json(self, allowed: regex.Characters) -> regex.Regex:
        starts = self._rules.control_starts
        plain = allowed.without(_NEEDS_ESCAPE + starts)
        usual = ('"\\\n\t' if plain.ranges else _NEEDS_ESCAPE) + starts
        options = [regex.literal(_escape(c)) for c in usual if c in allowed]
        return regex.Choice((*[plain] * bool(plain.ranges), *options)) if options else plain

    def _counted(self, pattern: str, fewest: int, most: int | None) -> str:
        def write(allowed: regex.Characters) -> str:
            match self._as_json(allowed):
                case regex.Choice(options):
                    return either(" ".join(map(regex.source, _in_order(each))) for each in options)
                case plain:
                    return regex.source(plain)

        automaton = cast(Automaton, combining.counted(pattern, fewest, most)[0])
        return self._rules.automaton(automaton, write, _QUOTE)

    def _multiples(self, node: Json) -> str:
        bounds = (node["minimum"], node["maximum"]) if "minimum" in node else None
        key = (node["type"], node["multipleOf"], bounds)
        if key not in self._patterns:
            automaton, _ = multiples(node["multipleOf"], bounds, whole=node["type"] == "integer")
            self._patterns[key] = self._rules.automaton(
                cast(Automaton, automaton), regex.source, '""'
            )
        return self._patterns[key]

    def _array(self, node: Json) -> str:
        head = [self._node(item) for item in node.get("prefixItems", ())]
        fewest, most = node.get("minItems", 0), node.get("maxItems")
        rest = '""'
        if node["items"] is not False:
            item = self._node(node["items"])
            head = head or [item]
            left = None if most is None else most - len(head)
            rest = times(f"{self._comma} {item}", max(0, fewest - len(head)), left)
        for place in reversed(range(1, len(head))):
            more = f"{self._comma} {head[place]} {rest}"
            rest = self._rules.define(more if place < fewest else f'{more} | ""')
        filled = [f'"[" {self._space} {head[0]} {rest} {self._space} "]"'] if head else []
        return either([*filled, *['"[]"'] * (not fewest)])

    def _object(self, node: Json) -> str:
        """Declared properties come in their order, and further ones after them.

        `rests[count]` is what may follow when so many have been written, or None if nothing can.
        """
        rules, required = self._rules, set(node["required"])
        fewest, most = node.get("minProperties", 0), node.get("maxProperties")
        highest = min(len(node["properties"]), max(1, fewest) if most is None else most)
        rests = [self._further(node, count) for count in range(highest + 1)]
        for name, value in reversed(node["properties"].items()):
            member = f'{self._constant(name)} ":" {self._space} {self._node(value)}'
            following, rests = rests, []
            for count, skipped in enumerate(following):
                after = None if count == most else following[min(count + 1, highest)]
                options = [after and f"{self._comma if count else ''} {member} {after}"]
                options = [o for o in [*options, None if name in required else skipped] if o]
                rests.append(rules.define(" | ".join(filter(None, options))) if options else None)
        return f'"{{" {self._space} {rests[0]} "}}"'

    def _further(self, node: Json, count: int) -> str | None:
        """The undeclared properties, and the space before the closing brace."""
        fewest = max(0, node.get("minProperties", 0) - count)
        most = node["maxProperties"] - count if "maxProperties" in node else None
        options = [] if fewest else [self._space if count else '""']
        if node["additionalProperties"] is not False and most != 0 and fewest <= 1:
            key, value = self._other_key(node), node["additionalProperties"]
            member = f'{_QUOTE} {key} ":" {self._space} {self._node(value)}'
            more = times(f"{self._comma} {member}", 0, most and most - 1)
            options.append(f"{self._comma if count else ''} {member} {more} {self._space}")
        return either(options) if options else None

    def _other_key(self, node: Json) -> str:
        """One that starts as no declared name does, or that holds none of them."""
        if "propertyNames" in node:
            return self._string(node["propertyNames"])
        if not (names := node["properties"]):
            return self._rest_of_string
        first = self._rules.run(_UNESCAPED.without(name[0] for name in names if name), 1, 1)
        options = [f"{first} {self._rest_of_string}"]
        if "" not in names:
            options.append(f"{self._rules.text([*_NEEDS_ESCAPE, *names])} {_QUOTE}")
        return self._rules.define(either(options))


def _in_order(tree: regex.Regex) -> tuple[regex.Regex, ...]:
    return tree.items if isinstance(tree, regex.Sequence) else (tree,)


def _escape(character: str) -> str:
    written = json.dumps(character)[1:-1]
    return written if len(written) > 1 else f"\\u{ord(character):04x}"
