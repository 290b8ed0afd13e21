import json
import re
import subprocess

import pytest

import tokenway
from tests.support import models
from tests.support.gateway import TOKENWAY
from tests.support.new_formats import FORMATS, new_model, source_of
from tests.support.parsing import calls, parse
from tests.support.requests import WEATHER, user
from tokenway.config.sources import Sources
from tokenway.formats.format_file import read_format_file

PAGE = (models.ROOT / "docs/extending.md").read_text(encoding="utf-8")
TAGGED = "calls: {shape: tagged, call: '<f {name}>{arguments}</f>', "


def test_the_file_in_the_docs_reads_the_output_in_the_docs(tmp_path):
    declaration, output = re.search(r"```yaml\n(.*?)```.*?```\n(.*?)\n```", PAGE, re.S).groups()
    (tmp_path / "format.yaml").write_text(declaration, "utf-8")
    model = new_model({}, format_file=str(tmp_path / "format.yaml"))
    reply = parse(model, output, tools=[WEATHER])
    assert (reply.reasoning, reply.content) == ("I need the weather.", "One moment.")
    assert (calls(reply), reply.malformed) == ([("get_weather", '{"city": "Paris"}')], [])


@pytest.mark.slow
def test_what_check_prints_can_be_saved_edited_and_passed_back(tmp_path):
    template, saved = tmp_path / "new.jinja", tmp_path / "format.yaml"
    template.write_text(source_of(**FORMATS["tags"]))
    command = [*TOKENWAY, "check", models.folder("qwen"), "--chat-template", template]
    printed = subprocess.run([*command, "--print-format"], capture_output=True, check=True).stdout
    assert subprocess.run(command, capture_output=True, check=True).stdout.endswith(printed)
    saved.write_bytes(printed.replace(b"ponder", b"wonder"))
    chat = tokenway.load(models.folder("qwen"), chat_template=template, format_file=saved)
    output = "<wonder>Hm.</wonder><run><tool id='get_weather'><set id=city>Oslo</set></tool></run>"
    reply = chat.parse(
        {"messages": [user("Go")], "tools": [WEATHER]}, models.encode("qwen", output)
    )
    assert (reply.reasoning, json.loads(reply.tool_calls[0].arguments)) == ("Hm.", {"city": "Oslo"})


def test_a_config_file_takes_it_for_each_model(tmp_path):
    (tmp_path / "config.yaml").write_text("models: [{model: a/b, format_file: /formats/b.yaml}]")
    (settings,) = Sources({}, tmp_path / "config.yaml").load().models
    assert settings.format_file == "/formats/b.yaml"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must be a mapping with `reasoning`, `calls` or both"),
        ("tools: {}", "`tools` is unknown"),
        ("calls: []", "from 1 to 16 formats"),
        ("calls: hermes", "`calls` must be a mapping of fields"),
        ("calls: {shape: tagged}", "`calls.call` is missing"),
        ("calls: [{shape: tagged, cal: x}]", "`calls[0].cal` is unknown; the fields are shape,"),
        ("calls: {shape: xml, call: x}", "`calls.shape`: Input should be 'json-object'"),
        ("calls: {shape: json-object, call: '{name} {arguments}'}", "must hold a JSON object"),
        ("calls: {shape: name-then-json, call: '<f>{nme}{arguments}'}", "cannot hold {nme}"),
        (TAGGED + "argument: '<a>{value}</a>'}", "`argument` must hold {key} before {value}"),
        (TAGGED + "argument: '{key}={value}'}", "must start and end with a tag"),
        (TAGGED + f"argument: '{'<a>' * 400}'}}", "at most 1000 characters"),
        ("reasoning:\n  answer: {content}", "`reasoning.answer` must be a text in quotes"),
        ("reasoning: {thought: '<t>{reasoning}'}", "needs a tag after {reasoning}"),
        ("reasoning: {thought: '<t>\\n{reasoning}</t>'}", "needs double quotes"),
        ("reasoning: {thought: “<t>{reasoning}</t>”}", "line 1"),
        ("reasoning:\n  thought: “<t>{reasoning}</t>”", "curly quotes"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, text, cause):
    (tmp_path / "format.yaml").write_text(text, "utf-8")
    with pytest.raises(tokenway.SetupError, match=r"format\.yaml") as refusal:
        read_format_file(tmp_path / "format.yaml")
    assert cause in refusal.value.message


def test_a_file_and_a_flag_for_the_same_part_conflict(tmp_path):
    (path := tmp_path / "format.yaml").write_text("reasoning: {thought: '<t>{reasoning}</t>'}")
    assert new_model({}, format_file=str(path), tool_call_parser="hermes").calls.name == "hermes"
    with pytest.raises(tokenway.SetupError, match="declares what --reasoning-parser names"):
        new_model({}, format_file=str(path), reasoning_parser="qwen3")
