"""Chat replies in a form that can be compared."""


def summary(reply):
    """A buffered reply without the ids that differ from one request to the next."""
    choices = []
    for choice in reply["choices"]:
        message = choice["message"]
        assert message["reasoning"] == message["reasoning_content"]
        calls = [
            (c["function"]["name"], c["function"]["arguments"])
            for c in message.get("tool_calls", ())
        ]
        rest = {key: value for key, value in choice.items() if key != "message"}
        choices.append(
            {
                "reasoning": message["reasoning"],
                "content": message["content"],
                "calls": calls,
                **rest,
            }
        )
    return {"choices": choices, "usage": reply["usage"]}


def joined(chunks):
    """A stream in the form of `summary`."""
    choices = {}
    for part in (choice for chunk in chunks for choice in chunk["choices"]):
        empty = {
            "reasoning": None,
            "content": None,
            "calls": [],
            "logprobs": None,
            "finish_reason": None,
        }
        choice = choices.setdefault(part["index"], empty)
        delta = part["delta"]
        assert delta.get("reasoning") == delta.get("reasoning_content")
        for field in ("reasoning", "content"):
            if field in delta:
                choice[field] = (choice[field] or "") + delta[field]
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                assert call["index"] == len(choice["calls"])
                choice["calls"].append((call["function"]["name"], ""))
            name, arguments = choice["calls"][call["index"]]
            choice["calls"][call["index"]] = (name, arguments + call["function"]["arguments"])
        if part["logprobs"]:
            earlier = choice["logprobs"]["content"] if choice["logprobs"] else []
            choice["logprobs"] = {"content": earlier + part["logprobs"]["content"]}
        if "token_ids" in part:
            choice["token_ids"] = choice.get("token_ids", []) + part["token_ids"]
        if part["finish_reason"]:
            assert choice["finish_reason"] is None
            choice |= {
                key: value for key, value in part.items() if key not in ("delta", "logprobs")
            }
    return {"choices": [choices[index] for index in sorted(choices)], "usage": chunks[-1]["usage"]}


def answer(client, **body):
    """The first choice, after checking that the stream and the buffered reply agree."""
    scripts = list(client.engine.scripts)
    whole = summary(client.chat(**body))
    client.engine.scripts = scripts
    assert joined(client.chunks(**body)) == whole
    return whole["choices"][0] | {"usage": whole["usage"]}
