"""Parses a model's output through the Python API."""

import json

from tests.support import models
from tests.support.requests import user


def parse(family, *output, cut_off=False, strict=False, **request):
    """`output` is texts and lists of ids."""
    ids = [
        id
        for part in output
        for id in (models.encode(family, part) if isinstance(part, str) else part)
    ]
    ending = [] if cut_off else [models.files(family).special_id("eos_token")]
    chat = models.chat_format(family, strict)
    return chat.parse({"messages": [user("Go")], **request}, ids + ending)


def whole_calls(reply):
    """Those that a client could run."""
    found = []
    for call in reply.tool_calls:
        try:
            found.append((call.name, json.loads(call.arguments)))
        except ValueError:
            continue
    return found


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]
