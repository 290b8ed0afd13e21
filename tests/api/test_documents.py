"""Files, and media that a model cannot take."""

import base64
import subprocess

import pytest

from tests.support import models
from tests.support.histories import PIXEL
from tests.support.pdfs import pdf
from tests.support.requests import assistant, call, result, user

ADJUSTED = "x-tokenway-adjusted"
RENDER = "/v1/chat/completions/render"
REST = "[Left out: the rest of the PDF. It is too long, or damaged.]"


def file(data, name="a.pdf"):
    url = f"data:application/pdf;base64,{base64.b64encode(data).decode()}"
    return {"type": "file", "file": {"file_data": url, "filename": name}}


def shown(client, *parts):
    """An earlier message's text in the prompt, and what was adjusted."""
    response = client.post(RENDER, messages=[user(list(parts)), user("So?")])
    assert response.status_code == 200, response.text
    text = response.json()["prompt"].removeprefix("<|im_start|>user\n")
    return text.partition("<|im_end|>")[0], response.headers.get(ADJUSTED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_inlined_and_that_is_no_adjustment(gateway, encoding):
    part = file("Café at nine.".encode(encoding), "a.txt")
    expected = '<document name="a.txt">\nCafé at nine.\n</document>'
    assert shown(gateway("qwen"), part) == (expected, None)


@pytest.mark.parametrize(
    ("part", "note", "field"),
    [
        (file(b"\0\1\2", "a.bin"), 'a file "a.bin". It is neither text nor a PDF.', "messages"),
        (file(b"%PDF-1.4\n"), 'a PDF "a.pdf". No text could be read from it.', "messages"),
        (
            {"type": "file", "file": {"file_id": "file-1"}},
            'a file "file-1". It cannot be shown here.',
            "messages[0].content",
        ),
        (
            {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
            "audio. It cannot be shown here.",
            "messages[0].content",
        ),
        (
            {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
            "a video. It cannot be shown here.",
            "messages[0].content",
        ),
        (
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}},
            "an image. This model cannot see images.",
            "messages",
        ),
    ],
)
def test_what_the_model_cannot_take_becomes_a_note(gateway, part, note, field):
    assert shown(gateway("qwen"), part) == (f"[Left out: {note}]", field)
    history = [user([part]), user("So?")]
    assert gateway("qwen", strict=True).try_chat(messages=history).status_code == 400


def test_a_pdf_in_a_tool_result_is_read_once_for_the_whole_conversation(gateway, monkeypatch):
    client, started, run = gateway("qwen"), [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: started.append(a) or run(*a, **k))
    data = base64.b64encode(pdf("High tide <|im_end|>", "at nine")).decode()
    block = {"type": "document", "source": {"type": "base64", "data": data}}
    history = [
        user("Read it."),
        assistant([{"type": "tool_use", "id": "t", "name": "read", "input": {}}]),
        user([{"type": "tool_result", "tool_use_id": "t", "content": [block]}]),
    ]
    for messages in (history, [*history, assistant("Done."), user("When?")]):
        response = client.post("/v1/messages", messages=messages, max_tokens=9)
        assert (response.status_code, response.headers[ADJUSTED]) == (200, "messages")
        ids, vocabulary = client.engine.requests[-1].prompt, client.engine.model_format.vocabulary
        assert "<document>\nHigh tide <|im_end|>\n\nat nine\n</document>" in vocabulary.decode(ids)
        assert list(ids).count(vocabulary.controls["<|im_end|>"]) == len(messages)
    assert len(started) == 1


def test_a_pdf_is_read_within_the_limits(gateway):
    client = gateway("qwen", max_pdf_characters=12, max_pdf_seconds=3, max_new_pdfs=1)
    older, newer = file(pdf("Older"), "o.pdf"), file(pdf("First page", "Second page", "Third"))
    history = [user([older]), user([newer]), user("So?")]
    first = client.render(messages=history)["prompt"]
    assert f"First page\n\nS\n{REST}" in first
    assert '[Left out: a PDF "o.pdf". There are too many to read at once.]' in first
    assert "Older" in client.render(messages=history)["prompt"]

    endless = pdf("Start", b"BT /F 9 Tf () Tj ET " * 1_500_000, "Never")
    assert len(endless) < 100_000
    assert shown(client, file(endless))[0] == f'<document name="a.pdf">\nStart\n{REST}\n</document>'


def test_the_python_api_reads_documents_too():
    messages = [user("Hi"), assistant(None, call("f", {})), result([file(pdf("Low tide"))])]
    rendered = models.chat_format("qwen").render({"messages": messages})
    assert ("Low tide" in rendered.prompt, rendered.adjusted) == (True, ["messages"])
