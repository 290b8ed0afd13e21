"""Images through vLLM's own input processors, as far as its scheduler."""

from contextlib import ExitStack
from itertools import count

import PIL.Image
import pytest

from tests.support import models, vision
from tests.support.gateway import events_of, serve
from tests.support.requests import assistant, user
from tests.support.vision import CONTEXT, IMAGE_TOKENS, PLACEHOLDER, image, picture, text
from tests.support.vllm import Script, gateway_with_vllm, vllm_server

# The first test of each kind waits for two servers to start.
pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

ANSWER = "A square of one colour. " * 5
SEEDS = count(1)


class Stack:
    def __init__(self, client, script):
        self.client, self.script = client, script

    def ask(self, *messages, **body):
        """The response, and the requests that reached the scheduler."""
        seed = next(SEEDS)
        self.script.play({seed: ANSWER})
        return self.client.try_chat(messages=messages, seed=seed, **body), self.script.added(seed)


@pytest.fixture(scope="module", params=["in-process", "python-frontend", "rust-frontend"])
def stack(request):
    folder, script = vision.folder_with_weights(), Script()
    with ExitStack() as running:
        if request.param == "in-process":
            process = running.enter_context(gateway_with_vllm(folder, script))
        else:
            rust = request.param == "rust-frontend"
            replica = running.enter_context(vllm_server(folder, script, rust=rust)).wait()
            process = running.enter_context(serve(folder, "--upstream", replica.client.url))
        yield Stack(process.wait().client, script)


def colours(added):
    return [[round(mean, 1) for mean in entry["channel_means"]] for entry in added["images"]]


def test_the_prompt_is_that_of_the_models_own_processor(stack):
    from transformers import AutoProcessor

    messages = [
        user([text("One:"), image(picture("red")), text("What is it?")]),
        assistant("Red."),
        user([image(picture("blue", (50, 20), "JPEG")), text("And this?")]),
    ]
    response, (added,) = stack.ask(*messages)

    processor = AutoProcessor.from_pretrained(vision.folder())
    (expected,) = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    assert added["prompt_token_ids"] == expected
    covered = [e["offset"] + place for e in added["images"] for place in range(e["length"])]
    assert covered == [place for place, id in enumerate(expected) if id == processor.image_token_id]
    assert len(covered) == 2 * IMAGE_TOKENS
    assert colours(added) == [[1, 0, 0], [0, 0, 1]]
    assert response.json()["usage"]["prompt_tokens"] == len(expected)
    assert response.json()["choices"][0]["message"]["content"] == ANSWER


@pytest.mark.parametrize("stop", [[], ["square"]], ids=["whole", "aborted"])
def test_a_streams_usage_counts_the_expanded_prompt(stack, stop):
    message = user([image(picture())])
    unexpanded = len(stack.client.render(messages=[message])["token_ids"])
    response, (added,) = stack.ask(
        message, stop=stop, stream=True, stream_options={"include_usage": True}
    )
    counted = events_of(response)[-1]["usage"]["prompt_tokens"]
    assert counted == len(added["prompt_token_ids"]) == unexpanded - 1 + IMAGE_TOKENS


@pytest.mark.parametrize("images", [0, 1])
def test_a_typed_placeholder_stays_text(stack, images):
    _, (added,) = stack.ask(user([text(PLACEHOLDER), *[image(picture())] * images]))
    folder = vision.folder()
    assert added["prompt_token_ids"] == [
        *models.encode(folder, "<|im_start|>"),
        *models.spell_out(folder, f"user\n{PLACEHOLDER}"),
        *models.encode(folder, PLACEHOLDER * IMAGE_TOKENS * images),
        *models.encode(folder, "<|im_end|>\n<|im_start|>assistant\n"),
    ]


def test_every_format_arrives_as_its_pixels_on_white(stack):
    frames = {"save_all": True, "append_images": [PIL.Image.new("RGB", (8, 8), "black")]}
    files = [
        picture("cyan", format="GIF", **frames),
        picture("yellow", format="WEBP", lossless=True),
        picture((0, 0, 0, 0), mode="RGBA"),
        picture(51, (1, 1), mode="L"),
    ]
    _, (added,) = stack.ask(user([image(data) for data in files]))
    assert colours(added) == [[0, 1, 1], [1, 1, 0], [1, 1, 1], [0.2, 0.2, 0.2]]


def test_images_that_nearly_fill_the_context_shorten_the_reply(stack):
    images = [image(picture())] * (CONTEXT // IMAGE_TOKENS - 1)
    reply = stack.ask(user(images), max_tokens=100)[0].json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == CONTEXT


@pytest.mark.parametrize("stream", [False, True])
def test_images_that_overflow_the_context_are_a_bad_request(stack, stream):
    images = [image(picture())] * (CONTEXT // IMAGE_TOKENS)
    response, added = stack.ask(user(images), stream=stream)
    assert (response.status_code, added) == (400, [])
    assert str(CONTEXT) in response.json()["error"]["message"]
    assert response.json()["error"]["code"] == "context_length_exceeded"
