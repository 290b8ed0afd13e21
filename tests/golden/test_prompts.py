import json
from dataclasses import replace

import pytest

import tokenway
from tests.golden.cases import (
    GOLDEN,
    assert_is_the_makers_unless_it_loses_input,
    cases,
    model_of,
    request_of,
)
from tests.support import models
from tokenway.core.adjustments import Adjustments
from tokenway.formats.detect import choose_template
from tokenway.protocols.chat.request import ChatBody, to_task
from tokenway.tokens.encoder import Encoder
from tokenway.tokens.marks import unguard

pytestmark = pytest.mark.golden


@cases("prompts/*.jsonl")
def test_the_prompt_is_the_makers_cold_and_warm(case, gateway):
    client = gateway(model_of(case), strict=True)
    for _ in range(2):
        rendered = client.render(**request_of(case))
        assert rendered["prompt"] == case["prompt"]
        assert rendered["token_ids"] == case["token_ids"]


@cases("prompts/*.jsonl")
def test_without_strict_the_prompt_differs_only_if_it_lost_input(case):
    assert_is_the_makers_unless_it_loses_input(models.model(model_of(case)), request_of(case), case)


@cases("prompts/*.jsonl")
def test_the_ids_are_the_same_without_fastokens(case, slow_encoders={}):  # noqa: B006
    name = model_of(case)
    if name not in slow_encoders:
        slow_encoders[name] = Encoder(models.files(name).vocabulary, 1 << 20, allow_fastokens=False)
    assert slow_encoders[name].encode(case["prompt"]).tolist() == case["token_ids"]


@cases("rejected.jsonl")
def test_what_the_template_refuses_is_refused_in_its_words(case):
    with pytest.raises(tokenway.InvalidRequest) as refusal:
        models.chat_format(model_of(case), strict=True).render(case["request"])
    assert case["error"] in refusal.value.message
    assert refusal.value.param.startswith("messages[")


def written(template, request):
    model = models.model("qwen3")
    conversation = to_task(ChatBody.model_validate(request), model, Adjustments()).source
    return unguard(template.render(model.guard.conversation(conversation)))


@cases("templates/cases.jsonl")
def test_other_jinja_templates_render_as_in_transformers(case):
    index = json.loads((GOLDEN / "templates/index.json").read_bytes())
    entry = next(entry for entry in index if entry["file"] == case["template"])
    tokens = {name: entry[name] for name in ("bos_token", "eos_token") if entry[name]}
    files = replace(models.files("qwen3"), special_tokens=tokens)
    template = choose_template(files, str(GOLDEN / "templates" / case["template"])).value
    request = {**case["request"], "chat_template_kwargs": {"current_date": "2025-06-28T12:00"}}
    assert written(template, request) == case["prompt"]


@cases("mlc/cases.jsonl")
def test_mlc_templates_render_as_in_mlc(case):
    path = GOLDEN / "mlc/presets" / f"{case['template']}.json"
    request = {key: case[key] for key in ("messages", "tools", "tool_choice") if key in case}
    assert (
        written(choose_template(models.files("qwen3"), str(path)).value, request) == case["prompt"]
    )
