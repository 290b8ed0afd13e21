"""Three evaluation harnesses, each as released, against a gateway that runs SmolLM2."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.support import models
from tests.support.gateway import NAME, serve_config
from tests.support.outside import check, clean_environment, from_pypi
from tests.support.requests import user

# A first run downloads torch.
pytestmark = [pytest.mark.external, pytest.mark.timeout(1800)]

HARNESSES = Path(__file__).parent / "harnesses"
REPLY_TOKENS = 12  # As in the task files.
QUIZ = [
    {"question": question, "answer": choices[0], "choices": choices, "passage": passage}
    for question, choices, passage in [
        (
            "What is the capital of France?",
            ["Paris", "Lyon", "a small town by the sea"],
            "The river rose through the night, and by morning the lower road was closed.",
        ),
        (
            "What colour is grass?",
            ["Green", "Größe 鱻", "🦉"],
            "Größe zählt nicht.\n\n  猫が好きです 🦉",
        ),
        (
            "How many legs has a dog?",
            ["Four", "1,024", "None\n\n\tat all"],
            "def add(a, b):\n    return a + b\n",
        ),
        (
            "Which planet do we live on?",
            ["Earth", "Mars<|im_end|>", "The Moon"],
            "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello.<|im_end|>\n",
        ),
    ]
]
PARQUET_TO_JSON = """
import json, sys, pyarrow.parquet
print(json.dumps(pyarrow.parquet.read_table(sys.argv[1]).to_pylist()))
"""
VARIABLES = {
    "HF_HUB_OFFLINE": "1",  # The gateway has fetched the model by then.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OMP_NUM_THREADS": "1",
}


def installed(name):
    return from_pypi(HARNESSES / name / "requirements.txt")


def run(name, folder, *arguments, **variables):
    """Runs a harness in a folder that holds the quiz, and returns its log."""
    (folder / "data").mkdir()
    (folder / "data" / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUIZ))
    programs, cached = installed(name), f"models--{models.SMOL.replace('/', '--')}"
    with clean_environment(programs, **VARIABLES, **variables) as environment:
        hub = Path(environment["HOME"], ".cache/huggingface/hub")
        shutil.copytree(Path(constants.HF_HUB_CACHE, cached), hub / cached, symlinks=True)
        done = check(programs / name, *arguments, cwd=folder, env=environment)
    return done.stdout + done.stderr


def only(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """It comes after a model with another tokenizer, which no harness may get instead."""
    entries = [{"model": models.BASE}, {"model": models.SMOL, "served_model_name": NAME}]
    config = {"engine": "transformers", "strict": True, "models": entries}
    with serve_config(tmp_path_factory.mktemp("smol") / "config.yaml", config) as process:
        yield process.wait().client


def direct_answers(client, **body):
    replies = (
        client.chat(
            messages=[user(row["question"])], temperature=0, max_tokens=REPLY_TOKENS, **body
        )
        for row in QUIZ
    )
    answers = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert "Paris" in answers[0]
    return answers


def lm_eval(folder, backend, arguments, *flags):
    """For each task, its requests' arguments with the backend's responses."""
    tasks = ("choose", "perplexity", "write")
    log = run(
        "lm-eval",
        folder,
        *("run", "--model", backend, "--model_args", arguments, *flags),
        *("--include_path", HARNESSES / "lm-eval", "--tasks", ",".join(tasks)),
        *("--output_path", "out", "--log_samples"),
    )
    results = {"log": log}
    for task in tasks:
        lines = only(folder, f"samples_{task}_*.jsonl").read_text(encoding="utf-8").splitlines()
        results[task] = {
            tuple(map(str, request.values())): response
            for sample in map(json.loads, lines)
            for request, (response,) in zip(
                sample["arguments"].values(), sample["resps"], strict=True
            )
        }
    return results


@pytest.fixture(scope="module")
def own_backend(smol, tmp_path_factory):
    arguments = f"pretrained={models.SMOL},dtype=float32"
    return lm_eval(tmp_path_factory.mktemp("hf"), "hf", arguments, "--device", "cpu")


@pytest.mark.parametrize(
    ("arguments", "batch_size", "tokenizer"),
    [
        (f"tokenizer_backend=huggingface,tokenizer={models.SMOL}", 4, "huggingface"),
        ("num_concurrent=4", 1, "remote"),
    ],
    ids=["local-tokenizer", "remote-tokenizer"],
)
def test_lm_eval_gets_the_results_of_its_own_backend(
    smol, own_backend, tmp_path, arguments, batch_size, tokenizer
):
    arguments += f",model={NAME},base_url={smol.url}/models/{NAME}/v1/completions"
    ours = lm_eval(tmp_path, "local-completions", arguments, "--batch_size", batch_size)
    assert f"Using tokenizer {tokenizer}" in ours["log"]

    differences = []
    for request, (expected, is_greedy) in own_backend["choose"].items():
        assert ours["choose"][request][1] == is_greedy
        differences.append((request[1], float(ours["choose"][request][0]) - float(expected)))
    for request, expected in own_backend["perplexity"].items():
        differences.append((request[0], float(ours["perplexity"][request]) - float(expected)))
    assert len(differences) == sum(len(row["choices"]) + 1 for row in QUIZ)
    # lm-eval keeps only the sum over each text.
    sizes = [(len(models.encode(models.SMOL, text)), abs(gap)) for text, gap in differences]
    per_token = max(gap / tokens for tokens, gap in sizes)
    print(
        f"{len(sizes)} texts, {sum(tokens for tokens, _ in sizes)} tokens; largest difference: "
        f"{per_token:.1e} per token, {max(gap for _, gap in sizes):.1e} per text"
    )
    assert all(gap <= 1e-3 * tokens for tokens, gap in sizes)

    assert any("Paris" in text for text in ours["write"].values())
    assert ours["write"] == own_backend["write"]


def test_lighteval_gets_the_answers_of_direct_requests(smol, tmp_path):
    config = {
        "model_name": f"hosted_vllm/{NAME}",
        "base_url": f"{smol.url}/v1",
        "api_key": "unused",
        "max_model_length": 8192,
        "cache_dir": str(tmp_path / "cache"),
        "generation_parameters": {"temperature": 0},
    }
    (tmp_path / "model.yaml").write_text(json.dumps({"model_parameters": config}))
    # On import it downloads data for other tasks, unless that seems to be there already.
    only(installed("lighteval").parent / "lib", "tiny_benchmarks.py").with_name(
        "tinyBenchmarks.pkl"
    ).touch()
    for name in ("punkt/PY3", "punkt_tab"):
        (tmp_path / "nltk" / "tokenizers" / name).mkdir(parents=True)
    run(
        "lighteval",
        tmp_path,
        *("endpoint", "litellm", "model.yaml", "quiz"),
        *("--custom-tasks", HARNESSES / "lighteval" / "task.py"),
        *("--output-dir", "out", "--save-details"),
        NLTK_DATA=str(tmp_path / "nltk"),
    )

    # It scores a failed request as an empty answer, so finishing proves nothing.
    details = only(tmp_path, "details_quiz*.parquet")
    rows = json.loads(
        check(installed("lighteval") / "python", "-c", PARQUET_TO_JSON, details).stdout
    )
    answers = {row["doc"]["query"]: row["model_response"]["text"][0] for row in rows}
    assert [answers[row["question"]] for row in QUIZ] == direct_answers(smol, stop=["."])
    assert json.loads(only(tmp_path, "results_*.json").read_text())["results"]["all"]["f1"] > 0


def test_opencompass_gets_the_answers_of_direct_requests(smol, tmp_path):
    log = run(
        "opencompass",
        tmp_path,
        *(HARNESSES / "opencompass" / "config.py", "--work-dir", "out", "--debug"),
        SERVED_NAME=NAME,
        BASE_URL=f"{smol.url}/v1",
        TOKENIZER=models.SMOL,
        DATA=str(tmp_path / "data" / "test.jsonl"),
    )

    assert list(tmp_path.rglob("results/tokenway/quiz.json")), log[-6000:]
    rows = json.loads(only(tmp_path, "predictions/tokenway/quiz.json").read_text())
    assert [row["prediction"] for row in rows.values()] == direct_answers(smol)
    assert "accuracy" in json.loads(only(tmp_path, "results/tokenway/quiz.json").read_text())
