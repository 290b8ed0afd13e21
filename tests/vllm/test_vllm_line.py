"""What we know of `vllm serve`'s flags, against the installed vLLM's own parser."""

import json
import sys

import pytest

from tests.support import models
from tests.support.gateway import Process
from tests.support.vllm import Script
from tokenway.config.layers import MODEL_FIELDS, SERVER_FIELDS, flag_of
from tokenway.config.vllm_flag_names import MANY, OTHER_NAMES, VALUE_COUNTS, WITHOUT_OPPOSITE
from tokenway.config.vllm_flags import IMPOSSIBLE, RENAMED, REPLACED, RETIRED, UNNEEDED, find_flag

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
]
OUR_WORK = (
    "org/m --served-model-name a b --reasoning-parser qwen3 --generation-config vllm "
    "--override-generation-config.top_p 0.5 --allowed-media-domains example.com "
    "--structured-outputs-config.backend guidance"
)
BAD_VALUE = "org/m --max-num-seqs many"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    output = tmp_path_factory.mktemp("parser") / "report.json"
    program = [sys.executable, "-P", models.ROOT / "tests/support/vllm_parser.py", output]
    environment = Script().environment | {"HF_HUB_OFFLINE": "1"}
    with Process([*program, *SAME, OUR_WORK, BAD_VALUE], 0, environment) as process:
        assert process.popen.wait(200) == 0, process.log
    return json.loads(output.read_text())


def test_our_list_of_flags_is_the_parsers(report):
    flags, counts = report["flags"], {0: 0, None: 1, "?": 1, "+": MANY}
    assert {name: counts[flag["nargs"]] for name, flag in flags.items()} == VALUE_COUNTS
    names = {spelling: name for name, flag in flags.items() for spelling in flag["spellings"]}
    assert {spelling: find_flag(spelling).name for spelling in names} == names
    assert OTHER_NAMES.items() <= names.items()
    switches = {name for name, flag in flags.items() if flag["nargs"] == 0}
    assert {name for name in switches if f"--no-{name}" not in names} == WITHOUT_OPPOSITE
    assert flags.keys() & {*RETIRED, *REPLACED} == set()


def test_no_flag_of_vllms_server_falls_through_to_the_engine(report):
    ours = {flag_of(name).removeprefix("--") for name in MODEL_FIELDS | SERVER_FIELDS} | {"config"}
    listed = [*RENAMED, *UNNEEDED, *IMPOSSIBLE]
    assert report["flags"].keys() - {*report["engine_flags"], *ours, *listed} == set()
    assert sorted(listed) == sorted({*listed} & report["flags"].keys() - ours)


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


def test_a_value_that_vllm_refuses_is_one_line(report):
    assert report["lines"][BAD_VALUE] == (
        "vLLM refuses its flags: argument --max-num-seqs: invalid int value: 'many'"
    )
