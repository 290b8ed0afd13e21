import json
import signal
import subprocess
from contextlib import ExitStack
from resource import RLIMIT_FSIZE, setrlimit

import pytest

from tests.support import models
from tests.support.engine import ScriptedEngine
from tests.support.gateway import TOKENWAY, run_batch, wait_for
from tests.support.replica import POISON, FakeReplica
from tests.support.requests import user
from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError, Unavailable


def line(custom_id, url="/v1/chat/completions", **body):
    request = {
        "custom_id": custom_id,
        "method": "POST",
        "url": url,
        "body": body or {"messages": [user("größe\u2028")]},
    }
    return json.dumps(request, ensure_ascii=False)


def results(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


@pytest.fixture
def run(tmp_path):
    def run_lines(content, *scripts):
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        settings, model = PipelineSettings(model="m"), models.model("qwen")
        engine = ScriptedEngine(settings, model)
        engine.play(*scripts)
        run_batch(engine, source, target)
        return results(target)

    return run_lines


def test_each_line_gets_its_protocols_reply(run):
    lines = [
        line("a"),
        line("b", "/v1/completions", prompt="x"),
        line("c", "/v1/responses", input="x"),
    ]
    chat, completion, response = (result["response"]["body"] for result in run(lines, "Hi"))
    assert chat["choices"][0]["message"]["content"] == completion["choices"][0]["text"] == "Hi"
    assert response["output"][0]["content"][0]["text"] == "Hi"


def test_a_bad_line_gets_an_error_line_once_and_spoils_nothing(run):
    lines = [
        "{oops",
        line("a"),
        line("a"),
        line("b", messages=[]),
        line("c", "/v1/embeddings"),
        "[]",
        line("d"),
    ]
    content = "\n".join(lines).encode() + b'\n{"custom_id": "\xff"}'
    for _ in range(2):
        outcomes = [
            (r["custom_id"], r["response"]["status_code"], r["error"] and r["error"]["line"])
            for r in run(content)
        ]
        assert outcomes == [
            (None, 400, 1),
            ("a", 200, None),
            (None, 400, 3),
            ("b", 400, 4),
            ("c", 400, 5),
            (None, 400, 6),
            ("d", 200, None),
            (None, 400, 8),
        ]


@pytest.mark.parametrize("newline", ["\r\n", "\r", "\n \n\n"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(run, newline):
    content = (line("a") + newline + line("b") + newline).encode("utf-8-sig")
    assert [(result["custom_id"], result["error"]) for result in run(content)] == [
        ("a", None),
        ("b", None),
    ]


@pytest.mark.parametrize(
    ("content", "cure"),
    [
        (line("a").encode("utf-16"), "Save it as UTF-8"),
        (["[", line("a"), "]"], "one request a line"),
    ],
    ids=["UTF-16", "array"],
)
def test_a_file_in_another_format_is_refused_with_the_cure(run, content, cure):
    with pytest.raises(SetupError, match=cure):
        run(content)


def test_losing_the_engine_leaves_the_rest_for_the_next_run(run):
    lines = [line(name) for name in "abc"]
    with pytest.raises(Unavailable):
        run(lines, "Hi", [Unavailable("Gone.")])
    assert [(result["custom_id"], result["error"]) for result in run(lines[::-1])] == [
        ("a", None),
        ("c", None),
        ("b", None),
    ]


def test_a_line_in_another_encoding_is_told_so(run):
    (result,) = run(line("a", messages=[user("größe")]).encode("cp1252"))
    assert "another encoding than UTF-8" in result["error"]["message"]


def run_command(*words, **options):
    command = [*TOKENWAY, "batch", models.folder("qwen"), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_piped_lines_run_and_those_that_fail_or_kill_replicas_get_their_error(tmp_path):
    seeds = {"first": 1, "fails": 7, "kills": POISON, "last": 2}
    lines = [line(name, messages=[user("Hi")], seed=seed) for name, seed in seeds.items()]
    with ExitStack() as stack:
        replicas = [stack.enter_context(FakeReplica("qwen")) for _ in range(4)]
        flags = [word for replica in replicas for word in ("--upstream", replica.url)]
        for replica in replicas:
            replica.fails_on = 7
        target = tmp_path / "out.jsonl"
        done = run_command("/dev/stdin", target, *flags, "--concurrency", 1, input="\n".join(lines))
    assert (done.returncode, sum(replica.is_dead for replica in replicas)) == (0, 2)
    assert [
        (r["response"]["status_code"], r["error"] and r["error"]["line"]) for r in results(target)
    ] == [
        (200, None),
        (500, 2),
        (503, 3),
        (200, None),
    ]


@pytest.mark.slow
def test_a_full_disk_is_a_message_and_the_run_can_be_resumed(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(line(str(number)) + "\n" for number in range(9)))
    with FakeReplica("qwen") as replica:
        words = (source, target, "--upstream", replica.url)
        full = run_command(*words, preexec_fn=lambda: setrlimit(RLIMIT_FSIZE, (2000, 2000)))
        assert full.returncode == 1
        assert full.stderr.endswith(f"tokenway: Cannot write {target}: File too large.\n")
        assert run_command(*words).returncode == 0
    assert sorted(int(result["custom_id"]) for result in results(target)) == list(range(9))


@pytest.mark.parametrize("kept_bytes", [5, 60, -1])
def test_a_half_written_line_is_done_again(run, tmp_path, kept_bytes):
    first, _ = run([line("a"), line("b")])
    one, two = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_bytes(one + two[:kept_bytes])
    again, second = run([line("a"), line("b")])
    assert (again, second["custom_id"]) == (first, "b")


@pytest.mark.parametrize("content", ["my notes", line("a") + "\n"])
def test_a_file_that_is_no_batch_output_is_left_alone(run, tmp_path, content):
    (tmp_path / "out.jsonl").write_text(content)
    with pytest.raises(SetupError, match="not a batch result"):
        run([line("a")])
    assert (tmp_path / "out.jsonl").read_text() == content


@pytest.mark.slow
def test_the_command_resumes_after_being_killed(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(line(str(number)) + "\n" for number in range(60)))
    with FakeReplica("qwen") as replica:
        replica.delay = 0.05
        command = [
            *TOKENWAY,
            "batch",
            models.folder("qwen"),
            source,
            target,
            "--upstream",
            replica.url,
            "--concurrency",
            "4",
        ]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
            wait_for(lambda: target.exists() and target.read_bytes().count(b"\n") >= 8, 100)
            first.send_signal(signal.SIGKILL)
        done = len(results(target))
        second = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"{done} done before, {60 - done} succeeded" in second.stderr
    assert "60/60" in second.stderr
    assert sorted(int(result["custom_id"]) for result in results(target)) == list(range(60))
