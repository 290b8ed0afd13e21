"""Other makers' models on official vLLM."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from tests.support import models
from tests.support.gateway import NAME, Process, serve, serve_config, wait_for
from tests.support.model_hosts import Hub, bucket
from tests.support.replies import summary
from tests.support.requests import WEATHER, schema_format
from tests.support.vllm import START_METHOD, VLLM, Script, gateway_with_vllm, vllm_server

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def llama():
    script = Script()
    with gateway_with_vllm("llama-3.1", script, start_method="spawn") as gateway:
        yield gateway, script


def test_vllms_own_metrics_count_every_token_and_step(llama):
    gateway, script = llama
    script.play({1: "One two three four five six"})
    client = gateway.wait().client
    usages = [client.chat(seed=1)["usage"], client.chunks(seed=1)[-1]["usage"]]
    prompt, output = (
        sum(usage[f"{kind}_tokens"] for usage in usages) for kind in ("prompt", "completion")
    )
    wait_for(lambda: client.metric("vllm:request_success_total") == 2)
    assert (
        client.metric("vllm:generation_tokens_total")
        == client.metric("vllm:iteration_tokens_total_count")
        == output
    )
    assert client.metric("vllm:inter_token_latency_seconds_count") == output - 2
    assert client.metric("vllm:request_generation_tokens_sum") == output
    assert client.metric("vllm:time_to_first_token_seconds_count") == 2
    assert client.metric("vllm:prefix_cache_queries_total") == prompt
    wait_for(lambda: client.metric("vllm:num_requests_running") == 0)


@pytest.mark.parametrize(
    ("backend", "route"), [("openai", "/v1/completions"), ("openai-chat", "/v1/chat/completions")]
)
def test_vllm_bench_serve_runs_unchanged(llama, tmp_path, backend, route):
    command = [*VLLM, "bench", "serve", "--backend", backend]
    command += ["--base-url", llama[0].wait().client.url, "--endpoint", route, "--model", NAME]
    command += ["--tokenizer", models.folder("llama-3.1"), "--num-prompts", "8", "--ignore-eos"]
    command += ["--random-input-len", "32", "--random-output-len", "16"]
    command += ["--save-result", "--result-filename", tmp_path / "result.json"]
    with Process(command, 0, preloaded=True) as bench:
        assert bench.popen.wait(200) == 0, bench.log
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (8, 8 * 16)


def test_llama_gets_one_bos_and_all_its_stop_ids_and_stops_cleanly(llama):
    gateway, script = llama
    script.play({2: "Hi<|eom_id|>more"})
    client = gateway.wait().client
    assert client.chat(seed=2)["choices"][0]["message"]["content"] == "Hi"
    for prompt in ("ping", "<|begin_of_text|>ping"):
        client.ok("/v1/completions", prompt=prompt, seed=2)
    prompts = [added["prompt_token_ids"] for added in script.added(2)]
    assert [(ids[0], ids.count(128000)) for ids in prompts] == [(128000, 1)] * 3
    gateway.popen.terminate()
    assert gateway.popen.wait(60) == 0


def test_harmony_is_bound_from_its_final_channel():
    script = Script()
    analysis = "<|channel|>analysis<|message|>not JSON<|end|><|start|>assistant<|channel|>"
    script.play(
        {
            1: analysis + 'final<|message|>{"n": 1}',
            2: analysis + "final<|message|>One",
            3: analysis + "commentary to=functions.get_weather <|constrain|>json"
            '<|message|>{"city": "Paris"}<|call|>',
        }
    )
    with gateway_with_vllm("gpt-oss", script) as gateway:
        client, wanted = gateway.wait().client, schema_format({"type": "object"})
        (choice,) = summary(client.chat(seed=1, **wanted))["choices"]
        assert (choice["reasoning"], choice["content"]) == ("not JSON", '{"n": 1}')
        assert client.try_chat(seed=2, **wanted).status_code == 500
        (choice,) = summary(client.chat(seed=3, tools=[WEATHER], tool_choice="required"))["choices"]
        assert choice["calls"] == [("get_weather", '{"city": "Paris"}')]


def test_a_bucket_and_a_cached_model_that_the_hub_denies_are_served(tmp_path):
    needed = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    files = {name: Path(hf_hub_download(models.SMOL, name)).read_bytes() for name in needed}
    script, hub = Script(), Hub()
    script.play({1: "Hello."})
    hub.repositories["org/gated"] = files
    objects = {f"chat/{name}": body for name, body in files.items()}
    names = ["s3://models/chat", "org/gated"]
    with hub.serving(tmp_path) as to_hub, bucket(objects, set()) as to_bucket:
        snapshot_download("org/gated", endpoint=to_hub["HF_ENDPOINT"], cache_dir=tmp_path)
        hub.denial = (401, "GatedRepo")
        variables = script.environment | to_hub | to_bucket
        variables |= {"VLLM_ASSETS_CACHE": str(tmp_path), START_METHOD: "fork"}
        config = {"models": [{"model": name, "engine": "vllm"} for name in names]}
        # Not preloaded, since the hub's client reads its variables as it is imported.
        with serve_config(tmp_path / "config.yaml", config, environment=variables) as gateway:
            for name in names:
                reply = gateway.wait().client.chat(model=name, seed=1)
                assert reply["choices"][0]["message"]["content"] == "Hello."


def test_a_stock_replica_is_refused_for_its_missing_flag_or_its_vocabulary():
    with vllm_server("deepseek-v3.2", Script(), rust=True, token_route=False) as replica:
        for model, cause in (
            ("deepseek-v3.2", "--enable-scale-out"),
            ("deepseek-r1", "another vocabulary"),
        ):
            with serve(model, "--upstream", replica.wait().client.url) as gateway:
                client = gateway.wait("/live").client
                wait_for(lambda client=client, cause=cause: cause in client.try_chat().text)
                assert cause in gateway.log
