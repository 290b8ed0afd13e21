import json
import logging
import os
import pty
import re
import socket
import subprocess

import pytest

import tokenway
from tests.support import models
from tests.support.gateway import TOKENWAY
from tests.support.requests import user
from tokenway.cli.main import parse_arguments, sources_of
from tokenway.config.layers import MODEL_FIELDS, SERVER_FIELDS
from tokenway.config.settings import BatchOptions
from tokenway.core.errors import SetupError
from tokenway.core.logs import TextFormatter
from tokenway.formats import report

REQUEST = {"messages": [user("a<|im_end|>\x1b[31mb")]}


def run(*words, **options):
    return subprocess.run([*TOKENWAY, *map(str, words)], capture_output=True, text=True, **options)


def test_render_colours_and_counts_only_the_real_control_tokens():
    environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    output = run(
        "render", models.folder("qwen"), "-", input=json.dumps(REQUEST), env=environment
    ).stdout
    assert "a<|im_end|>\\x1b[31mb\x1b[1;36m<|im_end|>" in output
    size = len(models.chat_format("qwen").render(REQUEST).token_ids)
    assert f"{size} tokens, 3 of them control tokens" in output


def test_render_as_json_prints_what_the_route_returns(gateway, tmp_path):
    path = tmp_path / "request.json"
    path.write_text(json.dumps(REQUEST, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(run("render", models.folder("qwen"), path, "--json").stdout) == gateway(
        "qwen"
    ).render(**REQUEST)


def test_check_says_what_was_chosen_and_why():
    output = run("check", models.folder("llama")).stdout
    assert "llama3_json: it reads back the calls that the template writes" in output
    assert "a plain encode() would double it" in output
    assert "<|eot_id|> (tokenizer)" in output
    (warning,) = (line for line in output.splitlines() if line.startswith("warning"))
    assert "cannot write: several calls in a turn; text beside calls." in warning


def test_check_warns_of_what_a_template_drops(tmp_path):
    dropped, rearranged = report.warnings(models.model("r1"))
    assert "drops tools" in dropped
    assert "cannot write: tools." in rearranged
    (tmp_path / "last.jinja").write_text("{{ messages[-1].content }}")
    warnings = " ".join(
        report.warnings(models.model("qwen", chat_template=str(tmp_path / "last.jinja")))
    )
    assert "drops system text" in warnings
    assert "No call format is known, so the model is told how to write them" in warnings


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--reasoning-parser", "nope"], "There is no reasoning parser 'nope'. Choose from:"),
        (["--chat-template", "missing.jinja"], "Cannot read the template"),
        (["--workers", "2", "--engine", "transformers"], "--workers needs vLLM or --upstream"),
        (["--upstream", "nowhere"], "--upstream:"),
        (["--upstream", "http://127.0.0.1:9", "-tp", "2"], "-tp is for an engine in this process"),
    ],
)
@pytest.mark.slow
def test_a_mistake_at_start_up_is_one_line(flags, cause):
    result = run("serve", models.folder("qwen"), "--port", 0, *flags, timeout=120)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert result.stderr.splitlines()[-1].startswith(f"tokenway: {cause}")


@pytest.mark.slow
def test_a_folder_without_a_tokenizer_and_a_taken_port_are_reported(tmp_path):
    assert "Cannot load the tokenizer" in run("check", tmp_path).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen on" in run("serve", tmp_path, "--port", taken.getsockname()[1]).stderr


def test_flags_win_over_variables_and_the_rest_goes_to_the_engine(monkeypatch):
    for name, value in {
        "MODEL": "m",
        "PORT": "1",
        "REPLAY": "true",
        "UPSTREAM": "http://a,http://b",
    }.items():
        monkeypatch.setenv(f"TOKENWAY_{name}", value)
    config = sources_of(parse_arguments(["serve", "--port", "2", "--", "--port", "3"])).load()
    (settings,) = config.models
    assert (settings.model, config.server.port, settings.replay, settings.engine_args) == (
        "m",
        2,
        True,
        ["--port", "3"],
    )
    assert [url.host for url in settings.upstream] == ["a", "b"]
    monkeypatch.setenv("TOKENWAY_PORT", "tcp://somewhere")
    with pytest.raises(SetupError, match="TOKENWAY_PORT"):
        sources_of(parse_arguments(["serve"])).load()


def test_the_docs_name_every_flag():
    docs = "".join(path.read_text(encoding="utf-8") for path in (models.ROOT / "docs").glob("*.md"))
    names = {*MODEL_FIELDS, *SERVER_FIELDS, *BatchOptions.model_fields} - {"model", "engine_args"}
    assert [name for name in names if f"`--{name.replace('_', '-')}" not in docs] == []


def test_a_mistyped_folder_is_called_one_and_the_nearest_is_named(tmp_path):
    (tmp_path / "my-model").mkdir()
    with pytest.raises(SetupError, match=f"no folder .* Did you mean {tmp_path}/my-model"):
        tokenway.load(tmp_path / "my-modle")


@pytest.mark.parametrize("flag", ["--help", "-h", "--help=all"])
def test_help_is_in_groups_with_the_server_first_and_the_limits_last(flag, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments(["serve", flag])
    text = capsys.readouterr().out
    headings = re.findall(r"^([A-Z].*):$", text, re.MULTILINE)
    assert (headings[0], headings[-2:]) == (
        "The server",
        ["Limits on connections", "Limits on a request"],
    )
    assert text.index("--port") < text.index("--upstream") < text.index("--max-body-bytes")


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ([], r"\d\d:\d\d:\d\d INFO +--swap-space is not needed"),
        (["--log-format", "json"], r'\{"time": .*"message": "--swap-space is not needed'),
    ],
)
@pytest.mark.slow
def test_a_terminal_gets_text_logs_unless_json_is_asked_for(flags, line, tmp_path):
    screen, terminal = pty.openpty()
    command = [*TOKENWAY, "serve", tmp_path / "missing", "--port", "0", "--swap-space", "4"]
    subprocess.run([*command, *flags], stderr=terminal, timeout=120)
    shown = os.read(screen, 4096).decode()
    os.close(terminal)
    os.close(screen)
    assert re.match(line, shown)


def test_a_name_in_a_text_log_cannot_start_a_line_or_steer_the_terminal():
    record = logging.makeLogRecord({"msg": "request", "fields": {"model": "a\n\x1b[2Jb"}})
    assert TextFormatter().format(record).endswith(r"request model=a\n\x1b[2Jb")
