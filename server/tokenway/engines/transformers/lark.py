"""Grammars for llguidance, which the transformers engine uses."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import llguidance

from tokenway.core.conversation import Json
from tokenway.core.errors import InvalidRequest
from tokenway.core.grammar import (
    Grammar,
    JsonValue,
    Literal,
    Many,
    Maybe,
    OneOf,
    Pattern,
    Rule,
    Series,
    Thought,
    Until,
    Without,
    named_rules,
)
from tokenway.formats.model_format import ModelFormat
from tokenway.grammars import regex
from tokenway.grammars.plain import each_subschema

_DIGITS = 4
_HEX = re.compile(rb"[0-9a-fA-F]{1,%d}" % _DIGITS)
_BEGUN = re.compile(r"(.*\\u)([0-9a-fA-F]{1,3})", re.DOTALL)

_ANY = "/(?s:.*)/"
_JSON_PIECES = re.compile(r'("[^"]*"|[{\[]|[:,] ?)')
# Free whitespace lets a small model write nothing else until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class _StandIn(NamedTuple):
    """What llguidance is shown for a token that it refuses."""

    ids: list[int]
    digits_left: int = 0


class _EscapeTokens:
    """The tokens of a vocabulary that have a part in the escapes that llguidance lacks."""

    def __init__(self, tokens: Sequence[bytes], encode: Callable[[str], list[int]]) -> None:
        self.bytes = tokens
        self.digits = {id: len(data) for id, data in enumerate(tokens) if _HEX.fullmatch(data)}
        self.known_digits, self.letter = encode("0001"), encode("e")
        texts = {id: data.decode() for id, data in enumerate(tokens) if data.isascii()}

        def stand_ins(before: str) -> dict[int, _StandIn]:
            found = {}
            for id, own in texts.items():
                text = before + own
                if begun := "\\u" in text and _BEGUN.fullmatch(text):
                    found[id] = _StandIn(encode(begun[1][len(before) :]), _DIGITS - len(begun[2]))
                elif "\\/" in text:
                    found[id] = _StandIn(encode(text.replace("\\/", "\\n")[len(before) :]))
            return found

        self.stand_ins, self.after_backslash = stand_ins(""), stand_ins("\\")


class Matcher:
    r"""Lets a JSON string have the escapes that llguidance 1.7 lacks: `\/`, and `\u` past `\u001f`.

    A model that has begun `\u00e9` would otherwise be forced into a control character. So it writes
    its own escape, and llguidance is shown one that it knows. The answers of its matcher also show
    that an escape is open.
    """

    def __init__(self, matcher: Any, tokens: _EscapeTokens) -> None:
        self._matcher = matcher
        self._tokens = tokens
        self._tail = b""
        self._digits_left = 0

    def allowed(self) -> bytearray:
        """A byte for each token, which is 0 if it cannot come next."""
        tokens = self._tokens
        if self._digits_left:
            mask = bytearray(len(tokens.bytes))
            for id, digits in tokens.digits.items():
                mask[id] = digits <= self._digits_left
            return mask
        mask = bytearray(self._matcher.compute_logit_bias())
        for id in filter(self._stand_in, self._stand_ins):
            mask[id] = 1
        return mask

    def accept(self, id: int) -> bool:
        tokens = self._tokens
        if self._digits_left:
            if not 0 < tokens.digits.get(id, 0) <= self._digits_left:
                return False
            self._digits_left -= tokens.digits[id]
            return self._digits_left > 0 or self._show(tokens.known_digits)
        shown = self._stand_in(id) or _StandIn([id])
        if not self._show(shown.ids):
            return False
        self._tail, self._digits_left = (self._tail + tokens.bytes[id])[-2:], shown.digits_left
        is_escape = self._tail == b"\\u" and not self._takes(tokens.letter)
        if is_escape and self._takes(tokens.known_digits):
            self._tail, self._digits_left = b"", _DIGITS
        return True

    @property
    def _stand_ins(self) -> dict[int, _StandIn]:
        tokens = self._tokens
        return tokens.after_backslash if self._tail.endswith(b"\\") else tokens.stand_ins

    def _stand_in(self, id: int) -> _StandIn | None:
        if not (found := self._stand_ins.get(id)) or self._takes([id]):
            return None
        rest = self._tokens.known_digits if found.digits_left else []
        return found if self._takes(found.ids + rest) else None

    def _show(self, ids: list[int]) -> bool:
        return all(map(self._matcher.consume_token, ids))

    def _takes(self, ids: list[int]) -> bool:
        return bool(self._matcher.validate_tokens(ids) == len(ids))


class Matchers:
    def __init__(self, model_format: ModelFormat, size: int) -> None:
        self._model_format = model_format
        tokens = _Tokens(model_format, size)
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(tokens),
            eos_token=sorted(model_format.stop_ids) or None,
        )
        self._escape_tokens = _EscapeTokens(tokens.tokens, self._tokenizer.greedy_tokenize)

    def create(self, grammar: Grammar) -> Matcher:
        source = llguidance.LLMatcher.grammar_from_lark(_Writer(self._model_format).write(grammar))
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise InvalidRequest(f"The schema cannot be enforced: {cause}", "response_format")
        return Matcher(matcher, self._escape_tokens)


def _for_llguidance(node: Json) -> Json:
    """Leaves to the check what it would refuse, or would hold too tightly."""
    if node.get("minimum", -1) < 0:
        node.pop("multipleOf", None)
    if len(node.get("required", ())) < len(node.get("properties", ())):
        node.pop("minProperties", None)
        node.pop("maxProperties", None)
    if keys := node.pop("propertyNames", None):  # `patternProperties` says the same.
        counted = f"^(?s:.){{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
        node["patternProperties"] = {keys.get("pattern", counted): node["additionalProperties"]}
        node["additionalProperties"] = False
    return node


class _Tokens:
    """The vocabulary as llguidance wants it. Only a stop token is special, and so never text."""

    bos_token_id = None

    def __init__(self, model_format: ModelFormat, size: int) -> None:
        self._model_format = model_format
        self.eos_token_id = min(model_format.stop_ids, default=0)
        self.tokens = [
            b"\xff" * (id in model_format.stop_ids) + model_format.vocabulary.bytes_of(id)
            for id in range(size)
        ]

    def __call__(self, text: str) -> list[int]:
        return self._model_format.encoder.plain.encode([text + ""])[0].tolist()


class _Writer:
    def __init__(self, model_format: ModelFormat) -> None:
        self._vocabulary = model_format.vocabulary
        self._stop_ids = model_format.stop_ids
        self._rules: list[str] = []
        self._defined: dict[str, str] = {}
        self._names: dict[Rule, str] = {}

    def write(self, grammar: Grammar) -> str:
        self._names = named_rules(grammar)
        bodies = {"start": grammar} | {name: rule.body for rule, name in self._names.items()}
        lines = [f"{name}: {self._convert(body)}" for name, body in bodies.items()]
        return "\n".join(lines + self._rules)

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        if (name := self._defined.get(body)) is None:
            name = self._defined[body] = f"{prefix}{len(self._rules)}"
            self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _convert(self, node: Grammar) -> str:
        match node:
            case str():
                pieces = self._vocabulary.control_pattern.split(node)
                return " ".join(self._literal(piece) for piece in pieces if piece) or '""'
            case Literal(text):
                return json.dumps(text, ensure_ascii=False)
            case Pattern(source):
                return f"/{source}/"
            case JsonValue(schema):
                schema = each_subschema(schema, _for_llguidance)
                return self._define(
                    "json", "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE})
                )
            case Until():
                return self._until(node)
            case Thought(marker, without):
                return self._thought(marker, without)
            case Without(markers):
                return self._define("TEXT", self._text(markers))
            case Series(items):
                return f"({' '.join(map(self._convert, items))})"
            case OneOf(items):
                return f"({' | '.join(map(self._convert, items))})"
            case Maybe(item):
                return f"({self._convert(item)})?"
            case Many(item, 0, None):
                return f"({self._convert(item)})*"
            case Many(item, fewest, most):
                counts = f"{{{fewest},{'' if most is None else most}}}"
                return '""' if most == 0 else f"({self._convert(item)}){counts}"
            case Rule():
                return self._names[node]

    def _text(self, without: Iterable[str]) -> str:
        """Single characters go into a class, which compiles far faster than an exclusion."""
        banned = self._vocabulary.stand_ins(without)
        allowed = regex.source(regex.ANY.without(text for text in banned if len(text) == 1))
        others = (json.dumps(text) for text in banned if len(text) > 1)
        return f"/{allowed}*/" + "".join(f" & ~({_ANY} {text} {_ANY})" for text in others)

    def _literal(self, text: str) -> str:
        if text in self._vocabulary:
            return f"<[{self._vocabulary.controls[text]}]>"
        # llguidance never goes back on a longer match, so a bare call is cut as a JSON answer is.
        pieces = _JSON_PIECES.split(text) if text.startswith(("{", "[")) else [text]
        return " ".join(map(json.dumps, filter(None, pieces)))

    def _until(self, node: Until) -> str:
        before, *rest = self._vocabulary.control_pattern.split(node.marker)
        text = self._text([node.marker.strip() or node.marker, *node.without])
        if not rest:
            text = self._define("TEXT", text)
            return self._define("lazy", f"{text} {json.dumps(before)}", "[lazy]")
        text = self._define("TEXT", f"({text}) {json.dumps(before)}" if before else text)
        return f"({text} {self._convert(''.join(rest))})"

    def _thought(self, marker: str, without: tuple[str, ...]) -> str:
        controls = self._vocabulary.controls
        if marker not in controls:
            return self._until(Until(marker))
        ends = self._stop_ids | {controls[text] for text in (marker, *without) if text in controls}
        return f"(<[^{','.join(map(str, sorted(ends)))}]>* {self._literal(marker)})"
