"""Other makers' models on official vLLM."""

import pytest

from tests.support.gateway import serve, wait_for
from tests.support.replies import summary
from tests.support.requests import WEATHER, schema_format
from tests.support.vllm import Script, gateway_with_vllm, vllm_server

pytestmark = pytest.mark.vllm


def test_llama_gets_one_bos_and_all_its_stop_ids():
    script = Script()
    with gateway_with_vllm("llama-3.1", script) as gateway:
        script.play({1: "Hi<|eom_id|>more", 2: "Hi"})
        client = gateway.wait().client
        assert client.chat(seed=1)["choices"][0]["message"]["content"] == "Hi"
        for prompt in ("ping", "<|begin_of_text|>ping"):
            client.ok("/v1/completions", prompt=prompt, seed=2)
        prompts = [added["prompt_token_ids"] for added in script.records("add")]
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
