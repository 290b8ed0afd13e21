"""What a trainer needs of real vLLM: behind the gateway with either frontend, and in process."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import models
from tests.support.checkpoints import checkpoint, model_with_weights
from tests.support.gateway import NAME, events_of, free_port, in_thread, wait_for
from tests.support.replica import experts_for, unpacked
from tests.support.requests import schema_format, user
from tests.support.vllm import Script, adapter_folder, gateway_with_vllm, vllm_server

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

FAMILY = "deepseek-v3.2"
TEXT = "One, two, three, four, five. STOP six, seven, eight, nine, ten. " * 20
NUMBERS = f'{{"numbers": {list(range(120))}}}'
FLAGS = [
    *("--return-sampling-mask", "--logprobs-mode", "processed_logprobs"),
    *("--enable-return-routed-experts", "--enable-lora", "--max-model-len", 4096),
    *("--weight-transfer-config", '{"backend": "nccl"}'),
]
QUICK_CHECKS = ["--health-interval", 0.3, "--health-timeout", 3]
ASK = {"top_k": 20, "return_token_ids": True}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = model_with_weights(FAMILY, tmp_path_factory.mktemp("training") / "model")
    config = json.loads((file := Path(model, "config.json")).read_text())
    del config["quantization_config"]  # TRL sends no weights to a quantised engine.
    file.unlink()
    file.write_text(json.dumps(config))
    script = Script()
    script.play({1: TEXT, 2: NUMBERS}, resume=True, steps_per_second=100)
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    variables["VLLM_RUNTIME_LORA_ALLOWED_PATH_PREFIXES"] = str(models.scratch())  # For Rust.
    with ExitStack() as stack:
        local = stack.enter_context(
            gateway_with_vllm(model, script, "--engine-control", *QUICK_CHECKS, *FLAGS)
        )
        python, rust = (
            stack.enter_context(
                vllm_server(model, script, *FLAGS, rust=rust, environment=variables)
            )
            for rust in (False, True)
        )

        def gateway(*replicas):
            urls = [replica.wait().client.url for replica in replicas]
            options = {"upstream": urls, "engine_control": True, "health_interval": 0.3}
            client = stack.enter_context(in_thread(FAMILY, model=model, **options))
            wait_for(lambda: client.status("/health") == 200, 30)
            return client

        clients = {"Python": gateway(python), "Rust": gateway(rust), "both": gateway(python, rust)}
        yield clients | {"in process": local.wait().client, "vLLM": python.client}, script


@pytest.fixture(params=["in process", "Python", "Rust"])
def client(request, servers):
    return servers[0][request.param]


def started(script, seed, threads, work):
    before = len(script.added(seed))
    running = threads.submit(work)
    wait_for(lambda: len(script.added(seed)) > before)
    return running


def test_an_answer_under_a_grammar_goes_on_across_new_weights(client, tmp_path):
    client.ok("/update_weight_version", new_version="old")
    wanted = schema_format({"type": "object", "properties": {"numbers": {"type": "array"}}})
    body = {"messages": [user("Hi")], "seed": 2, "stream": True, **wanted, **ASK}
    with client.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        assert reply.is_success, reply.read()
        lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
        chunks = (json.loads(line[6:])["choices"][0] for line in lines)
        first = next(chunk for chunk in chunks if chunk["delta"].get("content"))
        client.ok(f"/v1/models/{NAME}/weights", path=checkpoint(tmp_path), version="new")
        chunks = [first, *chunks]
    assert "".join(chunk["delta"].get("content") or "" for chunk in chunks) == NUMBERS
    assert [span["version"] for span in chunks[-1]["weight_versions"]] == ["old", "new"]


def test_no_prefix_of_the_old_weights_is_used(client, tmp_path):
    def cached():
        usage = client.ok("/v1/completions", prompt=[7] * 500, max_tokens=1, **ASK)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached())[1] > 400
    client.ok(f"/v1/models/{NAME}/weights", path=checkpoint(tmp_path), version="newer")
    assert cached() == 0


@pytest.mark.parametrize("end", [{"stop": ["STOP"]}, {"max_tokens": 9}], ids=["stop", "length"])
def test_every_token_has_its_version_its_mask_and_its_experts(client, end):
    client.ok("/update_weight_version", new_version="step-3")
    reply = client.chat(seed=1, **end, **ASK)
    (choice,) = reply["choices"]
    ids = choice["token_ids"]
    assert choice["weight_versions"] == [{"version": "step-3", "start": 0, "end": len(ids)}]
    assert choice["sampling_mask"] == [[id, 0] for id in ids]
    expected = experts_for(reply["prompt_token_ids"] + ids)
    assert unpacked(choice["routed_experts"]).tolist() == expected.tolist()


def test_a_pause_that_aborts_cuts_no_reply_and_keeps_the_experts_aligned(client, servers):
    with ThreadPoolExecutor() as threads:
        running = started(servers[1], 1, threads, lambda: client.chat(seed=1, max_tokens=90, **ASK))
        client.ok("/pause")
        assert client.http.get("/is_paused").json()["is_paused"]
        assert not running.done()
        client.ok("/resume")
        (choice,) = (reply := running.result())["choices"]
    assert choice["token_ids"] == models.encode(FAMILY, TEXT)[:90]
    expected = experts_for(reply["prompt_token_ids"] + choice["token_ids"])
    assert unpacked(choice["routed_experts"]).tolist() == expected.tolist()


@pytest.mark.parametrize("mode", ["tokens", "text"])
@pytest.mark.parametrize("end", [{"stop": ["STOP"]}, {"max_tokens": 9}], ids=["stop", "length"])
def test_the_token_route_answers_as_vllms_own_does(servers, mode, end):
    params = {"seed": 1, "top_k": 20, "logprobs": 2, "routed_experts_prompt_start": 1, **end}
    body = {"token_ids": [5, 6, 7], "sampling_params": params, "request_id": "a"}
    body |= {"output_mode": mode, "return_token_ids": True}

    def answers(client):
        reply = client.ok("/inference/v1/generate", **body)
        chunks = events_of(client.post("/inference/v1/generate", **body, stream=True))
        (choice,), entries = reply["choices"], [chunk["choices"][0] for chunk in chunks]
        for score in choice["logprobs"]["content"] if mode == "tokens" else ():
            score.pop("token", None)
        if "stop" in end:  # vLLM need not tell these of an output that its frontend ends.
            del choice["routed_experts"], choice["weight_versions"]
        usage = {name: n for name, n in reply["usage"].items() if name.endswith("_tokens")}
        ids = [id for entry in entries for id in entry["token_ids"]]
        shapes = [sorted(each) for each in (chunks[0], chunks[-1], entries[0], entries[-1])]
        return reply | {"created": 0, "usage": usage}, ids, shapes

    assert answers(servers[0]["Python"]) == answers(servers[0]["vLLM"])


def test_an_adapter_can_be_loaded_and_unloaded(client, servers):
    def change(route, **fields):
        return client.post(f"/v1/{route}_lora_adapter", lora_name="policy-1", **fields)

    assert change("load", lora_path=adapter_folder()).status_code == 200
    client.chat(model="policy-1", seed=5, max_tokens=1, **ASK)
    assert servers[1].added(5)[-1]["lora"] == "policy-1"
    assert change("load", lora_path=adapter_folder()).status_code == 400
    assert change("unload").status_code == 200
    assert client.try_chat(model="policy-1").status_code == 404
    assert change("unload").status_code == 404


def test_a_command_that_outlasts_the_health_timeout_is_no_hang(servers):
    client = servers[0]["in process"]
    client.ok("/collective_rpc", method="wait", kwargs={"seconds": 5})
    assert client.status("/live") == 200


def test_a_bad_command_is_an_error_in_our_shape(client):
    response = client.http.post("/pause?mode=never")
    assert response.status_code in (400, 422)
    assert response.json()["error"]["code"] == "engine_command_failed"


@pytest.mark.parametrize(("name", "workers"), [("in process", 1), ("both", 2)])
def test_trls_client_generates_and_sends_its_weights(servers, monkeypatch, name, workers):
    """All of it is TRL's own code but NCCL, in whose place a TCP group carries the tensors."""
    import torch
    from trl.generation import vllm_client
    from vllm.distributed.utils import StatelessProcessGroup

    def join(setup):
        return StatelessProcessGroup.create(
            setup["master_address"], setup["master_port"], 0, setup["world_size"]
        )

    def broadcast(iterator, group, src, post_iter_func):
        for item in iterator:
            group.broadcast_obj(post_iter_func(item), src)

    monkeypatch.setattr(vllm_client, "get_ip", lambda: "127.0.0.1")
    monkeypatch.setattr(vllm_client, "open_trainer_endpoint", join)
    monkeypatch.setattr(vllm_client, "packed_nccl_broadcast_producer", broadcast)
    monkeypatch.setattr(vllm_client.atexit, "register", lambda function: None)
    client = servers[0][name]
    client.ok("/update_weight_version", new_version="before")
    trl = vllm_client.VLLMClient(client.url, group_port=free_port())
    output = trl.generate([[5, 6, 7]], top_k=20, max_tokens=4, generation_kwargs={"seed": 1})
    assert output["prompt_ids"] == [[5, 6, 7]]
    assert output["completion_ids"] == [models.encode(FAMILY, TEXT)[:4]]

    trl.init_communicator(torch.device("cuda"))
    trl.update_model_params(network := torch.nn.Linear(3, 2))
    trl.reset_prefix_cache()
    reports = client.ok("/collective_rpc", method="report_transfer")["results"]
    assert [report["rank"] for report in reports] == [*range(1, workers + 1)]
    for report in reports:
        assert report["sums"]["bias"] == pytest.approx(network.bias.sum().item())
    (span,) = client.chat(max_tokens=2, **ASK)["choices"][0]["weight_versions"]
    assert span["version"] not in ("before", "default")
