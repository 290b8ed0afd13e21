r"""Reads a client's grammar into one tree for each rule. Both of the syntaxes that vLLM takes:

root ::= "SELECT " [a-z]+ (", " [a-z]+)*          EBNF, as in llama.cpp and xgrammar
start: "SELECT " NAME (", " NAME)*                Lark
"""

import re

from tokenway.grammars import regex
from tokenway.grammars.budget import Budget
from tokenway.grammars.regex import Characters, Choice, Reference, Regex, Repeat, UnsupportedPattern

_STRINGS = r""""(?:\\.|[^"\\\n])*+"i?+|'(?:\\.|[^'\\\n])*+'i?+"""
_SHARED = r"[A-Za-z_][\w-]*+|\{\s*+\d{0,7}\s*+(?:,\s*+\d{0,7}\s*+)?\}|\S"
_EBNF = re.compile(
    rf"\s++|#.*|(::=|{_STRINGS.replace('i?+', '')}|\[(?:\\.|[^\]\\\n])*+\]|{_SHARED})"
)
_LARK = re.compile(
    r"\s++|//.*|#.*|->\s*+\w++"
    rf"|([?!]?+\w++(?:\.-?\d++)?+[ \t]*+:|%import.*|%\w++|{_STRINGS}|/(?:\\.|[^/\\\n])++/[a-z]*+"
    rf"|~\s*+\d{{1,7}}(?:\s*+\.\.\s*+\d{{1,7}})?|\.\.|{_SHARED})"
)
_IS_EBNF = re.compile(r"^[ \t]*+[\w-]++[ \t]*+::=", re.MULTILINE)
_ESCAPE = re.compile(
    r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|(.))"
)
_ESCAPED = dict(zip("nrtfvb0", "\n\r\t\f\v\b\0", strict=True))
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_DECIMAL, _EXPONENT = r"(?:\d+\.\d*|\.\d+)", r"[eE][+-]?\d+"
_FLOAT = rf"(?:\d+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?(?:{_FLOAT}|\d+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "NEWLINE": r"(?:\r?\n)+",
    "CR": r"\r",
    "LF": r"\n",
}
"""The terminals of Lark's `common`."""
_IGNORED = "%ignore"


