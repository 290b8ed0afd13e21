import base64
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from tests.support import models, vision
from tests.support.gateway import free_port
from tests.support.requests import assistant, call, result, system, user
from tests.support.vision import PLACEHOLDER, data_url, image, picture, text
from tokenway.pipeline import images

RED, BLUE = picture("red"), picture("blue")
FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
LIMITS = {"max_images": 2, "max_image_bytes": 1000, "max_image_pixels": 100}


@pytest.fixture
def client(gateway):
    return gateway(vision.folder())


@pytest.fixture
def fetching(gateway):
    return gateway(vision.folder(), allowed_image_host=["127.0.0.1"], **LIMITS)


@pytest.fixture
def site():
    """A web server of our own, which notes the paths that it is asked for."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            status, body = {
                "/red": (200, RED),
                "/page": (200, b"<html></html>"),
                "/moved": (302, b""),
                "/endless": (200, RED + bytes(2000)),
                "/stalled": (200, b""),
            }.get(self.path, (404, b""))
            self.send_response(status)
            self.send_header("Location", "/red")
            self.end_headers()
            self.wfile.write(body)
            if self.path in ("/endless", "/stalled"):
                over.wait(60)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        over.set()
        server.shutdown()


def show(client, *sources):
    return client.try_chat(messages=[user([image(source) for source in sources])])


def showing(*sources):
    urls = (
        s if isinstance(s, str) else f"data:;base64,{base64.b64encode(s).decode()}" for s in sources
    )
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": parts}


def seen(client, *messages):
    """The images that reach the engine, and the notes in place of others."""
    response = client.try_chat(messages=messages)
    assert response.headers.get("x-tokenway-adjusted") == "messages", response.text
    request = client.engine.requests[-1]
    prompt = client.engine.model_format.vocabulary.decode(request.prompt)
    return len(request.images), prompt.count("[Left out: an image.")


def refusal(client, *sources):
    client.engine.play()
    response = show(client, *sources)
    assert response.status_code == 400, response.text
    assert not client.engine.requests
    return response.json()["error"]["message"]


def received(client):
    """The last request's prompt as text, and its images' URLs."""
    request = client.engine.requests[-1]
    prompt = models.model(vision.folder()).vocabulary.decode(request.prompt)
    return prompt, [image.url for image in request.images]


def test_each_image_has_a_placeholder_where_it_stood(client):
    first, second = user([text("a"), image(RED), text("b")]), user([image(BLUE), text("c")])
    client.chat(messages=[first, assistant("Red."), second])
    assert received(client) == (
        "<|im_start|>user\na<image>b<|im_end|>\n<|im_start|>assistant\nRed.<|im_end|>\n"
        "<|im_start|>user\n<image>c<|im_end|>\n<|im_start|>assistant\n",
        [data_url(RED), data_url(BLUE)],
    )


@pytest.mark.parametrize("typed", [[PLACEHOLDER], ["<ima", "ge>"]])
def test_a_typed_placeholder_stays_text(client, typed):
    client.chat(messages=[user([*map(text, typed), image(RED)])])
    (placeholder,) = models.encode(vision.folder(), PLACEHOLDER)
    assert client.engine.requests[0].prompt.count(placeholder) == 1
    assert "\n<image><image><|im_end|>" in received(client)[0]


def test_images_follow_their_results_when_those_are_put_in_order(client):
    calls = assistant(None, call("look", {}, "first"), call("look", {}, "second"))
    results = [
        result([text("blue"), image(BLUE)], "second"),
        result([text("red"), image(RED)], "first"),
    ]
    client.chat(messages=[user("Look."), calls, *results])
    prompt, urls = received(client)
    assert prompt.index("red<image>") < prompt.index("blue<image>")
    assert urls == [data_url(RED), data_url(BLUE)]


def test_images_come_through_the_responses_api(client):
    content = [
        {"type": "input_text", "text": "a"},
        {"type": "input_image", "image_url": data_url(RED), "detail": "auto"},
    ]
    client.ok("/v1/responses", input=[user(content)])
    prompt, urls = received(client)
    assert ("\na<image><|im_end|>" in prompt, urls) == (True, [data_url(RED)])


def test_images_come_through_the_messages_api(fetching, site):
    inline = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(BLUE).decode()}
    linked = {"type": "url", "url": f"{site.url}/red"}
    content = [{"type": "image", "source": inline}, text("a"), {"type": "image", "source": linked}]
    fetching.ok("/v1/messages", messages=[user(content)], max_tokens=5)
    prompt, urls = received(fetching)
    assert "\n<image>a<image><|im_end|>" in prompt
    assert urls == [data_url(BLUE), data_url(RED)]


@pytest.mark.parametrize("format", FORMATS)
def test_the_file_decides_its_type_whatever_the_url_claims(client, format):
    data = picture(format=format)
    assert show(client, data_url(data, "image/bmp")).status_code == 200
    assert received(client)[1] == [data_url(data, f"image/{format.lower()}")]


@pytest.mark.parametrize(
    "spell",
    [
        lambda data: "DATA:image/png;BASE64," + base64.encodebytes(data).decode(),
        lambda data: data_url(data).rstrip("="),
        lambda data: " data:image/png; base64 ," + quote(base64.b64encode(data), safe=""),
        lambda data: "data:image/png," + quote(data),
    ],
    ids=["lines", "unpadded", "escaped", "plain"],
)
def test_a_data_url_may_have_any_of_its_standard_forms(client, spell):
    data = RED + bytes((1 - len(RED)) % 3)  # Its base64 has padding.
    assert show(client, spell(data)).status_code == 200
    assert received(client)[1] == [data_url(data)]


@pytest.mark.parametrize(
    ("flag", "most", "too_much"),
    [
        ("--max-images", [RED] * 2, [RED] * 3),
        ("--max-image-bytes", [RED.ljust(1000)], [RED.ljust(1001)]),
        ("--max-image-pixels", [picture(size=(10, 10))], [picture(size=(101, 1))]),
    ],
    ids=["count", "bytes", "pixels"],
)
def test_each_limit_is_exact_and_names_its_flag(gateway, flag, most, too_much):
    client = gateway(vision.folder(), **LIMITS)
    assert show(client, *most).status_code == 200
    assert f"({flag})" in refusal(client, *too_much)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [7000, 10_000, 60_000])
def test_a_small_file_that_claims_a_huge_picture_is_refused_unread(client, side):
    gif = picture(format="GIF")
    assert "--max-image-pixels" in refusal(
        client, gif[:6] + side.to_bytes(2, "little") * 2 + gif[10:]
    )


@pytest.mark.parametrize(
    "url", ["data:", "data:image/png;base64,abcde", "data:image/png;base64,a!b=", "data:;base64,é"]
)
def test_a_data_url_that_is_not_base64_is_refused(client, url):
    assert "base64" in refusal(client, url)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<svg/>",
        picture(format="BMP"),
        picture(format="TIFF"),
        picture(exif=b"Exif\0\0not a directory"),
        *(data[: len(data) * 2 // 3] for data in (picture(format=name) for name in FORMATS)),
    ],
    ids=["empty", "svg", "bmp", "tiff", "bad-exif", *(f"cut-{name}" for name in FORMATS)],
)
def test_a_damaged_or_unknown_file_is_refused(client, data):
    assert "damaged" in refusal(client, data)


@pytest.mark.parametrize("format", FORMATS)
def test_no_damage_is_a_server_error(gateway, format):
    client, chance = gateway(vision.folder(), **LIMITS), random.Random(0)
    statuses = set()
    for _ in range(60):
        data = bytearray(picture(format=format))
        data[chance.randrange(len(data))] = chance.randrange(256)
        statuses.add(show(client, bytes(data)).status_code)
    assert statuses == {200, 400}


def test_an_error_names_the_message_with_the_image(client):
    response = client.try_chat(messages=[system("a"), user([image(RED)]), user([image(b"x")])])
    assert response.json()["error"]["param"] == "messages[2].content"


def test_nothing_is_fetched_by_default(client, site):
    assert "--allowed-image-host" in refusal(client, f"{site.url}/red")
    assert site.asked == []


def test_an_allowed_host_is_fetched_once_and_the_engine_gets_the_bytes(fetching, site):
    fetching.chat(messages=[user([image(f"{site.url}/red")])], n=2)
    assert received(fetching)[1] == [data_url(RED)]
    assert site.asked == ["/red"]


def test_a_host_is_allowed_by_name_not_by_address(gateway, site):
    client = gateway(vision.folder(), allowed_image_host=["LocalHost"])
    port = site.server_port
    for host in ("127.0.0.1", "localhost@127.0.0.1"):
        assert "--allowed-image-host" in refusal(client, f"http://{host}:{port}/red")
    assert site.asked == []
    assert show(client, f"http://LOCALHOST:{port}/red").status_code == 200


def test_only_http_urls_are_fetched(fetching, site, tmp_path):
    (file := tmp_path / "red.png").write_bytes(RED)
    other_scheme = f"ws://127.0.0.1:{site.server_port}/red"
    for url in (str(file), file.as_uri(), f"file://127.0.0.1{file}", other_scheme, ""):
        assert "does not fetch" in refusal(fetching, url)
    assert site.asked == []


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/moved", "status 302"),
        ("/missing", "status 404"),
        ("/page", "damaged"),
        ("/endless", "--max-image-bytes"),
    ],
)
def test_a_fetch_that_gives_no_image_is_refused_and_goes_no_further(fetching, site, path, reason):
    assert reason in refusal(fetching, site.url + path)
    assert site.asked == [path]


def test_a_host_that_stalls_or_is_down_is_the_requests_fault(fetching, site, monkeypatch):
    monkeypatch.setattr(images, "_FETCH_SECONDS", 0.2)
    for url in (f"{site.url}/stalled", f"http://127.0.0.1:{free_port()}/", "http://127.0.0.1:x/"):
        assert "cannot be fetched" in refusal(fetching, url)


@pytest.mark.parametrize("family", ["qwen", "v32", "harmony"])
def test_a_text_only_model_gets_notes_and_nothing_is_fetched(gateway, site, family):
    client = gateway(family, allowed_image_host=["127.0.0.1"])
    assert seen(client, showing(RED, f"{site.url}/red"), user("So?")) == (0, 2)
    assert site.asked == []


def test_a_text_only_engine_gets_a_note(client, monkeypatch):
    monkeypatch.setattr(client.engine, "takes_images", False)
    assert seen(client, showing(RED), user("So?")) == (0, 1)


def test_a_bad_image_that_is_in_the_history_becomes_a_note(client):
    bad = showing("data:image/png;base64,AAAA", "http://127.0.0.1:9/not-allowed", RED)
    assert seen(client, bad, {"role": "assistant", "content": "Hm."}, showing(RED)) == (2, 2)
    assert seen(client, bad | {"role": "tool", "tool_call_id": "a"})[1] == 2


def test_the_oldest_images_over_the_limit_become_notes(gateway):
    client = gateway(vision.folder(), max_images=2)
    assert seen(client, *[showing(RED)] * 5) == (2, 3)


def test_the_pixels_of_a_whole_request_are_limited(gateway):
    client, square = gateway(vision.folder(), max_request_pixels=250), image(picture(size=(10, 10)))
    assert client.try_chat(messages=[user([square] * 2)]).status_code == 200
    for fields in ({"messages": [user([square] * 3)]}, {"messages": [user([square])], "n": 3}):
        assert "--max-request-pixels" in client.try_chat(**fields).text
