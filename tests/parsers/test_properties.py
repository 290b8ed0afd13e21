import json
import unicodedata
from itertools import accumulate, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import models
from tests.support.replies import joined, summary
from tests.support.requests import WEATHER, assistant, call, tool, user
from tests.support.strategies import json_values, texts

FRAGMENTS = [
    *'{ } [ ] " : , ; \\ {"name": "get_weather" "arguments": "parameters":'.split(),
    *["```", "```json", "final"],
    *"<function=get_weather> </function> <parameter=city> </parameter> to=functions.ls".split(),
    *["\n", "\n\n", " ", "analysis", "function", "<｜DSML｜function_calls>", "</｜DSML｜invoke>"],
    *[
        '<｜DSML｜invoke name="f">',
        '<｜DSML｜parameter name="x" string="false">',
        "</｜DSML｜parameter>",
    ],
    *["<｜DSML｜tool_calls>", '{"name": "get_weather", "arguments": {"city": "', "END"],
]
MAKERS = ["qwen3", "deepseek-v3.2", "deepseek-v4", "gpt-oss"]


def outputs(family):
    """Markup in any order, among any tokens at all."""
    model = models.model(family)
    markers = [text for text, id in model.vocabulary.controls.items() if id not in model.stop_ids]
    pieces = st.sampled_from([*FRAGMENTS, *markers[-11:] * 2]).map(
        lambda text: models.encode(family, text)
    )
    any_token = st.integers(17, 400).map(lambda id: [id])
    return st.lists(pieces | pieces | any_token, max_size=30).map(
        lambda runs: [id for run in runs for id in run]
    )


def thinking(family, on=True):
    return {"reasoning_effort": "high"} if on and models.model(family).can_think else {}


@pytest.mark.parametrize("family", models.FAMILIES)
@settings(max_examples=30)
@given(data=st.data())
def test_any_chunking_of_any_output_gives_the_same_reply(gateway, family, data):
    ids, client = data.draw(outputs(family)), gateway(family)
    request = {
        "tools": [WEATHER],
        "stop": data.draw(st.sampled_from([[], ["END", "\n\n"]])),
        "max_tokens": data.draw(st.sampled_from([max(1, len(ids)), 999])),
        "logprobs": data.draw(st.booleans()),
        **thinking(family, data.draw(st.booleans())),
    }
    client.engine.play(ids, chunks=[999])
    whole = summary(client.chat(**request))
    for chunks in (None, data.draw(st.lists(st.integers(1, 7)))):
        client.engine.play(ids, chunks=chunks)
        assert joined(client.chunks(**request)) == whole


@pytest.mark.mostly_slow
@pytest.mark.parametrize("family", models.FAMILIES)
@settings(max_examples=200)
@given(data=st.data())
def test_no_output_makes_a_parser_raise_or_lose_text(family, data):
    before, after = data.draw(outputs(family)), data.draw(outputs(family))
    ending = data.draw(st.sampled_from([[], [models.files(family).special_id("eos_token")]]))
    request = {
        "messages": [user("Go")],
        "tools": [WEATHER],
        **thinking(family, data.draw(st.booleans())),
    }
    # Long enough not to pass for a name or a key, which formats consume as markup.
    witness = models.encode(family, " zq" * 100)
    reply = models.chat_format(family).parse(request, before + witness + after + ending)
    everything = [
        reply.reasoning or "",
        reply.content or "",
        *(c.name + c.arguments for c in reply.tool_calls),
    ]
    assert "".join(everything).count("zq") >= 99
    json.dumps(everything, ensure_ascii=False).encode()


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "family",
    [
        *models.FAMILIES,
        *(
            pytest.param(m, marks=pytest.mark.golden)
            for m in [*MAKERS, "deepseek-r1", "llama-3.1", "mistral-7b-instruct-v0.3"]
        ),
    ],
)
@settings(max_examples=40)
@given(data=st.data())
def test_a_rendered_turn_parses_back_to_itself(family, data):
    model, chat = models.model(family), models.chat_format(family)
    parser = model.calls.name
    # NFC and SentencePiece's space symbol change a text on its way to ids, whoever encodes it.
    typed = texts("</think>", "<tool_call>", "｜DSML｜", "<|end|>", "[TOOL_CALLS]").map(
        lambda text: unicodedata.normalize("NFC", f"_{text}".replace("▁", ""))[1:]
    )
    prose = typed.map(lambda text: f"A {text}z")
    names = st.text("abc_", min_size=1, max_size=3)
    values = json_values(typed)
    one_only = parser in ("llama3_json", "openai")
    made = data.draw(
        st.lists(st.dictionaries(names, values, max_size=3), max_size=1 if one_only else 3)
    )
    tools = [
        tool(f"f{i}", **{k: "string" if isinstance(v, str) else {} for k, v in a.items()})
        for i, a in enumerate(made)
    ]
    keeps_reasoning = model.reasons and parser != "deepseek_v3" and (made or parser != "openai")
    reasoning = data.draw(prose) if keeps_reasoning else None
    content = None if made and parser in ("llama3_json", "mistral") else data.draw(prose)

    turn = assistant(
        content, *(call(f"f{i}", a, f"id{i}") for i, a in enumerate(made)), reasoning=reasoning
    )
    request = {"messages": [user("Go")], "tools": tools, **thinking(family)}
    prompt = chat.render(request).token_ids
    whole = chat.render(
        {**request, "messages": [user("Go"), turn], "add_generation_prompt": False}
    ).token_ids
    # By bytes, since the tokens at the end of the prompt may merge differently within a text.
    written = b"".join(map(model.vocabulary.bytes_of, prompt))
    heads = accumulate(map(model.vocabulary.bytes_of, whole))
    start = sum(1 for _ in takewhile(written.startswith, heads))
    closing = models.encode(family, "</think>") if parser == "deepseek_v3" else []

    reply = chat.parse(request, closing + whole[start:])
    assert (reply.reasoning, reply.content, reply.malformed) == (reasoning, content, [])
    assert [(c.name, json.loads(c.arguments)) for c in reply.tool_calls] == [
        (f"f{i}", a) for i, a in enumerate(made)
    ]