def read_rules(text: str, budget: Budget) -> tuple[str, dict[str, Regex]]:
    """The first rule's name, and all rules. Raises `UnsupportedPattern`."""
    budget.spend(len(text) // 8)
    reader = _Reader(text, budget)
    return "root" if reader.is_ebnf else "start", reader.rules()


def _unquoted(token: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2] or escape[3]
        return chr(int(code, 16)) if code else _ESCAPED.get(escape[4], escape[4])

    return _ESCAPE.sub(character, token.removesuffix("i")[1:-1])


class _Reader:
    def __init__(self, text: str, budget: Budget) -> None:
        self.is_ebnf = bool(_IS_EBNF.search(text))
        self._text = text
        self._budget = budget
        self._tokens: list[re.Match[str]] = []
        for found in (_EBNF if self.is_ebnf else _LARK).finditer(text):
            if found[1]:
                budget.spend(1)
                self._tokens.append(found)
                self._check_closed(found)
        self._place = 0
        self._skips = False
        """Whether what `%ignore` names may follow each terminal of the rule that is being read."""

    def _check_closed(self, token: re.Match[str]) -> None:
        """Reading on after a quote that is never closed would scan its line again and again."""
        if token[1] in ('"', "'", "[" if self.is_ebnf else "/"):
            self._place = len(self._tokens) - 1
            raise self._fault("has a quote or a bracket that is not closed")

    def _fault(self, cause: str) -> UnsupportedPattern:
        start = self._tokens[min(self._place, len(self._tokens) - 1)].start()
        return UnsupportedPattern(f"line {self._text.count(chr(10), 0, start) + 1} {cause}")

    def _peek(self, ahead: int = 0) -> str:
        place = self._place + ahead
        return self._tokens[place][1] if place < len(self._tokens) else ""

    def _take(self) -> str:
        self._place += 1
        return self._peek(-1)

    def _starts_statement(self) -> bool:
        token = self._peek()
        return self._peek(1) == "::=" if self.is_ebnf else token[-1:] == ":" or token[:1] == "%"

    def rules(self) -> dict[str, Regex]:
        rules: dict[str, Regex] = {}
        ignored: list[Regex] = []
        while self._peek():
            if not self._starts_statement():
                raise self._fault("should begin a rule")
            head, self._skips = self._take(), False
            if head.startswith("%import"):
                rules |= self._imported(head)
            elif head == _IGNORED:
                ignored.append(self._choice(0))
            elif head.startswith("%"):
                raise self._fault("has a directive other than `%import` and `%ignore`")
            else:
                self._place += self.is_ebnf
                name = re.split(r"[.:\s]", head.lstrip("?!"))[0]
                if name in rules:
                    raise self._fault("defines a rule for the second time")
                self._skips = not self.is_ebnf and not name.isupper()
                rules[name] = self._choice(0)
        return rules | {
            _IGNORED: Repeat(Choice(tuple(ignored)), 0, None) if ignored else regex.joined()
        }

    def _imported(self, line: str) -> dict[str, Regex]:
        statement, _, alias = re.split("//|#", line)[0].partition("->")
        _, *names = re.findall(r"\w+", statement)
        if names[:1] != ["common"] or not _COMMON.keys() >= {*names[1:]}:
            self._place -= 1
            raise self._fault(f"imports something other than {', '.join(_COMMON)} from `common`")
        return {alias.strip() or n: regex.parse(_COMMON[n], anchored=True) for n in names[1:]}

    def _choice(self, depth: int) -> Regex:
        if depth > regex.DEEPEST_NESTING:
            raise self._fault(f"has groups that are nested over {regex.DEEPEST_NESTING} deep")
        branches: list[list[Regex]] = [[]]
        while self._peek() not in ("", ")", "]") and not self._starts_statement():
            if self._peek() == "|":
                self._place += 1
                branches.append([])
            else:
                branches[-1].append(self._repeated(self._atom(depth)))
        joined = tuple(regex.joined(*items) for items in branches)
        return Choice(joined) if len(joined) > 1 else joined[0]

    def _repeated(self, item: Regex) -> Regex:
        token = self._peek()
        if token not in _COUNTS and not (len(token) > 1 and token[0] in "{~"):
            return item
        if token in _COUNTS:
            fewest, most = _COUNTS[token]
        else:
            counts = [count.strip() for count in re.split(r",|\.\.", token.strip("{}~"))]
            fewest, most = int(counts[0] or 0), int(counts[-1]) if counts[-1] else None
        if not fewest <= (fewest if most is None else most) <= regex.LARGEST_COUNT:
            raise self._fault(f"counts backwards, or past {regex.LARGEST_COUNT}")
        self._place += 1
        return Repeat(item, fewest, most)

    def _atom(self, depth: int) -> Regex:
        token = self._take()
        if token in ("(", "["):
            inner = self._choice(depth + 1)
            if self._take() != (")" if token == "(" else "]"):
                self._place -= 1
                raise self._fault("has a group that is not closed")
            return inner if token == "(" else Repeat(inner, 0, 1)
        is_name = token[0].isalpha() or token[0] == "_"
        item = Reference(token) if is_name else self._terminal(token)
        is_terminal = not is_name or token.isupper()
        return regex.joined(item, Reference(_IGNORED)) if self._skips and is_terminal else item

    def _terminal(self, token: str) -> Regex:
        if token[0] in "\"'":
            self._budget.spend(len(token))
            return self._string(token)
        if token == "." and self.is_ebnf:
            return regex.ANY
        if token[0] in "[/":
            pattern, _, flags = token[1:].rpartition("/") if token[0] == "/" else (token, "", "")
            self._budget.check_pattern(pattern)
            if not flags and not regex.looks_ahead(tree := regex.parse(pattern, anchored=True)):
                return tree
        self._place -= 1
        raise self._fault("has a flag, a lookahead, or a sign that cannot stand there")

    def _string(self, token: str) -> Regex:
        text = _unquoted(token)
        if self._peek() == "..":
            self._place += 1
            if len(text) != 1 or len(last := _unquoted(self._take())) != 1:
                raise self._fault("has a range that is not between two characters")
            return Characters.of([(ord(text), ord(last))] * (text <= last))
        if not token.endswith("i"):
            return regex.literal(text)
        cases = ({c, c.lower()[0], c.upper()[0]} for c in text)
        return regex.joined(*(Characters.of((ord(c), ord(c)) for c in each) for each in cases))
