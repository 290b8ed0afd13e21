import pytest

from tests.support import models
from tests.support.gateway import serve
from tests.support.requests import WEATHER, system, user

BOS, EOS = models.FAMILIES["llama"][:2]
TEXTS = ["Hello, world", "  two  spaces\n\n\t", "größe 鱻 🦉", f"a{EOS}b", ""]


@pytest.fixture(scope="module")
def without_engine():
    with serve("llama", "--engine", "none") as process:
        yield process.wait().client


@pytest.fixture(params=["scripted", "none"])
def client(request, gateway):
    return (
        gateway("llama")
        if request.param == "scripted"
        else request.getfixturevalue("without_engine")
    )


def ids(text):
    return models.encode("llama", text)


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_goes_to_ids_and_back(client, text):
    """As lm-eval asks: with no model named."""
    reply = client.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()
    assert reply == {
        "tokens": ids(text),
        "count": len(ids(text)),
        "max_model_len": 32768,
        "token_strs": None,
    }
    back = client.http.post("/detokenize", json={"tokens": reply["tokens"]})
    assert back.json() == {"prompt": text}


@pytest.mark.parametrize("written", [0, 1, 2])
def test_a_text_gets_exactly_one_bos(client, written):
    assert client.ok("/tokenize", prompt=BOS * written + "ping")["tokens"] == ids(BOS + "ping")


def test_token_strings_are_the_vocabularys_own(client):
    reply = client.ok("/tokenize", prompt="One two", return_token_strs=True)
    assert reply["token_strs"] == [BOS, "One", "Ġtwo"]


def test_messages_get_the_ids_that_a_chat_request_sends(client, gateway):
    body = {"messages": [system("Be brief."), user("Hi")], "tools": [WEATHER]}
    scripted = gateway("llama")
    usage = scripted.chat(**body)["usage"]
    reply = client.ok("/tokenize", **body)
    assert reply["tokens"] == scripted.engine.requests[0].prompt.tolist()
    assert reply["count"] == usage["prompt_tokens"]


def test_markers_in_messages_stay_text(client):
    (eos,) = ids(EOS)
    typed, plain = (client.ok("/tokenize", messages=[user(t)])["tokens"] for t in (EOS, "a"))
    assert typed.count(eos) == plain.count(eos) > 0


def test_the_assistants_opener_can_be_left_out(client):
    tokens = client.ok("/tokenize", messages=[user("Hi")], add_generation_prompt=False)["tokens"]
    assert client.ok("/detokenize", tokens=tokens)["prompt"].endswith(f"Hi{EOS}")


@pytest.mark.parametrize("body", [{"prompt": " la" * 100}, {"messages": [user(" la" * 100)]}])
def test_what_does_not_fit_is_counted_whole(gateway, body):
    reply = gateway("qwen", max_model_len=32, truncation="middle").ok("/tokenize", **body)
    assert reply["count"] >= 100
    assert reply["max_model_len"] == 32


def test_half_a_character_becomes_the_replacement_character(client):
    assert client.ok("/detokenize", tokens=ids("a🦉")[:-1])["prompt"] == "a\ufffd"


def test_tokenizer_info_has_what_lm_eval_reads(client):
    info = client.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], info["pad_token"]) == (BOS, EOS, None)
    assert info["chat_template"] == models.template("llama")
    assert (info["add_bos_token"], info["model_max_length"]) == (True, 32768)


def test_tokenizer_info_has_nulls_for_what_a_model_lacks(gateway):
    qwen, v32 = (gateway(name).http.get("/tokenizer_info").json() for name in ("qwen", "v32"))
    assert (qwen["bos_token"], qwen["add_bos_token"]) == (None, False)
    assert v32["chat_template"] is None


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": ["a"]}, 400, "prompt"),
        ("/tokenize", {"messages": []}, 400, "messages"),
        ("/tokenize", {"messages": [user("a")], "chat_template": "x"}, 400, "chat_template"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/detokenize", {}, 400, "tokens"),
        ("/detokenize", {"tokens": [7, -1]}, 400, "tokens[1]"),
        ("/detokenize", {"tokens": ["7"]}, 400, "tokens[0]"),
        ("/detokenize", {"tokens": [2**70]}, 400, "tokens"),
        ("/detokenize", {"tokens": [7], "model": "other"}, 404, "model"),
    ],
)
def test_bad_input_is_refused_by_name(client, path, body, status, param):
    response = client.post(path, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_completions_are_unavailable_without_an_engine(without_engine):
    response = without_engine.post("/v1/completions", prompt="a")
    assert response.status_code == 503
    assert "--engine none" in response.text
