"""Conversations with a given text in each place that a request can put one."""

from tests.support.requests import WEATHER, assistant, call, result, system, tool, user


def _loop(arguments=None, outcome="ok", **fields):
    made = assistant(None, call("get_weather", arguments or {"city": "Paris"}), **fields)
    return {"messages": [user("Go"), made, result(outcome)], "tools": [WEATHER]}


PLACES = {
    "user": lambda text: {"messages": [user(text)]},
    "system": lambda text: {"messages": [system(text), user("Go")]},
    "assistant": lambda text: {"messages": [user("Go"), assistant(f"so {text}"), user("More")]},
    "reasoning": lambda text: _loop(reasoning_content=text),
    "result": lambda text: _loop(outcome=text),
    "argument": lambda text: _loop({"city": text}),
    "argument name": lambda text: _loop({text: "Paris"}),
    "description": lambda text: {"messages": [user("Go")], "tools": [tool("f", text, x="string")]},
    "property name": lambda text: {
        "messages": [user("Go")],
        "tools": [tool("f", **{text: "string"})],
    },
}


def assert_stays_text(chat_format, vocabulary, place, typed):
    """The prompt is that of a harmless text: the same control tokens, with the text changed."""
    plain, marked = (chat_format.render(PLACES[place](text)) for text in ("zqz", typed))

    def controls(rendered):
        return [id for id in rendered.token_ids if id in vocabulary.control_ids]

    assert controls(marked) == controls(plain)
    assert vocabulary.decode(marked.token_ids) == vocabulary.decode(plain.token_ids).replace(
        "zqz", typed
    )
