"""A model's own template decides its prompts and parsers, whatever tokens the model has."""

import json
from dataclasses import replace

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, normalizers
from tokenizers.models import BPE

from tests.support import models
from tests.support.byte_models import byte_model, render
from tests.support.requests import WEATHER, user
from tokenway.config.settings import FormatSettings
from tokenway.formats.model_format import ModelFormat
from tokenway.offline import ChatFormat
from tokenway.tokens.vocabulary import Vocabulary

ASKED = {"messages": [user("Go")]}
THINK_TAGS = dict.fromkeys(("<think>", "</think>"), False)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant: "
CHANNELS = "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>"
CHATGPT = "You are ChatGPT, a large language model trained by OpenAI."
HARMONY = models.template("harmony")


def parsed(model, output, **fields):
    ids = model.vocabulary.tokenizer.encode(output).ids
    return ChatFormat(model, strict=True).parse(ASKED | fields, ids)


@pytest.mark.parametrize(
    "text", ["\n\n    return x\n", "<think>The answer is 4", "<think>a</think>\n\nb", "a</think>b"]
)
def test_a_model_whose_template_shows_no_reasoning_gets_its_text_unchanged(text):
    reply = parsed(byte_model(THINK_TAGS, PLAIN), text + "</s>")
    assert (reply.reasoning, reply.content, reply.malformed) == (None, text, [])


def test_a_model_that_reasons_keeps_its_parser_under_another_template():
    model = byte_model(THINK_TAGS, PLAIN + "<think>", chat_template=PLAIN)
    reply = parsed(model, "<think>a</think>b</s>")
    assert (reply.reasoning, reply.content) == ("a", "b")


def harmony_model(source):
    return byte_model(CHANNELS, source, stops=("<|return|>",))


def test_an_encoder_replaces_a_template_that_writes_the_same():
    assert harmony_model(HARMONY).template.name == "harmony"


@pytest.mark.parametrize(
    ("old", "new", "subject"),
    [
        (CHATGPT, "You are Ada.", "a question"),
        ("<|start|>user", "\n<|start|>user", "a question"),
        ("# Instructions", "# Rules", "system text"),
        ("<|channel|>final", "<|channel|>answer", "a past answer"),
        ("namespace functions", "module functions", "tools"),
        ("commentary json", "commentary xml", "a call and its result"),
    ],
)
def test_a_template_that_writes_anything_otherwise_is_kept(old, new, subject):
    model = harmony_model(HARMONY.replace(old, new))
    assert model.template.name == "jinja"
    assert model.template.reason.endswith(f"the harmony encoder writes {subject} otherwise")


@pytest.mark.parametrize(
    ("model_type", "controls"),
    [
        ("deepseek_v32", "｜DSML｜"),
        ("deepseek_v4", "｜DSML｜"),
        ("deepseek_v41", "｜DSML｜ <｜System｜>"),
        ("kimi_k3", "<|open|> <|close|> <|sep|> <|end_of_msg|>"),
    ],
)
def test_an_architecture_gets_its_encoder_only_without_another_template(model_type, controls):
    config = {"model_type": model_type}
    assert byte_model(controls, config=config).template.name == model_type
    own = byte_model(controls, PLAIN, config=config)
    assert render(own, user("Hi")).prompt == "user: Hi</s>assistant: "


def with_spaces_after_controls(model):
    """As SentencePiece does, the tokenizer starts every stretch of text with a space."""
    pieces = ["▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(BPE({p: id for id, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(
        [AddedToken(t, normalized=False) for t in model.vocabulary.controls]
    )
    files = replace(model.files, vocabulary=Vocabulary(tokenizer), generation_config={})
    return ModelFormat(FormatSettings(model=files.name), files)


@pytest.mark.parametrize("variant", [lambda model: model, with_spaces_after_controls])
def test_a_model_with_harmonys_tokens_keeps_its_name_and_is_read_as_harmony(variant):
    model = variant(harmony_model(HARMONY.replace(CHATGPT, "You are Ada.")))
    assert render(model, user("Hi")).prompt.startswith("<|start|>system<|message|>You are Ada.\n")

    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply = parsed(model, f"{thought}<|channel|>final<|message|>  return x<|return|>")
    assert (reply.reasoning, reply.content, reply.malformed) == ("Hm.", "  return x", [])

    name = WEATHER["function"]["name"]
    header = f" to=functions.{name}<|channel|>commentary <|constrain|> json<|message|>"
    first, second = (header + json.dumps({"city": city}) for city in ("Bern", "Thun"))
    output = f"{thought}{first}<|end|><|start|>assistant{second}<|call|>unread"
    reply = parsed(model, output, tools=[WEATHER])
    assert [json.loads(call.arguments)["city"] for call in reply.tool_calls] == ["Bern", "Thun"]
    assert (reply.content, reply.finish_reason, reply.malformed) == (None, "tool_calls", [])
