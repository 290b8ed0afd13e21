"""Embeddings and reranking with real weights on every engine, against sentence-transformers."""

import base64
from contextlib import ExitStack

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.gateway import serve_config, wait_for
from tests.support.models import EMBEDDER, RANKER
from tests.support.vllm import Script, Weights, quick_start, vllm_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ON_VLLM = [
    pytest.param(engine, marks=[pytest.mark.vllm, pytest.mark.weights])
    for engine in ("vllm", "remote")
]
LONG = "The river rose in the night, and by morning the bridge was gone. " * 60
TEXTS = [
    "Hello world",
    "Größe und 東京 🙂",
    "a",
    "Rivers flow to the sea. " * 30,
    " spaces\n\tand tabs ",
]
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "Berlin has 3.5 million people.", "Tea", LONG]


@pytest.fixture(scope="module", params=["transformers", *ON_VLLM])
def client(request, tmp_path_factory):
    engine = request.param
    script = Script() if engine == "transformers" else Weights("float32")
    entries = [
        {"model": model, "served_model_name": name, "engine": engine}
        for model, name in ((EMBEDDER, "embed"), (RANKER, "rank"))
    ]
    entries[0]["engine_args"] = ["--hf-overrides", '{"matryoshka_dimensions": [32]}']
    with ExitStack() as running:
        replicas = []
        for entry in entries if engine == "remote" else ():
            flags = entry.pop("engine_args", ())
            replica = vllm_server(entry["model"], script, *flags, token_route=False)
            replicas.append(running.enter_context(replica))
            if script.is_on_gpu:
                replicas[-1].wait()
            entry |= {"upstream": replicas[-1].client.url, "health_interval": 0.5}
        for replica in replicas:
            replica.wait()
        path = tmp_path_factory.mktemp("pooling") / "config.yaml"
        options = quick_start(script) if engine == "vllm" else {}
        flags = script.flags if engine == "vllm" else ()
        gateway = serve_config(path, {"models": entries}, *flags, **options)
        client = running.enter_context(gateway).wait().client
        client.engine_name = engine
        yield client


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(EMBEDDER)


@pytest.fixture(scope="module")
def ranker():
    return CrossEncoder(RANKER)


def embed(client, input, **fields):
    reply = client.ok("/v1/embeddings", model="embed", input=input, **fields)
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return np.array([item["embedding"] for item in reply["data"]])


def scores(reply):
    return [r["relevance_score"] for r in sorted(reply["results"], key=lambda r: r["index"])]


def test_the_sdk_gets_the_embeddings_of_sentence_transformers(client, embedder):
    reply = client.openai.embeddings.create(model="embed", input=TEXTS)
    vectors = np.array([item.embedding for item in reply.data])
    assert np.abs(vectors - embedder.encode(TEXTS)).max() < 1e-4
    tokens = sum(map(len, embedder.tokenizer(TEXTS)["input_ids"]))
    assert (reply.model, reply.usage.prompt_tokens) == ("embed", tokens)


def test_text_ids_floats_and_base64_all_give_the_same(client, embedder):
    expected, ids = embed(client, TEXTS[0]), embedder.tokenizer(TEXTS[0])["input_ids"]
    assert embed(client, ids) == pytest.approx(expected, abs=1e-6)
    assert embed(client, [ids, ids])[1:] == pytest.approx(expected, abs=1e-6)
    (packed,) = embed(client, TEXTS[0], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed), "<f4") == pytest.approx(expected[0], abs=1e-6)


def test_more_inputs_than_one_batch_keep_their_order(client, embedder):
    texts = [f"Number {'word ' * (n % 7)}{n}" for n in range(150)]
    assert np.abs(embed(client, texts) - embedder.encode(texts)).max() < 1e-4


