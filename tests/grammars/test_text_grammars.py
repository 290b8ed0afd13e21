"""A client's choices, regex or grammar: in both libraries, and within the limits."""

import re

import pytest

from tests.support import models
from tests.support.requests import THINK, WEATHER, WHOLE_CALLS
from tests.support.walks import LIBRARIES, deliver, takes, walk

SQL = """
root ::= "SELECT " column ("," " "? column)* " from " table  # A comment.
column ::= "col_" [0-9]{1,2}
    | "\\x2a"
table ::= [^ ;\\n]+
"""
JSON = r"""
root ::= value
value ::= (object | array | string | [0-9]+ | "null") ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}"
array ::= "[" ws (value ("," ws value)*)? "]"
string ::= "\"" ([^"\\] | "\\" ["\\n])* "\""
ws ::= ([ \t\n] ws)?
"""
SUMS = """
%import common.INT -> NUMBER
%import common (WS_INLINE, LCASE_LETTER)
%ignore WS_INLINE
?start: sum ["!"]  // A comment.
sum: sum ("+" | "<") sum -> pair
   | "-" sum
   | "(" sum ")" | NUMBER | NAME | "pi"i
NAME.2: "x".."z" LCASE_LETTER~0..2 /'?/
"""
CASES = {
    "choice": (
        {"choice": ["good", "good job", '鱻 "x"', ""]},
        ["good", "good job", '鱻 "x"', ""],
        ["goo", " good"],
    ),
    "regex": ({"regex": r"\w+@\w+\.com"}, ["a_1@b.com"], ["a@b.org", "a@b.com!"]),
    "anchors": ({"regex": r"^(yes|no)$"}, ["no"], ["not"]),
    "tags": ({"regex": r"<a>.*</a>"}, ["<a>1 <<|python_tag|></a>"], ["<a><|eot_id|></a>"]),
    "counted": ({"regex": r".{1,9}"}, ['<b>"x"'], ["a\nb"]),
    "lookahead": ({"regex": r"(?!0)\d{2}"}, ["10"], ["1"]),
    "any case": ({"regex": r"(?i)yes|n[l-o](?-i:pe)"}, ["YeS", "NOpe"], ["NOPE", "Nape"]),
    "no case": ({"regex": r"(?i:[^a][^b-c])"}, ["bA"], ["Aa", "bC"]),
    "any line": ({"regex": r"(?s)a.b"}, ["a\nb"], ["ab"]),
    "EBNF": ({"grammar": SQL}, ["SELECT col_1, * from é"], ["SELECT col_123 from a"]),
    "recursive": ({"grammar": JSON}, ['{"a": [1, {"b\\n": null} ]}'], ['{"a": [1}', "[[]"]),
    "Lark": ({"grammar": SUMS}, ["-(1 + xy') < PI!", "((2))"], ["(1", "1 +", "a"]),
    "left through two rules": (
        {"grammar": 'root ::= b | "x"\nb ::= root "y" | root'},
        ["xyy"],
        ["y"],
    ),
}


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("case", CASES)
def test_it_allows_what_it_should_and_no_more(masks, case):
    wanted, good, bad = CASES[case]
    verdicts = {text: takes(masks, "llama", text, structured_outputs=wanted) for text in good + bad}
    assert verdicts == {text: text in good for text in good + bad}


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("family", models.FAMILIES)
def test_in_every_format_the_content_is_just_what_was_asked_for(masks, family):
    thinking = THINK if models.model(family).switches_thinking else {}
    for seed, (wanted, pattern) in enumerate(
        [
            ({"choice": ["good", "bad"]}, "good|bad"),
            ({"regex": "[a-z]{2,5}-[0-9]"}, "[a-z]{2,5}-[0-9]"),
            ({"grammar": 'root ::= "[" root "]" | [xy]'}, r"\[*[xy]\]*"),
        ]
    ):
        answer, finish, _ = walk(masks, family, seed, structured_outputs=wanted, **thinking)
        assert re.fullmatch(pattern, answer.content), answer
        assert (finish.reason, list(finish.malformed)) == ("stop", [])


@pytest.mark.parametrize("masks", LIBRARIES)
def test_reasoning_is_free_and_a_call_is_still_possible(masks):
    fields = {"guided_choice": ["good"], "tools": [WEATHER]}
    assert takes(masks, "qwen", "<think>\nbad?\n</think>\n\ngood", **fields)
    assert takes(masks, "qwen", WHOLE_CALLS["qwen"], **fields)
    assert not takes(masks, "qwen", "<think>\ngood\n</think>\n\nbad", **fields)


@pytest.mark.parametrize("masks", LIBRARIES)
@pytest.mark.parametrize("thought", ["", "<think>a\nb</think>\n\n"])
def test_a_regex_that_could_spell_the_tags_of_a_thought_leaves_room_for_one(masks, thought):
    outcome = deliver(masks, "qwen", f"{thought}<b> or </think>", guided_regex=".{1,20}")
    assert outcome.answer.content == "<b> or </think>"


def rules(count, body):
    lines = (f"r{n} ::= {body.replace('@', f'r{n + 1}')}" for n in range(count))
    return "\n".join(["root ::= r0", *lines, f'r{count} ::= "a"'])


REFUSED = {
    "long regex": ("regex", "(" * 100_000 + ")" * 100_000, "--max-pattern-length"),
    "nested regex": ("regex", "(" * 1000 + "a" + ")" * 1000, "nested over 32"),
    "repeated repeats": ("regex", "((a{99}){99}){99}", "--max-schema-size"),
    "backreference": ("regex", r"(a)\1", "backreference"),
    "named backreference": ("regex", r"(?<a>b)\k<a>", "backreference"),
    "property": ("regex", r"\p{L}+", "Unicode property"),
    "many choices": ("choice", [str(n) for n in range(20_000)], "--max-schema-size"),
    "control token": ("choice", ["<|im_end|>"], "control token"),
    "long grammar": ("grammar", "root ::= " + '"a" ' * 300_000, "--max-schema-size"),
    "nested groups": ("grammar", "root ::= " + "(" * 9000 + '"a"' + ")" * 9000, "nested over 32"),
    "chain of rules": ("grammar", rules(500, '"a" @'), "nested over 64"),
    "doubling": ("grammar", rules(25, "@ @"), "--max-schema-size"),
    "counted rules": ("grammar", 'root ::= ("(" (root{999}){999} ")")?', "--max-schema-size"),
    "many readings": ("grammar", 'root ::= "a" root? root?', "ever more places"),
    "readings behind a prefix": (
        "grammar",
        'root ::= "b"{99} s*\ns ::= "a"+ | "(" s ")"',
        "ever more places",
    ),
    "no end": ("grammar", 'root ::= "(" root ")"', "has no end"),
    "no start": ("grammar", 'answer ::= "a"', "no rule 'root'"),
    "unknown rule": ("grammar", "start: other", "no rule 'other'"),
    "open quote": ("grammar", 'root ::= a\na ::= "b', "line 2"),
    "open group": ("grammar", 'start: ("a"', "line 1"),
    "no rules": ("grammar", "yes or no", "line 1"),
    "foreign import": ("grammar", "%import .other.A\nstart: A", "`common`"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_broken_or_costly_one_never_reaches_an_engine(gateway, case):
    client, (kind, value, cause) = gateway("qwen"), REFUSED[case]
    error = client.try_chat(structured_outputs={kind: value}).json()["error"]
    assert cause in error["message"]
    assert (error["param"], client.engine.requests) == (f"structured_outputs.{kind}", [])
