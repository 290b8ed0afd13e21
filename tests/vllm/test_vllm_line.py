"""What we know of `vllm serve`'s flags, against the installed vLLM's own parser."""

import json
import sys

import pytest

from tests.support import models
from tests.support.gateway import Process
from tests.support.vllm import Script
from tokenway.cli.main import parse_arguments
from tokenway.config.engine_flags import ENGINE_FLAGS, MANY
from tokenway.config.layers import OUR_FLAGS
from tokenway.config.vllm_flags import (
    IMPOSSIBLE,
    OTHER_NAMES,
    RENAMED,
    REPLACED,
    RETIRED,
    SHARED,
    UNNEEDED,
    VALUE_COUNTS,
    find_flag,
)

pytestmark = pytest.mark.vllm

SAME = [
    "org/m",
    "org/m -tp 4 -pp 2 -ep --gpu-memory-utilization=0.8 --kv-cache-dtype fp8 --trust-remote-code",
    "org/m --tokenizer_mode mistral --config_format mistral --load_format mistral "
    "--enable-auto-tool-choice --tool-call-parser mistral",
    "org/m -O3 -cc.cudagraph_mode=NONE --compilation_config.cudagraph_capture_sizes+ 1,2",
    "org/m -O 1 --speculative-config.method ngram --speculative-config.num_speculative_tokens 2",
    """org/m --runner pooling --convert classify --hf_overrides '{"num_labels": 1}'""",
    """org/m --convert embed --pooler-config '{"pooling_type": "MEAN"}' --max-model-len 1.5k""",
    "--api-key a b --lora-modules a=p b=q --enable-lora --max-lora-rank 64 --model org/m",
    "--no-enable-prefix-caching --max-model-len 32K --disable-log-requests org/m --port 9000",
    "org/m --max-model-len 4096 --max-model-len auto --served-model-name m --seed -1",
    "org/m --limit-mm-per-prompt.video 0 --chat-template t.jinja --cudagraph-capture-sizes 1 2",
    "org/m --tensor-parallel 2 --no-enable-chunked --max-num-batched-tokens 8k -q awq",
    "org/m --tokenizer org/t --revision a --tokenizer-revision b --code-revision c",
    "org/m --max-logprobs 100",
    "org/m -dp 4 -dpl 2 -dpa 127.0.0.1 --data-parallel-rpc-port 9001 --api-server-count 2",
    "--enable-prefill-hold org/m --prefill-hold-max-wait 2 --release-weight-page-cache",
    "org/m --enable-prompt-token-ids --endpoint-plugin-stop-timeout 5 --masked-token-ids 1 2",
]
OUR_WORK = (
    "org/m --served-model-name a b --reasoning-parser qwen3 --generation-config vllm "
    "--override-generation-config.top_p 0.5 --allowed-media-domains example.com "
    "--structured-outputs-config.backend guidance"
)
REFUSED = {
    "org/m --max-num-seqs many": (
        "vLLM refuses its flags: argument --max-num-seqs: invalid int value: 'many'"
    ),
    "org/m --frobnicate=secret": "Neither tokenway nor vLLM 0.36.0 has the flag --frobnicate.",
    "org/m --enable-prefil-hold": (
        "Neither tokenway nor vLLM 0.36.0 has the flag --enable-prefil-hold. "
        "Did you mean --enable-prefill-hold?"
    ),
    "org/m -- --api-key k": "--api-key is not one of the engine's flags. Give it before --.",
    "org/m -- --middleware m": (
        "--middleware is for vLLM's own HTTP server, whose place tokenway takes. Leave it out, or "
        "run `vllm serve` with it and give its address to --upstream."
    ),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    output = tmp_path_factory.mktemp("parser") / "report.json"
    program = [sys.executable, "-P", models.ROOT / "tests/support/vllm_parser.py", output]
    environment = Script().environment | {"HF_HUB_OFFLINE": "1"}
    (file := output.with_name("vllm.yaml")).write_text(
        "model: org/m\ndisable-log-stats: false\naggregate-engine-logging: false\n"
        "release-weight-page-cache: true\nmasked-token-ids: [1, 2]\nprefill-hold-max-wait: 2\n"
    )
    lines = [f"--config {file}", *SAME, OUR_WORK, *REFUSED]
    with Process([*program, *lines], 0, environment) as process:
        assert process.popen.wait(200) == 0, process.log
    return json.loads(output.read_text())


def test_the_flags_that_we_know_are_as_the_parser_has_them(report):
    flags, counts = report["flags"], {0: 0, None: 1, "?": 1, "+": MANY}
    known = {name: count for name, count in VALUE_COUNTS.items() if name != "device"}
    assert {name: counts[flags[name]["nargs"]] for name in known} == known
    names = {spelling: name for name, flag in flags.items() for spelling in flag["spellings"]}
    found = {spelling: flag.name for spelling in names if (flag := find_flag(spelling))}
    assert found.items() <= names.items()
    assert OTHER_NAMES.items() <= names.items()
    assert flags.keys() & {*RETIRED, *REPLACED} == set()
    assert flags.keys() & {*OUR_FLAGS, "config"} == SHARED.keys()


def test_every_spelling_of_the_engines_flags_reaches_it(report):
    theirs = {*report["engine_flags"]} - (VALUE_COUNTS.keys() - ENGINE_FLAGS.keys())
    assert len(theirs) > 200
    words = []
    for flag in map(report["flags"].get, theirs):
        for spelling in flag["spellings"]:
            words += [spelling] if flag["nargs"] == 0 else [spelling, "x"]
    assert parse_arguments(["serve", "org/m", *words]).engine_args == words


def test_no_flag_of_vllms_server_falls_through_to_the_engine(report):
    listed = [*RENAMED, *UNNEEDED, *IMPOSSIBLE]
    assert report["flags"].keys() - {*report["engine_flags"], *SHARED, *listed} == set()
    assert sorted(listed) == sorted({*listed} & report["flags"].keys() - SHARED.keys())


def test_vllms_own_file_gives_the_engine_the_same_arguments(report):
    (differences,) = (found for line, found in report["lines"].items() if "--config " in line)
    assert differences == {}


def test_the_engine_gets_the_arguments_that_vllm_serve_gives_it(report):
    assert {line: report["lines"][line] for line in SAME} == {line: {} for line in SAME}


def test_only_what_tokenway_does_itself_is_kept_from_the_engine(report):
    differences = dict(report["lines"][OUR_WORK])
    theirs, ours = differences.pop("structured_outputs_config")
    assert ours == theirs.replace("backend='guidance'", "backend='auto'")
    assert differences == {
        "served_model_name": [["a", "b"], ["a"]],
        "reasoning_parser": ["qwen3", ""],
        "generation_config": ["vllm", "auto"],
        "override_generation_config": [{"top_p": 0.5}, {}],
        "allowed_media_domains": [["example.com"], None],
    }


def test_what_vllms_parser_refuses_is_one_line_with_advice(report):
    assert {line: report["lines"][line] for line in REFUSED} == REFUSED
