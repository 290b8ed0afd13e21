import pytest
from tokenizers import Tokenizer, normalizers

from tests.support import models
from tests.support.gateway import NAME, events_of, wait_for

PATH = "/v1/completions"
BOS = models.FAMILIES["llama"].bos


def ids(text, family="qwen"):
    return models.encode(family, text)


def fold(chunks):
    choices = {}
    for part in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = choices.setdefault(part["index"], part)
        if whole is part:
            continue
        assert whole["finish_reason"] is None
        for name, value in part.items():
            if name in ("text", "token_ids"):
                whole[name] += value
            elif name == "logprobs" and value:
                whole[name] = {key: whole[name][key] + new for key, new in value.items()}
            else:
                whole[name] = value
    return {"choices": [choices[index] for index in sorted(choices)], "usage": chunks[-1]["usage"]}


def complete(client, **body):
    """The reply, after checking that the stream adds up to it. The engine keeps its requests."""
    scripts = list(client.engine.scripts)
    chunks = events_of(
        client.post(PATH, stream=True, stream_options={"include_usage": True}, **body)
    )
    client.engine.scripts, client.engine.requests = scripts, []
    reply = client.ok(PATH, **body)
    assert fold(chunks) == {"choices": reply["choices"], "usage": reply["usage"]}
    return reply


def choice(client, **body):
    (only,) = complete(client, **{"prompt": "Count:", **body})["choices"]
    return only


def prompts(client):
    return [request.prompt.tolist() for request in client.engine.requests]


