"""A line that was written for `vllm serve` means the same here. None of this needs vLLM."""

import logging
import os
import shlex

import pytest

from tests.support import models
from tokenway.cli.main import load_config, parse_arguments
from tokenway.config.engine_flags import CHANGE_RESULTS, TUNING
from tokenway.config.vllm_flags import (
    IMPOSSIBLE,
    RENAMED,
    REPLACED,
    RETIRED,
    UNNEEDED,
    VALUE_COUNTS,
)
from tokenway.core.errors import SetupError
from tokenway.engines.choose import create_engine


def load(line):
    return load_config(parse_arguments(["serve", *shlex.split(line)]))[1]


def model_of(line):
    (settings,) = load(line).models
    return settings


def keys_of(line):
    return [key.get_secret_value() for key in load(line).server.api_key]


@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-parallel-size 8 --enable-expert-parallel --kv-cache-dtype fp8",
        "--tokenizer_mode mistral --config_format mistral --load_format mistral",
        "-tp 2 -ep -O3 -O 2 -q awq",
        "--speculative-config.method mtp -cc.cudagraph_capture_sizes+ 1,2",
        """--hf-overrides '{"rope_parameters": {"factor": 4.0}}'""",
        "--no-enable-prefix-caching --disable-log-requests --disable_chunked_mm_input",
        "--cudagraph-capture-sizes 1 2 4 --seed -1",
        "--gpu-memory-util 0.9 --no-enable-prefix",
        "--download-dir=-odd",
        "--device cpu",
        "--tomorrows-switch --tomorrows_list a b -tmr 2 --tomorrows-config.key 1",
    ],
)
def test_the_engines_flags_reach_it_as_they_were_written(flags):
    settings = model_of(f"org/m --port 1 {flags} --strict -- --last")
    assert (settings.model, settings.strict) == ("org/m", True)
    assert settings.engine_args == [*shlex.split(flags), "--last"]


@pytest.mark.parametrize(
    "line",
    [
        "org/m --served-model-name a b",
        "org/m --served-model-name a --served_model_name=b",
        "--served-model-name a b --model org/m",
        "--model=org/m --served-model a b",
        "--served-model-name a b --strict org/m",
        "--served-model-name a --served-model-name b org/m --port 1",
        "--config-format hf --served-model-name a b org/m",
        "--new-number 1 --new-switch org/m --served-model-name a b",
        "--served-model-name a b --new-word fast org/m --new-list 1 2",
    ],
)
def test_every_name_is_kept_wherever_the_model_stands(line):
    settings = model_of(line)
    assert (settings.model, settings.names) == ("org/m", ["a", "b"])


def test_a_model_after_a_key_is_no_key_even_if_a_variable_names_another(monkeypatch):
    monkeypatch.setenv("TOKENWAY_MODEL", "org/other")
    assert (model_of("--api-key k org/m").model, keys_of("--api-key k org/m")) == ("org/m", ["k"])


def test_lists_take_several_values():
    line = """org/m --api-key a b --lora-modules x=p '{"name": "y", "path": "q"}'"""
    assert keys_of(line) == ["a", "b"]
    assert [(a.name, a.path) for a in model_of(line).lora_modules] == [("x", "p"), ("y", "q")]


@pytest.mark.parametrize(
    ("flags", "length", "engine_args"),
    [
        ("--max-model-len 32k", 32_000, []),
        ("--max_model_len=32K", 32_768, []),
        ("--max-model-len 1.2345k", 1234, []),
        ("--max-model-len auto --max-model-len 1M", 1 << 20, []),
        ("--max-model-len 8 --max-model-len AUTO", None, ["--max-model-len", "AUTO"]),
        ("--max-model-len -1", None, ["--max-model-len", "-1"]),
    ],
)
def test_the_last_length_counts_in_any_of_vllms_forms(flags, length, engine_args, monkeypatch):
    monkeypatch.setenv("TOKENWAY_MAX_MODEL_LEN", "4096")
    settings = model_of(f"org/m {flags}")
    assert (settings.max_model_len, settings.engine_args) == (length, engine_args)


