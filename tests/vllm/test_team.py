"""One gateway for a team, through the `openai` SDK: five models, two keys, and reloads."""

import hashlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import openai
import pytest
import yaml

from tests.support import models
from tests.support.gateway import Client, serve_config, wait_for
from tests.support.requests import user
from tests.support.vllm import Script, adapter_folder, quick_start, vllm_server

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

TEXT = "One two three four five six seven eight nine ten eleven twelve."
MOST_ROUNDS = 3000


def chat(sdk, model):
    stream = sdk.chat.completions.create(model=model, messages=[user("Count")], seed=1, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def next_word(sdk, prompt):
    reply = sdk.completions.create(model="base", prompt=prompt, max_tokens=1, temperature=0)
    return reply.choices[0].text


def dimensions(sdk):
    return len(sdk.embeddings.create(model="embed", input="Hi").data[0].embedding)


def test_five_models_are_served_to_two_keys_while_the_file_is_reloaded(tmp_path):
    script, path = Script(), tmp_path / "team.yaml"
    script.play({1: TEXT}, steps_per_second=40)
    with ExitStack() as running, ThreadPoolExecutor(6) as threads:
        replica = running.enter_context(vllm_server("llama-3.1", script, rust=True))
        local = {
            "model": models.folder("qwen3"),
            "served_model_name": ["coder", "claude-*"],
            "engine": "vllm",
            "max_model_len": "8k",
            "lora_modules": {"sql": adapter_folder()},
            "default_chat_template_kwargs": {"enable_thinking": False},
        }
        remote = {
            "model": models.folder("llama-3.1"),
            "served_model_name": "chat",
            "upstream": replica.client.url,
        }
        base = {"model": models.BASE, "served_model_name": "base", "engine": "transformers"}
        embedder = {
            "model": models.EMBEDDER,
            "served_model_name": "embed",
            "engine": "transformers",
        }
        web_key = {"name": "web", "key_sha256": hashlib.sha256(b"sk-web").hexdigest()}
        web_key |= {"models": ["coder", "sql", "embed"], "tokens_per_day": "10M"}
        keys = [{"name": "ops", "key_env": "OPS_KEY", "admin": True}, web_key]
        config = {"models": [local, remote, base, embedder], "keys": keys}
        script.environment["OPS_KEY"] = "sk-ops"
        gateway = serve_config(path, config, **quick_start(script, "spawn"))
        running.enter_context(gateway).wait(seconds=600)
        admin = Client(gateway.client.port, "sk-ops")
        ops, web = admin.openai, Client(gateway.client.port, "sk-web").openai
        wait_for(lambda: admin.metric("tokenway_model_available") == 4, 200)

        assert [model.id for model in web.models.list()] == ["coder", "embed", "sql"]
        with pytest.raises(openai.NotFoundError):
            chat(web, "chat")
        cases = {
            ("web", "coder"): (partial(chat, web, "claude-opus"), TEXT),
            ("web", "sql"): (partial(chat, web, "sql"), TEXT),
            ("ops", "chat"): (partial(chat, ops, "chat"), TEXT),
            ("ops", "base"): (partial(next_word, ops, "The United States of"), " America"),
            ("web", "embed"): (partial(dimensions, web), 384),
        }
        is_over = threading.Event()

        def load(ask, expected):
            for rounds in range(1, MOST_ROUNDS + 1):
                assert ask() == expected
                if is_over.wait(0.1):
                    return rounds
            pytest.fail("The reloads have outlasted the load.")

        def reload(how):
            done = 'tokenway_reloads_total{result="done"}'
            before = admin.metric(done)
            how()
            wait_for(lambda: admin.metric(done) > before, 60)

        loads = {name: threads.submit(load, *case) for name, case in cases.items()}
        try:
            for temperature in (0.25, 0.5):
                local["override_generation_config"] = {"temperature": temperature}
                remote["health_interval"] = temperature  # This replaces its pool.
                reload(lambda: path.write_text(yaml.safe_dump(config)))
                reload(lambda: gateway.popen.send_signal(signal.SIGHUP))
        finally:
            is_over.set()
        requests = {name: future.result() for name, future in loads.items()}

        usage = admin.http.get("/v1/usage").json()["data"]
        assert {(row["key"], row["model"]): row["requests"] for row in usage} == requests
        assert chat(web, "sql") == TEXT
        last = script.added(1)[-1]
        assert (last["lora"], last["sampling_params"]["temperature"]) == ("sql", 0.5)
        assert "sk-web" not in gateway.log
