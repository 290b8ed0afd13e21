"""Pieces of chat requests."""

import json

THINK = {"chat_template_kwargs": {"thinking": True}}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls, **fields):
    return {
        "role": "assistant",
        "content": text,
        **({"tool_calls": list(calls)} if calls else {}),
        **fields,
    }


def call(name, arguments, id="call_1"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def result(text, id="call_1"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def tool(name, description="A tool.", *, strict=None, **properties):
    """Every property is required. One given as a string is that type."""
    schemas = {key: {"type": s} if isinstance(s, str) else s for key, s in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(schemas)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {
        "type": "function",
        "function": function | ({} if strict is None else {"strict": strict}),
    }


WEATHER = tool("get_weather", "Get the weather.", city="string")


def dsml(name, block="function_calls", **arguments):
    """A DeepSeek-V3.2 call, as the model writes it after its thought."""
    parameters = "".join(
        f'<｜DSML｜parameter name="{key}" string="{str(isinstance(value, str)).lower()}">'
        f"{value if isinstance(value, str) else json.dumps(value)}</｜DSML｜parameter>\n"
        for key, value in arguments.items()
    )
    invoke = f'<｜DSML｜invoke name="{name}">\n{parameters}</｜DSML｜invoke>\n'
    return f"\n\n<｜DSML｜{block}>\n{invoke}</｜DSML｜{block}>"


def hermes(name, **arguments):
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"


def schema_format(schema):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema},
        }
    }


def xml(**arguments):
    body = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


WHOLE_CALLS = {
    "qwen": hermes("get_weather", city="Paris"),
    "coder": xml(city="Paris").replace("=f>", "=get_weather>"),
    "v32": dsml("get_weather", city="Paris"),
    "r1": "</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
    '```json\n{"city": "Paris"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    "llama": '{"name": "get_weather", "parameters": {"city": "Paris"}}',
    "mistral": '[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Paris"}}]',
    "harmony": '<|channel|>commentary to=functions.get_weather<|message|>{"city": "Paris"}',
}
"""One call to WEATHER, as each family writes it."""
