"""Real models with different tokenizers, asked as lm-eval asks."""

import pytest

from tests.support import models
from tests.support.gateway import NAME, serve_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_a_model_scores_its_own_ids_beside_another_model(tmp_path):
    entries = [{"model": models.BASE}, {"model": models.SMOL, "served_model_name": NAME}]
    config = {"engine": "transformers", "models": entries}
    with serve_config(tmp_path / "config.yaml", config) as process:
        client = process.wait().client
        text = {"prompt": "The capital of France is Paris", "add_special_tokens": False}
        assert client.http.post("/tokenize", json=text).status_code == 400
        ids = client.http.post(f"/models/{NAME}/tokenize", json=text).json()["tokens"]
        reply = client.ok(
            f"/models/{NAME}/v1/completions", prompt=ids, echo=True, logprobs=1, max_tokens=0
        )
    scores = reply["choices"][0]["logprobs"]
    assert scores["tokens"][-1] == " Paris"
    assert scores["token_logprobs"][-1] == pytest.approx(-0.756, abs=0.005)  # As when it is alone.