def test_our_json_flags_take_keys_after_dots():
    flag = "--default-chat-template-kwargs"
    settings = model_of(
        f"org/m {flag}.enable_thinking=false {flag}.a 1 {flag}.a.b low {flag}.c+ x,y {flag}.c+ z "
        f"{flag}.budget 1K --override_generation_config.top_p 0.5"
    )
    assert settings.default_chat_template_kwargs == {
        "enable_thinking": False,
        "a": {"b": "low"},
        "c": ["x", "y", "z"],
        "budget": 1024,
    }
    assert (settings.override_generation_config.top_p, settings.engine_args) == (0.5, [])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            """--allowed-origins '["a", "b"]' --cors-origin c""",
            "--cors-origin a --cors-origin b --cors-origin c",
        ),
        ("--allowed-media-domains a b", "--allowed-image-host a --allowed-image-host b"),
        ("--shutdown-timeout 0", "--drain-timeout 0"),
        ("--h11-max-incomplete-event-size 4096", "--max-header-bytes 4K"),
        ("--log-level CRITICAL", "--log-level error"),
        ("--disable-fastapi-docs --enable-fastapi-docs", ""),
        ("--enable-force-include-usage --disable-force-include-usage", ""),
        ("--root-path '' --uds '' --ssl-keyfile '' --ssl-cert-reqs 0", ""),
        (
            "--root_path llm/ --ssl_cert_reqs=1 --ssl-certf c",
            "--root-path /llm --ssl-cert-reqs 1 --ssl-certfile c",
        ),
        ("--trust-remote", "--trust-remote-code"),
        ("--chat-template '-x {{ messages }}'", "'--chat-template=-x {{ messages }}'"),
    ],
)
def test_vllms_name_for_one_of_our_flags_is_that_flag(theirs, ours):
    assert load(f"org/m {theirs}") == load(f"org/m {ours}")


@pytest.mark.parametrize(
    "flag",
    [
        *(f"--{n} {'x' * (VALUE_COUNTS | RETIRED)[n]}" for n in (*UNNEEDED, *RETIRED)),
        "--response-role assistant",
        "--no-trust-request-chat-template",
    ],
)
def test_a_flag_that_is_not_needed_changes_nothing_and_is_logged(flag):
    config, plain = load(f"{flag} org/m"), load("org/m")
    assert (config.server, config.models) == (plain.server, plain.models)
    (note,) = config.notes
    assert note.startswith(f"{flag.split()[0]} is not needed: ")


def test_each_flag_that_cannot_be_honoured_stops_the_start_with_its_advice():
    # On the command line, --hf-token is honoured.
    for name in (IMPOSSIBLE | REPLACED).keys() - {"hf-token"}:
        with pytest.raises(SetupError) as refusal:
            load(f"org/m --{name} {'x' * VALUE_COUNTS.get(name, 1)}")
        assert refusal.value.message.endswith(f"--{name}. {(IMPOSSIBLE | REPLACED)[name]}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-paralel-size 2", r"Did you mean --tensor-parallel-size\?"),
        ("--upstrem x", r"Did you mean --upstream\?"),
        ("--api-kye=secret", r"--api-kye\. Did you mean --api-key\? If your engine has it, put it"),
        ("--upstream http://127.0.0.1:9 --keys k", r"--keys\..* `vllm serve` on the replicas"),
        ("--engine none --template t", r"Did you mean --chat-template\? .* leave it out"),
        ("--engine some-plugin --frobnicate=secret", r"the flag --frobnicate\. If it is vLLM's"),
        ("--enable-auto-tool-choice=false", "takes no value"),
        ("--uvicorn-log-level --strict", "needs a value"),
        ("--port.number 1", "has no keys"),
    ],
)
def test_a_slip_is_named(flags, message):
    with pytest.raises(SetupError, match=message):
        load(f"org/m {flags}")


def test_a_file_passes_on_what_only_vllm_can_judge_and_another_engine_refuses_it(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        "model: org/m\nnew-list: [1, 2]\nnew_on: true\nnew-off: false\nno-new-other: false\n"
    )
    assert shlex.join(model_of(f"--config {path}").engine_args) == (
        "--new-list 1 2 --new-on --no-new-off --new-other"
    )
    for flags in ("--engine none", "--upstream http://127.0.0.1:9"):
        with pytest.raises(SetupError, match=r"vllm\.yaml: `new_list`: there is no such setting"):
            load(f"--config {path} {flags}")


def test_an_unknown_flag_keeps_its_value_where_the_model_is_named_elsewhere(monkeypatch):
    monkeypatch.setenv("TOKENWAY_MODEL", "org/m")
    settings = model_of("--new-folder /data --new-list 1 2")
    assert (settings.model, shlex.join(settings.engine_args)) == (
        "org/m",
        "--new-folder /data --new-list 1 2",
    )


def test_vllms_own_config_file_works_and_the_line_wins(tmp_path):
    path = tmp_path / "vllm.yaml"
    path.write_text(
        "model: org/m\nport: 9\nmax-model-len: 8k\ntensor-parallel-size: 4\n"
        "no-enable-prefix-caching: true\nenforce-eager: false\n"
        "enable-auto-tool-choice: true\ncompilation-config: {mode: 0}\n"
    )
    config = load(f"--config {path} -tp 2 --served-model-name a b")
    (settings,) = config.models
    assert (config.server.port, settings.max_model_len, settings.names) == (9, 8000, ["a", "b"])
    assert shlex.join(settings.engine_args) == (
        "--tensor-parallel-size 4 --no-enable-prefix-caching --no-enforce-eager "
        """--compilation-config '{"mode": 0}' -tp 2"""
    )