def test_dimensions_gives_the_first_ones_at_length_one(client, embedder):
    expected = embedder.encode(TEXTS[:2], truncate_dim=32, normalize_embeddings=True)
    assert np.abs(embed(client, TEXTS[:2], dimensions=32) - expected).max() < 1e-4
    assert embed(client, "a", dimensions=384) == pytest.approx(embed(client, "a"), abs=1e-6)
    for size, words in ((385, "384"), (64, "[32]")):
        response = client.post("/v1/embeddings", model="embed", input="a", dimensions=size)
        error = response.json()["error"]
        assert (error["param"], words in error["message"]) == ("dimensions", True)


def test_texts_that_differ_only_beyond_the_models_length_get_no_equal_results(client):
    contracts = [f"{LONG}The buyer pays.", f"{LONG}The seller pays."]
    half = LONG[: len(LONG) // 3]
    for path, body in [
        ("/v1/embeddings", {"model": "embed", "input": contracts}),
        ("/v1/rerank", {"model": "embed", "query": "Who pays?", "documents": contracts}),
        ("/v1/rerank", {"model": "rank", "query": "Who pays?", "documents": contracts}),
        ("/v1/rerank", {"model": "rank", "query": LONG, "documents": ["a"]}),
        ("/v1/rerank", {"model": "rank", "query": half, "documents": [half]}),
    ]:
        response = client.post(path, **body)
        assert response.status_code == 400
        assert response.json()["error"]["code"] == "context_length_exceeded"
    assert client.ok("/v1/rerank", model="rank", query="a", documents=[half])


def test_a_cut_that_is_asked_for_is_that_of_sentence_transformers(client, embedder):
    cut = embed(client, LONG, truncate_prompt_tokens=-1)
    assert np.abs(cut - embedder.encode(LONG)).max() < 1e-4
    asked = client.post("/v1/embeddings", model="embed", input=LONG, truncate_prompt_tokens=20)
    assert "x-tokenway-adjusted" not in asked.headers
    assert asked.json()["usage"]["prompt_tokens"] == 20


def test_a_typed_control_string_is_embedded_as_text(client, embedder):
    assert np.abs(embed(client, "a [SEP] b") - embedder.encode("a [ SEP ] b")).max() < 1e-4


@pytest.mark.parametrize(
    ("query", "documents"), [(QUERY, DOCUMENTS), (LONG, DOCUMENTS), ("[SEP]?", ["[CLS] x", ""])]
)
def test_scores_are_those_of_sentence_transformers(client, ranker, query, documents):
    def as_text(text):
        return text.replace("[", "[ ")

    reply = client.ok("/v1/rerank", model="rank", query=query, documents=documents, truncation=True)
    expected = ranker.predict([(as_text(query), as_text(document)) for document in documents])
    assert scores(reply) == pytest.approx(expected, abs=1e-4)


def test_the_best_documents_come_first(client):
    reply = client.ok("/v1/rerank", model="rank", query=QUERY, documents=DOCUMENTS[:3], top_n=2)
    assert [(r["index"], r["document"]["text"]) for r in reply["results"]] == [
        (1, DOCUMENTS[1]),
        (0, DOCUMENTS[0]),
    ]


def test_an_embedder_ranks_by_similarity(client, embedder):
    reply = client.ok("/v1/rerank", model="embed", query=QUERY, documents=DOCUMENTS[:3])
    expected = embedder.encode(DOCUMENTS[:3]) @ embedder.encode(QUERY)
    assert scores(reply) == pytest.approx(expected, abs=1e-4)


def test_each_model_has_its_own_metrics(client):
    embed(client, "a")
    client.ok("/v1/rerank", model="rank", query="a", documents=["b"])
    for name in ("embed", "rank"):
        assert client.metric(f'tokenway_prompt_tokens_total{{model="{name}"}}')
        if client.engine_name == "vllm":  # Each engine that starts would remove the last one's.
            wait_for(
                lambda name=name: client.metric(f'vllm:prompt_tokens_total{{model_name="{name}"}}')
            )
