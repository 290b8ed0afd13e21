"""The environment's shortcuts give what Jinja's own sandbox gives."""

import pytest
from jinja2 import TemplateError
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenway.templates.sandbox import ChatEnvironment

NAMES = sorted({*dir(dict), *dir(str), *dir(LoopContext), "role", "_own", "_Namespace__attrs"})


def outcome(environment, source):
    try:
        return environment.from_string(source).render(message={"role": "user", "items": 1})
    except TemplateError as error:
        return type(error), str(error)


@pytest.mark.parametrize("owner", ["message", "message.role", "loop", "ns"])
def test_every_attribute_is_allowed_or_refused_alike(owner):
    ours, plain = ChatEnvironment(), ImmutableSandboxedEnvironment()
    for name in NAMES:
        source = (
            "{% set ns = namespace(role=1, _own=2) %}{% for _ in [1, 2] %}"
            f"{{% set value = {owner}.{name} %}}"
            "{{ value is defined }}{{ 'callable' if value is callable else value }}{% endfor %}"
        )
        assert outcome(ours, source) == outcome(plain, source), name