@pytest.mark.parametrize(
    "value",
    [
        "--dtype,half,-tp,2,--device-ids,0,1",
        "--dtype half, -tp 2, --device-ids 0,1",
        "--dtype 'half' -tp 2 --device-ids 0,1",
        '["--dtype", "half", "-tp", "2", "--device-ids", "0,1"]',
    ],
)
def test_the_engines_flags_in_a_variable_may_be_words_a_list_or_between_commas(value, monkeypatch):
    monkeypatch.setenv("TOKENWAY_ENGINE_ARGS", value)
    assert model_of("org/m").engine_args == ["--dtype", "half", "-tp", "2", "--device-ids", "0,1"]


@pytest.mark.parametrize("value", ["--dtype 'half", '["--dtype", ', "[1]"])
def test_a_variable_that_cannot_be_read_is_named(value, monkeypatch):
    monkeypatch.setenv("TOKENWAY_ENGINE_ARGS", value)
    with pytest.raises(SetupError, match=r"^TOKENWAY_ENGINE_ARGS: "):
        load("org/m")


def test_vllms_key_variable_guards_a_server_that_would_be_open(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert (keys_of("org/m"), keys_of("org/m --api-key ours")) == (["theirs"], ["ours"])
    beside_replicas = load("org/m --upstream http://127.0.0.1:9")
    assert beside_replicas.keys == []
    assert beside_replicas.notes[0].startswith("VLLM_API_KEY is not used")


def test_the_hub_token_is_in_force_when_the_server_starts(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "earlier")
    monkeypatch.setattr("tokenway.cli.main.serve", lambda *_: os.environ["HF_TOKEN"])
    monkeypatch.setattr("tokenway.cli.main.export_early", lambda *_: None)
    monkeypatch.setattr("tokenway.cli.main.signal.signal", lambda *_: None)
    monkeypatch.setattr("tokenway.cli.main.logs.configure", lambda *_: None)
    for flags, token in [("--hf-token", "earlier"), ("--hf-token given", "given")]:
        arguments = parse_arguments(["serve", "org/m", *flags.split()])
        assert arguments.run(arguments) == token


def engine_of(flags):
    return create_engine(model_of(f"{models.folder('qwen')} {flags}"), models.model("qwen"))


def test_without_an_engine_its_flags_are_logged_and_replicas_refuse_them(caplog):
    with caplog.at_level(logging.INFO, "tokenway"):
        engine_of("--engine none -tp 2 --max-model-len auto")
    assert "the engine's flags are not needed" in caplog.text
    with pytest.raises(SetupError, match=r"-tp is for an engine .* on the replicas"):
        engine_of("--upstream http://127.0.0.1:9 -tp 2")


@pytest.mark.parametrize("engine", ["none", "transformers"])
@pytest.mark.parametrize(
    "flag", ["--api-key k", "--chat_template=t", "--max-model-len 8", "--ssl-keyfile f"]
)
def test_a_flag_of_the_server_is_not_passed_over_among_the_engines(engine, flag):
    with pytest.raises(SetupError, match="Give it before --"):
        engine_of(f"--engine {engine} -- {flag}")


def transformers_options(flags):
    from tokenway.engines.transformers.options import read_options

    return read_options(model_of(f"org/m {flags}").engine_args)


def test_transformers_takes_what_it_has_and_logs_what_tunes_vllm(caplog):
    unneeded = ["-tp 2", "-O3", "--config-format mistral", "--no-disable-sliding-window"]
    with caplog.at_level(logging.INFO, "tokenway"):
        options = transformers_options(
            f"--device cpu {' '.join(unneeded)} --dtype=half --max_num_seq 3"
        )
    assert options == ("cpu", "float16", 3, {})
    assert [line.split()[0] for line in caplog.messages] == [f.split()[0] for f in unneeded]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-q fp8", "cannot honour -q"),
        ("--hf-overrides.rope_theta 5", "cannot honour --hf-overrides"),
        ("--masked-token-ids 1 2", "does not take --masked-token-ids"),
        ("--logprobs-mode raw_logits", "invalid choice: 'raw_logits'"),
        ("--template t", r"does not take --template\. Did you mean --chat-template\?"),
        ("--dtype fp4", "invalid choice: 'fp4'"),
        ("-- --frobnicate", "does not take --frobnicate"),
    ],
)
def test_transformers_refuses_what_would_change_the_results(flags, message):
    with pytest.raises(SetupError, match=message):
        transformers_options(flags)


def test_the_docs_name_each_flag_that_stops_the_start_is_passed_over_or_has_another_name():
    docs = (models.ROOT / "docs/reference.md").read_text(encoding="utf-8")
    names = (*IMPOSSIBLE, *REPLACED, *RENAMED, *TUNING, *CHANGE_RESULTS)
    assert [name for name in names if f"`--{name}`" not in docs] == []
