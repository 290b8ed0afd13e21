import codecs
import json
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from resource import RLIMIT_FSIZE, setrlimit

import pytest

from tests.support import models
from tests.support.engine import ScriptedEngine
from tests.support.gateway import TOKENWAY, run_batch, wait_for
from tests.support.replica import POISON, FakeReplica
from tests.support.requests import user
from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import SetupError, Unavailable
from tokenway.gateway.batch_output import Output


def line(custom_id, url="/v1/chat/completions", **body):
    request = {
        "custom_id": custom_id,
        "method": "POST",
        "url": url,
        "body": body or {"messages": [user("größe\u2028")]},
    }
    return json.dumps(request, ensure_ascii=False)


def results(path):
    return [json.loads(text) for text in path.read_bytes().splitlines() if text.strip()]


def answer(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


@pytest.fixture
def run(tmp_path):
    def run_lines(content, *scripts, name="m"):
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        settings, model = PipelineSettings(model=name), models.model("qwen")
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


def test_piped_lines_run_and_those_that_fail_or_kill_replicas_get_their_error():
    seeds = {"first": 1, "fails": 7, "kills": POISON, "last": 2}
    lines = [line(name, messages=[user("Hi")], seed=seed) for name, seed in seeds.items()]
    with ExitStack() as stack:
        replicas = [stack.enter_context(FakeReplica("qwen")) for _ in range(4)]
        flags = [word for replica in replicas for word in ("--upstream", replica.url)]
        for replica in replicas:
            replica.fails_on = 7
        done = run_command(
            "/dev/stdin", "/dev/stdout", *flags, "--concurrency", 1, input="\n".join(lines)
        )
    assert (done.returncode, sum(replica.is_dead for replica in replicas)) == (0, 2)
    assert [
        (r["response"]["status_code"], r["error"] and r["error"]["line"])
        for r in map(json.loads, done.stdout.splitlines())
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


@pytest.mark.parametrize("kept_bytes", [5, 60, -2])
def test_a_half_written_line_is_done_again(run, tmp_path, kept_bytes):
    first, _ = run([line("a"), line("b")])
    one, two = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_bytes(one + two[:kept_bytes])
    again, second = run([line("a"), line("b")])
    assert (again, second["custom_id"]) == (first, "b")


def test_a_result_may_be_cut_at_any_byte(run, tmp_path):
    run([line("a"), line("größe 🦉", messages=[user("Hi")], logprobs=True)], 'Öl\n"🦉"')
    path = tmp_path / "out.jsonl"
    one, two = path.read_bytes().splitlines(keepends=True)
    for size in range(len(two) - 1):
        path.write_bytes(one + two[:size])
        with closing(Output(path)) as output:
            assert (list(output.kept), path.read_bytes()) == (["a"], one)


def respaced(data):
    return b"\n".join(json.dumps(json.loads(text)).encode() for text in data.splitlines())


@pytest.mark.parametrize(
    "save",
    [
        bytes.rstrip,
        respaced,
        lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n").rstrip(),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data + b"\n ",
    ],
    ids=["no last newline", "respaced", "Notepad", "CR", "blank lines"],
)
def test_an_edited_output_keeps_its_edits_and_gets_one_result_a_line(run, tmp_path, save):
    path, lines = tmp_path / "out.jsonl", [line(name) for name in "abcd"]
    run(lines[:2], "Old")
    path.write_bytes(saved := save(path.read_bytes().replace(b"Old", b"Edited")))
    found = run(lines, "New")
    assert path.read_bytes().startswith(saved)
    assert [(result["custom_id"], answer(result)) for result in found] == [
        ("a", "Edited"),
        ("b", "Edited"),
        ("c", "New"),
        ("d", "New"),
    ]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: data.replace(b'"Hi"', b'"H"i"').rstrip(), "JSON breaks at column"),
        (lambda data: data.rstrip() + data, "JSON breaks at column"),
        (lambda data: data.decode().encode("utf-16"), "not UTF-8"),
        (lambda data: data.replace(b'"custom_id":"1"', b'"custom_id":1'), "string `custom_id`"),
    ],
    ids=["a stray quote", "two on a line", "UTF-16", "a number for an id"],
)
def test_an_output_that_an_edit_broke_is_left_alone(run, tmp_path, edit, cause):
    run([line("1")], "Hi")
    path = tmp_path / "out.jsonl"
    path.write_bytes(saved := edit(path.read_bytes()))
    with pytest.raises(SetupError, match=f"Line 1 of .*{cause}"):
        run([line("1"), line("2")])
    assert path.read_bytes() == saved


def asking(*keys, **fields):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in keys}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    return line("b", **{"messages": [user("Hi")], "tools": [tool], "temperature": 1} | fields)


@pytest.mark.parametrize(
    "edited",
    [asking("x", "y", messages=[user("Ho")]), asking("x", "y", temperature=0), asking("y", "x")],
    ids=["its text", "a value", "the order of properties"],
)
def test_an_edited_request_stops_the_run_until_its_old_result_is_deleted(run, tmp_path, edited):
    path = tmp_path / "out.jsonl"
    run([line("a"), asking("x", "y")], "Old")
    written = path.read_bytes()
    with pytest.raises(SetupError, match=r"changed in .*: 'b' \(line 2\)\. Delete"):
        run([line("new"), edited, line("a")])
    assert path.read_bytes() == written
    path.write_bytes(written.splitlines()[0])
    assert list(map(answer, run([line("a"), edited], "New"))) == ["Old", "New"]


def test_another_spelling_of_a_request_is_no_edit(run):
    first = run([asking("x", "y")])
    request = json.loads(asking("x", "y", temperature=1.0))
    del request["method"]
    assert run([json.dumps(request, sort_keys=True, separators=(",", ":"))]) == first


def test_one_models_answers_do_not_count_for_another(run):
    first = run([line("a")], name="small")
    with pytest.raises(SetupError, match="answers of 'small', not of 'large'"):
        run([line("a"), line("b")], name="large")
    assert run([line("a")], name="small") == first


def test_a_new_bad_line_in_the_place_of_an_old_one_gets_its_own_error(run):
    run(["{oops"])
    for _ in range(2):
        _, error = (result["error"] for result in run(['{"id": "a"}']))
        assert "`custom_id`" in error["message"]


@pytest.mark.parametrize("by_renaming", [False, True])
def test_saving_the_output_during_a_run_stops_it(tmp_path, by_renaming):
    path = tmp_path / "out.jsonl"
    with closing(Output(path)) as output:
        output.add({"custom_id": "a", "error": None})
        if by_renaming:
            Path(shutil.copy(path, tmp_path / "draft")).replace(path)
        else:
            path.write_bytes(path.read_bytes().rstrip())
        saved = path.read_bytes()
        with pytest.raises(SetupError, match="changed or moved during the run"):
            output.add({"custom_id": "b", "error": None})
    assert path.read_bytes() == saved


def test_an_empty_input_leaves_the_output(run):
    first = run([line("a")])
    assert run([]) == first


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