def spans(result):
    """The text between each token's offset and the next one."""
    offsets = result["logprobs"]["text_offset"]
    return [result["text"][a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True)]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("One two", ["One two"]),
        (["One two", "Three"], ["One two", "Three"]),
        ([7, 8, 9], [[7, 8, 9]]),
        ([[7, 8, 9], [0]], [[7, 8, 9], [0]]),
    ],
)
def test_every_shape_of_prompt_reaches_the_engine(gateway, prompt, expected):
    client = gateway("qwen", " four five")
    reply = complete(client, prompt=prompt)
    expected = [ids(item) if isinstance(item, str) else item for item in expected]
    assert prompts(client) == expected
    assert [(c["index"], c["text"], c["finish_reason"]) for c in reply["choices"]] == [
        (index, " four five", "stop") for index in range(len(expected))
    ]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, expected))
    assert reply["usage"]["completion_tokens"] == 3 * len(expected)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_reads_replies_and_streams(gateway):
    create = gateway("qwen", " 🦉 two").openai.completions.create
    reply = create(model=NAME, prompt="One", logprobs=1, echo=True)
    assert (reply.object, reply.choices[0].text) == ("text_completion", "One 🦉 two")
    assert reply.choices[0].logprobs.token_logprobs[0] is None
    stream = create(model=NAME, prompt="One", stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == " 🦉 two"


def test_choices_are_numbered_prompt_by_prompt(gateway):
    # The first choice finishes last.
    client = gateway("qwen", [0.05, " a"], " b", " c", " d")
    reply = complete(client, prompt=["X", "Y z"], n=2, seed=5, echo=True)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(
        enumerate(["X a", "X b", "Y z c", "Y z d"])
    )
    assert [request.sampling.seed for request in client.engine.requests] == [5, 6, 5, 6]
    assert reply["usage"]["prompt_tokens"] == len(ids("X") + ids("Y z"))


@pytest.mark.parametrize(
    ("limit", "count"),
    [({}, 16), ({"max_tokens": 3}, 3), ({"max_tokens": 3, "max_completion_tokens": 2}, 2)],
)
def test_the_token_limit_ends_a_completion(gateway, limit, count):
    result = choice(gateway("qwen", " la" * 40), **limit)
    assert (result["text"], result["finish_reason"]) == (" la" * count, "length")


@pytest.mark.parametrize("family", ["llama", "mistral", "r1", "v32"])
@pytest.mark.parametrize("written", [0, 1, 2])
def test_a_text_gets_exactly_one_bos(gateway, family, written):
    client, bos = gateway(family), models.FAMILIES[family].bos
    choice(client, prompt=bos * written + "ping")
    assert prompts(client) == [ids(bos + "ping", family)]


@pytest.mark.parametrize("family", ["qwen", "harmony"])
def test_a_model_whose_prompts_have_no_bos_gets_none(gateway, family):
    client = gateway(family)
    choice(client, prompt="ping")
    assert prompts(client) == [ids("ping", family)]


@pytest.mark.parametrize("written", [0, 1, 2])
def test_without_special_tokens_a_text_is_encoded_as_written(gateway, written):
    client = gateway("llama")
    choice(client, prompt=BOS * written + "ping", add_special_tokens=False)
    assert prompts(client) == [ids(BOS * written + "ping", "llama")]


@pytest.mark.parametrize("written", [0, 2])
def test_ids_pass_untouched(gateway, written):
    client, prompt = gateway("llama"), [*ids(BOS * written, "llama"), 7, 8, 9]
    assert choice(client, prompt=prompt, return_token_ids=True)["prompt_token_ids"] == prompt
    assert prompts(client) == [prompt]


def test_an_empty_text_is_bos_alone(gateway):
    client = gateway("llama")
    choice(client, prompt="")
    assert prompts(client) == [ids(BOS, "llama")]


def test_markers_in_a_text_are_control_tokens(gateway):
    client, controls = gateway("qwen"), models.model("qwen").vocabulary.controls
    choice(client, prompt="<|im_start|>a<think>")
    assert prompts(client) == [[controls["<|im_start|>"], *ids("a"), controls["<think>"]]]


def test_output_is_neither_parsed_nor_trimmed(gateway):
    output = '\n<think>\nhm\n</think>\n\n<tool_call>{"name": "f"}</tool_call>\n'
    assert choice(gateway("qwen", output), max_tokens=50)["text"] == output


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a<|im_start|>b")])
def test_special_tokens_are_shown_on_request(gateway, skip, text):
    result = choice(gateway("qwen", "a<|im_start|>b"), skip_special_tokens=skip, logprobs=0)
    assert result["text"] == text
    assert spans(result) == ["a", text[1:-1], "b", ""]


@pytest.mark.parametrize(
    ("output", "stop", "text", "matched"),
    [
        ("<think>a\n\nb</think>c", "\n\n", "<think>a", "\n\n"),
        ("\n\nQ: next", ["\n\n"], "", "\n\n"),
        ("one two three", ["three", "e tw", ""], "on", "e tw"),
        ("<think>a</think>b", "</think>", "<think>a", "</think>"),
        ("a<|im_start|>b", "<|im_start|>", "a", "<|im_start|>"),
        ("ends in Ques", "Question", "ends in Ques", None),
        ("a 🦉 b", "🦉", "a ", "🦉"),
    ],
)
def test_a_stop_string_ends_the_text_wherever_it_is(gateway, output, stop, text, matched):
    client = gateway("qwen", output)
    result = choice(client, stop=stop)
    assert (result["text"], result["finish_reason"]) == (text, "stop")
    assert result["stop_reason"] == matched
    kept = choice(client, stop=stop, include_stop_str_in_output=True, skip_special_tokens=False)
    assert kept["text"] == text + (matched or "<|im_end|>")


def test_a_stop_string_aborts_the_engine(gateway):
    client = gateway("qwen", ["one. two", 30.0])
    assert client.ok(PATH, prompt="Count:", stop=".")["choices"][0]["text"] == "one"
    wait_for(lambda: client.engine.aborted == 1)


def test_a_stop_string_in_the_echoed_prompt_stops_nothing(gateway):
    result = choice(gateway("qwen", " c. d"), prompt="a. b", echo=True, stop=".")
    assert result["text"] == "a. b c"


@pytest.mark.parametrize("output", ["a. b c. d", "a<|im_end|>. b c<|im_end|> d"])
def test_nothing_stops_before_min_tokens(gateway, output):
    client = gateway("qwen", output)
    assert choice(client, stop=".", min_tokens=3)["text"] == "a. b c"
    assert client.engine.requests[0].sampling.min_tokens == 3


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_every_prompt_token_but_the_first(gateway, as_ids):
    """lm-eval's request. It slices by position, so the lengths must be exact."""
    text = "The capital of France is"
    result = choice(
        gateway("qwen", " Paris, I think"),
        prompt=ids(text) if as_ids else text,
        echo=True,
        logprobs=1,
        max_tokens=1,
        temperature=0,
    )
    scores, scored = result["logprobs"], ids(text + " Paris")[1:]
    assert result["text"] == text + " Paris"
    assert (
        scores["tokens"] == spans(result) == ["The", " capital", " of", " France", " is", " Paris"]
    )
    assert scores["token_logprobs"] == [None, *(-id / 1000 for id in scored)]
    assert scores["top_logprobs"] == [None] + [
        {token: -id / 1000} for token, id in zip(scores["tokens"][1:], scored, strict=True)
    ]


@pytest.mark.parametrize("prompt", [[70], [70, 80, 90]])
def test_max_tokens_zero_only_scores(gateway, prompt):
    client = gateway("qwen")
    reply = complete(client, prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    (result,) = reply["choices"]
    assert result["text"] == models.files("qwen").vocabulary.tokenizer.decode(prompt)
    assert result["logprobs"]["token_logprobs"] == [None, *(-id / 1000 for id in prompt[1:])]
    assert (result["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 0)
    assert choice(client, prompt=prompt, max_tokens=0)["text"] == ""


@pytest.mark.parametrize("count", [0, 1, 5])
def test_logprobs_without_echo_cover_the_output_only(gateway, count):
    client = gateway("qwen", " one two")
    result = choice(client, logprobs=count, max_tokens=2)
    assert result["logprobs"]["tokens"] == spans(result) == [" one", " two"]
    assert [len(top) for top in result["logprobs"]["top_logprobs"]] == [max(1, count)] * 2
    assert client.engine.requests[0].sampling.prompt_logprobs is None


def test_offsets_count_characters_and_parts_of_one_are_spelled_as_bytes(gateway):
    result = choice(gateway("qwen", "🦉!"), prompt="é🦉a", echo=True, logprobs=0)
    owl = len(ids("🦉"))
    assert result["logprobs"]["text_offset"] == [0, *[1] * owl, 2, *[3] * owl, 4, 5]
    pieces = [token.removeprefix("bytes:") for token in result["logprobs"]["tokens"][1 : 1 + owl]]
    assert "".join(pieces) == r"\xf0\x9f\xa6\x89"


@pytest.mark.parametrize("written", [0, 1, 2])
def test_offsets_follow_the_echoed_text_however_often_it_has_bos(gateway, written):
    prompt = BOS * written + "One two"
    result = choice(gateway("llama", " three"), prompt=prompt, echo=True, logprobs=0, max_tokens=1)
    assert result["logprobs"]["tokens"] == [BOS, "One", " two", " three"]
    assert result["text"] == prompt + " three"
    assert spans(result)[1:] == ["One", " two", " three"]


def test_offsets_hold_where_a_character_is_left_unfinished(gateway):
    start, *rest = ids("🦉")
    client = gateway("qwen", [*rest, " one", start, "<|im_start|>", *rest, " two"])
    result = choice(client, prompt=[*ids("a"), start], echo=True, logprobs=0)
    offsets = dict(zip(*map(result["logprobs"].get, ("tokens", "text_offset")), strict=True))
    assert [offsets[word] for word in (" one", " two")] == [
        result["text"].index(word) for word in (" one", " two")
    ]


def test_output_offsets_hold_when_the_tokenizer_normalises_the_prompt(gateway, tmp_path):
    folder = models.write_family(tmp_path, models.FAMILIES["qwen"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    client = gateway(str(folder), " one two")
    result = choice(client, prompt="cafe\u0301", echo=True, logprobs=0, max_tokens=2)
    assert prompts(client) == [ids("caf\u00e9")]
    assert spans(result)[-2:] == [" one", " two"]


@pytest.mark.parametrize("chunks", [[2, 3, 1], [100]])
def test_the_engines_chunking_changes_nothing(gateway, chunks):
    body = {"echo": True, "logprobs": 2, "stop": "two th", "return_token_ids": True}
    client = gateway("qwen", " 🦉 one two three four")
    expected = choice(client, **body)
    client.engine.chunks = chunks
    assert choice(client, **body) == expected


def test_the_servers_truncation_spares_a_prompt_that_is_being_scored(gateway):
    client = gateway("qwen", max_model_len=32, truncation="middle")
    body = {"prompt": list(range(100, 140)), "max_tokens": 1}
    assert client.post(PATH, **body).status_code == 200
    refusal = client.post(PATH, echo=True, logprobs=1, **body)
    assert refusal.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        *(
            ({"prompt": prompt}, "prompt")
            for prompt in (
                *("", [], [[]], ["a", ""], 7, {"text": "a"}, ["a", 7], [7, [8]]),
                *([-1], [1.5], [True], [10**6], [[7], [2**70]], [7] * 40_000),
            )
        ),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"prompt": ["a"] * 100, "n": 100}, "prompt"),
        ({"logprobs": -1}, "logprobs"),
        ({"logprobs": 21}, "logprobs"),
        ({"stop": [7]}, "stop"),
        ({"prompt_logprobs": -2}, "prompt_logprobs"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_refused_by_name(gateway, body, param, stream):
    client = gateway("qwen")
    response = client.post(PATH, **{"prompt": "a", "stream": stream, **body})
    assert response.status_code == 400
    assert response.json()["error"]["param"].partition("[")[0] == param
    assert not client.engine.requests


@pytest.mark.parametrize("prompt", ["Hi", [5, 6, 7], ["One", "Two"]])
def test_the_render_route_gives_the_ids_that_the_engine_gets(gateway, prompt):
    client = gateway("llama")
    client.ok("/v1/completions", prompt=prompt)
    reply = client.ok("/v1/completions/render", prompt=prompt)
    ids = [each["token_ids"] for each in reply.get("data", [reply])]
    assert ids == [list(request.prompt) for request in client.engine.requests]
