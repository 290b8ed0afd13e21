"""A chat conversation, spelled in the other two protocols."""

import json

from tests.support.requests import WEATHER


def as_responses(messages, tools=(WEATHER,)):
    items = []
    for message in messages:
        role, text = message["role"], message["content"]
        if thought := message.get("reasoning"):
            content = [{"type": "reasoning_text", "text": thought}]
            items.append({"type": "reasoning", "summary": [], "content": content})
        if role == "tool":
            id = message["tool_call_id"]
            items.append({"type": "function_call_output", "call_id": id, "output": text})
        elif text:
            kind = "output_text" if role == "assistant" else "input_text"
            items.append({"role": role, "content": [{"type": kind, "text": text}]})
        for made in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": made["id"], **made["function"]})
    body = {"input": items, "tools": [{"type": "function", **t["function"]} for t in tools]}
    if messages[0]["role"] == "system":
        body |= {"instructions": messages[0]["content"], "input": items[1:]}
    return body


def as_messages(messages, tools=(WEATHER,)):
    turns = []
    for message in messages:
        role, text, blocks = message["role"], message["content"], []
        if thought := message.get("reasoning"):
            blocks.append({"type": "thinking", "thinking": thought, "signature": "any"})
        if role == "tool":
            role, id = "user", message["tool_call_id"]
            blocks.append({"type": "tool_result", "tool_use_id": id, "content": text})
        elif text:
            blocks.append({"type": "text", "text": text})
        for made in message.get("tool_calls", ()):
            name, values = made["function"]["name"], json.loads(made["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": made["id"], "name": name, "input": values})
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    declared = [
        {"input_schema" if key == "parameters" else key: v for key, v in each["function"].items()}
        for each in tools
    ]
    body = {"messages": turns, "tools": declared, "max_tokens": 2000}
    if messages[0]["role"] == "system":
        body |= {"system": turns[0]["content"], "messages": turns[1:]}
    return body
