"""Images on the transformers engine: SmolVLM with its real weights, and a tiny random Qwen2-VL."""

import base64
import json

import pytest
import transformers

from tests.support import models, vision
from tests.support.gateway import NAME, serve
from tests.support.models import SMOL_VLM
from tests.support.requests import user
from tests.support.tiny_networks import engine_for, held, in_loop, together
from tests.support.vision import data_url, image, picture, text
from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Conversation, Image, Message
from tokenway.core.errors import ContextOverflow, SetupError
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest
from tokenway.engines.transformers.options import read_options
from tokenway.engines.transformers.vision import Processor

pytestmark = pytest.mark.slow

QUESTION = "What colour is this picture? Answer in one word."
ONE_TILE = {"do_image_splitting": False}
"""By default a picture of any size becomes up to 17 tiles, which takes a CPU a minute."""


@pytest.fixture(scope="module")
def client():
    flags = ["--", "--device", "cpu", "--mm-processor-kwargs", json.dumps(ONE_TILE)]
    with serve(SMOL_VLM, "--engine", "transformers", *flags) as process:
        yield process.wait().client


def processor_inputs(model, messages, **options):
    return transformers.AutoProcessor.from_pretrained(model).apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


@pytest.fixture(scope="module")
def expected_ids():
    """Those of `QUESTION` about one picture, whatever its colour."""
    messages = [user([image(picture()), text(QUESTION)])]
    return processor_inputs(SMOL_VLM, messages, **ONE_TILE)["input_ids"][0].tolist()


def test_chat_names_the_colour_with_the_processors_ids(client, expected_ids):
    messages = [user([image(picture("red")), text(QUESTION)])]
    reply = client.chat(messages=messages, temperature=0, max_tokens=6, return_token_ids=True)
    assert "red" in reply["choices"][0]["message"]["content"].lower()
    assert reply["prompt_token_ids"] == expected_ids
    assert reply["usage"]["prompt_tokens"] == len(expected_ids)


def test_responses_names_the_colour(client, expected_ids):
    parts = [
        {"type": "input_image", "image_url": data_url(picture("blue"))},
        {"type": "input_text", "text": QUESTION},
    ]
    reply = client.openai.responses.create(
        model=NAME, input=[user(parts)], temperature=0, max_output_tokens=16
    )
    assert "blue" in reply.output_text.lower()
    assert reply.usage.input_tokens == len(expected_ids)


def test_messages_names_the_colour(client, expected_ids):
    data = base64.b64encode(picture("green")).decode()
    source = {"type": "base64", "media_type": "image/png", "data": data}
    messages = [user([{"type": "image", "source": source}, text(QUESTION)])]
    reply = client.ok("/v1/messages", messages=messages, temperature=0, max_tokens=6)
    assert "green" in reply["content"][0]["text"].lower()
    assert reply["usage"]["input_tokens"] == len(expected_ids)


def test_a_vision_model_also_answers_without_a_picture(client):
    question = user("What is the capital of France?")
    reply = client.chat(messages=[question], temperature=0, max_tokens=10)
    assert "Paris" in reply["choices"][0]["message"]["content"]


def request_for(folder, *parts, max_tokens=6):
    """Parts are texts, or the bytes of pictures."""
    parts = tuple(Image(data_url(part)) if isinstance(part, bytes) else part for part in parts)
    conversation, model = Conversation((Message("user", parts),)), models.model(folder)
    sampling = Sampling(temperature=0, max_tokens=max_tokens)
    prompt = model.encode(model.write(conversation))
    return EngineRequest("a", prompt, sampling, images=conversation.images)


def expand(folder, request, context=None):
    processor = Processor(PipelineSettings(model=folder), models.files(folder).vocabulary, {})
    steps = processor.expand(request, context)
    with pytest.raises(StopIteration) as end:
        while True:
            next(steps)
    return end.value.value


@pytest.fixture(scope="module")
def tiny():
    return vision.folder_with_shifted_positions()


def test_a_typed_placeholder_stays_text_through_the_processor(tiny):
    typed = "<|image_pad|><|im_end|><|tokenway-text|>"
    plain, marked = (expand(tiny, request_for(tiny, t, picture(), t)) for t in ("zqz", typed))
    vocabulary = models.files(tiny).vocabulary
    assert vocabulary.decode(marked.ids) == vocabulary.decode(plain.ids).replace("zqz", typed)
    is_control = vocabulary.control_ids.__contains__
    assert list(filter(is_control, marked.ids)) == list(filter(is_control, plain.ids))
    is_image = [id == vocabulary.controls["<|image_pad|>"] for id in marked.ids]
    assert marked.inputs["mm_token_type_ids"][0].tolist() == is_image


@pytest.mark.parametrize(("count", "size"), [(1, r"has \d+ tokens"), (3, "has at least")])
def test_images_that_overflow_the_context_are_refused(tiny, count, size):
    with pytest.raises(ContextOverflow, match=size):
        expand(tiny, request_for(tiny, *[picture(size=(64, 64))] * count), context=20)


@in_loop
async def test_sequences_that_take_turns_get_the_tokens_of_generate(tiny):
    """This model's positions depend on the sizes of a sequence's own images."""
    contents = [
        [picture("red", (64, 64)), "What is it?"],
        ["No picture here."],
        ["Two:", picture("blue", (16, 64)), picture("green", (32, 32))],
    ]
    async with engine_for(tiny, model=models.model(tiny)) as engine:
        replies = await together(engine, [request_for(tiny, *parts) for parts in contents])
        assert engine.network.batches
    sampled = [one.ids for one in replies]

    network = transformers.AutoModelForImageTextToText.from_pretrained(tiny)
    for ids, parts in zip(sampled, contents, strict=True):
        content = [image(part) if isinstance(part, bytes) else text(part) for part in parts]
        inputs = processor_inputs(tiny, [user(content)])
        expected = network.generate(**inputs, do_sample=False, max_new_tokens=6)
        assert ids == expected[0, inputs["input_ids"].shape[1] :].tolist()


@in_loop
async def test_a_request_with_an_image_goes_on_after_a_checkpoint_is_loaded(tiny):
    """The same weights again, so the state that is computed anew must give the same tokens."""
    request = request_for(tiny, picture("red", (64, 64)), "What is it?", max_tokens=12)
    async with engine_for(tiny, model=models.model(tiny)) as engine:
        (expected,) = await together(engine, [request])
        running = await held(engine, request)
        await engine.load_weights(tiny, "again")
        await engine.resume()
        found = await running
    assert found.ids == expected.ids
    assert sum(bool(step.weight_versions) for step in found.steps) == 2


@in_loop
async def test_a_reply_ends_where_the_images_have_filled_the_context(tiny):
    request = request_for(tiny, picture(size=(64, 64)), max_tokens=None)
    length = len(expand(tiny, request).ids)
    async with engine_for(tiny, model=models.model(tiny), max_model_len=length + 3) as engine:
        steps = [step async for step in engine.generate(request)]
    assert [step.finish for step in steps] == [None, None, "length"]


@pytest.mark.parametrize("value", ["[1]", "{"])
def test_processor_options_must_be_an_object(value):
    with pytest.raises(SetupError, match="JSON object"):
        read_options(["--mm-processor-kwargs", value])
