"""What programs can rely on, one fact a line. To record a release, run this on its commit:

python -m tests.compatibility.surface > tests/compatibility/COMMIT/surface.txt

Of the Python names, it keeps those that the release's docs show. The rest may change freely.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import yaml
from prometheus_client.metrics import MetricWrapperBase

import tokenway
from tests.support.gateway import events_of, in_thread
from tests.support.requests import WEATHER, hermes, user
from tokenway import plugins
from tokenway.cli.main import build_parser
from tokenway.config.layers import MODEL_FIELDS, SERVER_FIELDS
from tokenway.config.settings import BatchOptions
from tokenway.core import metrics

ROOT = Path(__file__).parents[2]
VALUES = ROOT / "deploy/helm/tokenway/values.yaml"
OUTPUT = "<think>\nA thought.\n</think>\n\nLet me look.\n" + hermes("get_weather", city="Oslo")
_FUNCTION = WEATHER["function"]
_TOKENS = {"return_token_ids": True}
_MESSAGES = {
    "messages": [user("Hi")],
    "tools": [{"name": _FUNCTION["name"], "input_schema": _FUNCTION["parameters"]}],
}
GENERATING = {
    "/v1/chat/completions": {
        "messages": [user("Hi")],
        "tools": [WEATHER],
        "logprobs": True,
        "top_logprobs": 1,
        **_TOKENS,
    },
    "/v1/completions": {"prompt": "Hi", "logprobs": 1, "max_tokens": 200, **_TOKENS},
    "/v1/responses": {
        "input": "Hi",
        "tools": [{"type": "function", **_FUNCTION}],
        "include": ["reasoning.encrypted_content"],
    },
    "/v1/messages": {**_MESSAGES, "max_tokens": 200},
}
OTHERS = {
    "/v1/chat/completions/render": {"messages": [user("Hi")]},
    "/v1/messages/count_tokens": _MESSAGES,
    "/tokenize": {"prompt": "Hi", "return_token_strs": True},
    "/detokenize": {"tokens": [5]},
}
_KEYED_BY_DATA = ("logprobs.top_logprobs[]", ".input", ".parameters")


def _paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(_KEYED_BY_DATA):
        for key, item in value.items():
            yield (inner := f"{path}.{key}".lstrip("."))
            yield from _paths(item, inner)


def _signature(name, function):
    """A later release may add parameters, but none that is required."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{name} requires ({', '.join(required)})"
    for place, parameter in enumerate(parameters):
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        where = f"at {place}" if is_positional else parameter.kind.description
        default = "" if parameter.default is parameter.empty else f", default {parameter.default!r}"
        yield f"{name} takes {parameter.name} {where}{default}"


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("tokenway")


def _class(name, kind):
    yield f"{name} must implement ({', '.join(sorted(getattr(kind, '__abstractmethods__', ())))})"
    for base in kind.__mro__[1:-1]:
        if issubclass(base, Exception) or base.__name__ in plugins.__all__:
            yield f"{name} is a {base.__name__}"
    members = {key for base in kind.__mro__ if _is_ours(base) for key in vars(base)}
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    for key in members:
        if key == "__init__" or not key.startswith("_"):
            yield f"{name}.{key}"
            if inspect.isroutine(member := getattr(kind, key, None)) and _is_ours(member):
                yield from _signature(f"{name}.{key}", member)


def _python():
    for module in (tokenway, plugins):
        for key in module.__all__:
            name, value = f"python {module.__name__}.{key}", getattr(module, key)
            if not callable(value):  # A union of types.
                yield name
                continue
            yield from (_class if inspect.isclass(value) else _signature)(name, value)


def _command_line():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings:
                yield f"flag {command} {flag}"
                yield from (f"flag {command} {flag} {choice}" for choice in action.choices or ())
    for name in (*MODEL_FIELDS, *SERVER_FIELDS, *BatchOptions.model_fields):
        yield f"variable TOKENWAY_{name.upper()}"


def _metrics():
    for metric in vars(metrics).values():
        if isinstance(metric, MetricWrapperBase):
            yield (name := f"metric {metric._type} {metric._name}")
            yield from (f"{name} label {label}" for label in metric._labelnames)


def _http(client):
    for path, methods in client.http.get("/openapi.json").json()["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for path in ("/health", "/live", "/metrics", "/docs", "/v1/models", "/tokenizer_info"):
        response = client.http.get(path).raise_for_status()
        yield f"route GET {path}"
        if response.content and "json" in response.headers["content-type"]:
            yield from (f"reply {path} {field}" for field in _paths(response.json()))
    for path, body in (GENERATING | OTHERS).items():
        client.engine.play(OUTPUT)
        yield from (f"reply {path} {field}" for field in _paths(client.ok(path, **body)))
        error = client.http.post(path, content=b"{").json()
        yield from (f"error {path} {field}" for field in _paths(error))
    for path, body in GENERATING.items():
        client.engine.play(OUTPUT)
        usage = {"stream_options": {"include_usage": True}} if "completions" in path else {}
        for event in events_of(client.post(path, stream=True, **body, **usage)):
            kind = event.get("type", "chunk")
            yield from (f"event {path} {kind} {field}" for field in _paths(event))


def surface():
    helm = (f"helm {path}" for path in _paths(yaml.safe_load(VALUES.read_text())))
    with in_thread("qwen") as client:
        return {*_python(), *_command_line(), *_metrics(), *helm, *_http(client)}


def shown_in(docs, facts):
    """A Python fact is shown if the docs have its class, its member and its parameter as code.

    A class also counts as shown by a variable of its kind, as `ToolCall` does by `call.name`.
    """
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", docs, re.DOTALL))
    words = {"plugins", "__init__", *re.findall(r"\w+", code)}

    def is_shown(fact):
        about = re.match(r"python ([\w.]+)(?: takes (\w+))?", fact)
        names = ".".join(filter(None, about.groups())).split(".") if about else ()
        return all(words & {name, re.sub(r".*(?=[A-Z])", "", name).lower()} for name in names)

    return sorted(filter(is_shown, facts))


if __name__ == "__main__":
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    docs = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    print(*shown_in(docs, surface()), sep="\n")
