"""Parses a model's output through the Python API."""

from tests.support import models
from tests.support.requests import user


def parse(family, *output, cut_off=False, **request):
    """`output` is texts and lists of ids."""
    ids = [
        id
        for part in output
        for id in (models.encode(family, part) if isinstance(part, str) else part)
    ]
    ending = [] if cut_off else [models.files(family).special_id("eos_token")]
    return models.chat_format(family).parse({"messages": [user("Go")], **request}, ids + ending)


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]
