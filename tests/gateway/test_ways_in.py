"""HTTP, a batch, `render` and the Python API all take the one way of `gateway/prepare.py`."""

import asyncio
import json
from base64 import b64encode
from random import Random

import pytest

import tokenway
from tests.support import models, vision
from tests.support.gateway import run_batch
from tests.support.histories import History, as_sent
from tests.support.pdfs import pdf
from tests.support.requests import user
from tokenway.cli import inspect
from tokenway.cli.main import parse_arguments
from tokenway.core.threads import SMALL
from tokenway.gateway import prepare

CHAT = "/v1/chat/completions"
ATTACHMENTS = [
    vision.image(vision.picture("red")),
    vision.image(b"damaged"),
    {"type": "file", "file": {"file_data": "data:text/plain,Gate%204."}},
    {"type": "file", "file": {"file_data": "data:application/zip;base64,UEsAAQ=="}},
]


def body_of(seed):
    chance, body = Random(seed), History(seed).chat()
    attached = user(chance.sample(ATTACHMENTS, chance.randrange(3)) or "Go on.")
    body["messages"].insert(chance.randrange(len(body["messages"]) + 1), attached)
    return body | {"max_tokens": 1, "return_token_ids": True}


def over_http(client, body):
    response = client.http.post(CHAT, content=as_sent(body))
    if not response.is_success:
        return response.json()["error"]["message"]
    adjusted = response.headers.get("x-tokenway-adjusted", "")
    return response.json()["prompt_token_ids"], [*filter(None, adjusted.split(","))]


def in_a_batch(client, bodies, folder):
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    lines = ({"custom_id": str(n), "url": CHAT, "body": body} for n, body in enumerate(bodies))
    source.write_bytes(b"\n".join(map(as_sent, lines)))
    run_batch(client.engine, source, target)
    for line in target.read_bytes().splitlines():
        reply = (response := json.loads(line)["response"])["body"]
        if "error" in reply:
            yield reply["error"]["message"]
        else:
            yield reply["prompt_token_ids"], response.get("adjusted", [])


def by_the_api(chat, body):
    try:
        rendered = chat.render(body)
    except tokenway.InvalidRequest as error:
        return error.message
    return rendered.token_ids, rendered.adjusted


def by_the_command(family, body, folder, capfd):
    (file := folder / "request.json").write_bytes(as_sent(body))
    command = parse_arguments(["render", str(models.folder(family)), str(file), "--json"])
    capfd.readouterr()
    try:
        command.run(command)
    except tokenway.InvalidRequest as error:
        return error.message
    output, log = capfd.readouterr()
    adjusted = log.strip().removeprefix("adjusted: ")
    return json.loads(output)["token_ids"], [*filter(None, adjusted.split(", "))]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("family", ["vision", "qwen"])
def test_all_four_give_the_same_ids_and_adjustments(gateway, tmp_path, capfd, monkeypatch, family):
    family = vision.folder() if family == "vision" else family
    client, chat = gateway(family), models.chat_format(family)
    monkeypatch.setattr(inspect, "ModelFormat", lambda _: models.model(family))  # Load it once.
    bodies = list(map(body_of, range(40)))
    invoice = f"data:application/pdf;base64,{b64encode(pdf('Total: 9')).decode()}"
    bodies[0]["messages"].append(user([{"type": "file", "file": {"file_data": invoice}}]))
    # The Python API leaves the context's length to its caller's engine.
    bodies = [body for body in bodies if "context length" not in over_http(client, body)]
    expected = [over_http(client, body) for body in bodies]
    assert list(in_a_batch(client, bodies, tmp_path)) == expected
    assert [by_the_api(chat, body) for body in bodies] == expected
    assert [by_the_command(family, body, tmp_path, capfd) for body in bodies] == expected
    served = [outcome for outcome in expected if not isinstance(outcome, str)]
    assert 10 < sum(bool(adjusted) for _, adjusted in served) <= len(served) < len(bodies)


def test_large_bodies_that_wait_stay_unparsed(gateway, monkeypatch):
    """They are of the size that has one thread."""
    client, parsed, most = gateway("qwen"), set(), []
    validate, prompts = prepare._validate, prepare.Prepared.prompts

    def note_parsed(*arguments):
        request = validate(*arguments)
        parsed.add(id(request.body))
        most.append(len(parsed))
        return request

    def note_done(request, **options):
        try:
            return prompts(request, **options)
        finally:
            parsed.remove(id(request.body))

    async def send_all():
        texts = (f"{number} " + "river " * 3 * SMALL for number in range(8))
        count = "/v1/messages/count_tokens"
        sent = (asyncio.to_thread(client.ok, count, messages=[user(text)]) for text in texts)
        await asyncio.gather(*sent)

    monkeypatch.setattr(prepare, "_validate", note_parsed)
    monkeypatch.setattr(prepare.Prepared, "prompts", note_done)
    asyncio.run(send_all())
    assert most == [1] * 8
