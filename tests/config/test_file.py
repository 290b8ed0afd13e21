"""The file of `--config`: what it takes, what wins over it, and how it names a mistake."""

import pytest

from tests.support.manual import blocks_of
from tokenway.cli.main import parse_arguments, sources_of
from tokenway.core.errors import SetupError

TWO = """
port: 9000
replay: true
models:
  - model: org/a
    served-model-name: [größe, "claude-*"]
    upstream: [http://a:8000]
    default_chat_template_kwargs: {enable_thinking: false, since: 2026-01-01}
  - model: org/b
    revision: 1.10
    replay: no
    max_model_len: 32K
    tensor_parallel_size: 2
    enable_prefix_caching: false
    lora_modules: {sql: /adapters/sql}
keys:
  - {name: web, key: 0123, models: [größe], tokens_per_day: 50M}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *words):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return sources_of(parse_arguments(["serve", "--config", str(path), *words])).load()

    return load


def test_a_flag_at_the_top_is_for_every_model_that_does_not_set_it(load):
    config = load(TWO)
    a, b = config.models
    assert (config.server.port, a.replay, b.replay) == (9000, True, False)
    assert (a.names, b.names) == (["größe", "claude-*"], ["org/b"])
    assert a.default_chat_template_kwargs == {"enable_thinking": False, "since": "2026-01-01"}
    assert (b.revision, b.max_model_len, b.lora_modules[0].path) == ("1.10", 32768, "/adapters/sql")
    assert b.engine_args == ["--tensor-parallel-size", "2", "--no-enable-prefix-caching"]


def test_a_key_is_read_as_it_was_written(load):
    (quoted,), (bare,) = load(TWO.replace("0123", '"0123"')).keys, load(TWO).keys
    assert (bare, bare.quota.tokens_per_day) == (quoted, 50 * 2**20)


def test_a_flag_wins_over_a_variable_and_both_over_the_file(load, monkeypatch):
    monkeypatch.setenv("TOKENWAY_PORT", "1")
    monkeypatch.setenv("TOKENWAY_REPLAY", "true")
    assert (load(TWO).server.port, load(TWO, "--port", "2").server.port) == (1, 2)
    assert [model.replay for model in load(TWO).models] == [True, True]


def test_with_a_model_on_the_command_line_the_flags_are_its_alone(load):
    models = load(TWO, "org/c", "--strict").models
    assert [(m.model, m.strict) for m in models] == [
        ("org/c", True),
        ("org/a", False),
        ("org/b", False),
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("---" + text + "...\n").encode(),
        lambda text: text.replace("\n", "  # a comment\n").encode(),
        lambda text: text.replace("\n", "\n    ").encode(),
    ],
    ids=["Notepad", "document markers", "comments", "indented"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, save):
    saved, clean = load(save(TWO)), load(TWO)
    assert (saved.server, saved.models, saved.keys) == (clean.server, clean.models, clean.keys)


def test_entries_may_share_settings_through_an_anchor(load):
    _, b = load("models:\n- &a {model: a, strict: true}\n- {<<: *a, model: b}").models
    assert (b.model, b.strict) == ("b", True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "upstream:",
            "upstrem:",
            "(org/a): `upstrem`: there is no such setting. Did you mean `upstream`?",
        ),
        ("models:\n", "modles:\n", "`modles`: there is no such setting. Did you mean `models`?"),
        (
            "tokens_per_day",
            "tokens_a_day",
            "(web): `tokens_a_day`: there is no such setting. Did you mean `tokens_per_day`?",
        ),
        ("tensor_parallel_size", "tensor_parallel", "Did you mean `tensor_parallel_size`?"),
        ("32K", "lots", "models[1] (org/b): `max_model_len`: "),
        ("http://a:8000", "a", "models[0] (org/a): `upstream`: "),
        ("models: [größe]", "models: ", "keys[0] (web): `models` is empty"),
        ("50M", "", "keys[0] (web): `tokens_per_day` is empty"),
        ("tokens_per_day: 50M", "tokens_per_minute: null", "`tokens_per_minute` is empty"),
        ("tokens_per_day: 50M", 'requests_per_minute: ""', "`requests_per_minute` is empty"),
        ("replay: true", "api_key:", "`api_key` is empty"),
        ("replay: true", "api-key-file:", "`api_key_file` is empty"),
        ("50M", "0", "keys[0] (web): `tokens_per_day`: "),
        ("replay: no", "port: 1", "models[1] (org/b): `port` is for the whole server"),
        (
            "replay: no",
            "override_generation_config: {temprature: 1}",
            "Did you mean `temperature`?",
        ),
        ("replay: no", "served_model_name: größe", "'größe' is taken by"),
        ("replay: no", "revision: main", "line 11: `revision` is given twice"),
        ("replay: true", "tool_server: demo", "Run the tools in the client"),
        ("- model: org/b", "- strict: true", "models[1]: `model`: "),
        ('"claude-*"', "*-mini", "line 6: a value that starts with * needs quotes"),
        ("    replay: no", "\treplay: no", "line 11: YAML takes no tab here"),
        ("port: ", "port:\xa0", "line 2: YAML takes no no-break space"),
        ("key: 0123", "key: 0123, key_env: A", "keys[0] (web): give exactly one of"),
        ("key: 0123", "key_env: NOT_SET", "the variable NOT_SET is not set"),
        ("key: 0123", 'key: "0123', "line "),
    ],
)
def test_a_mistake_is_named_with_its_entry_and_field_and_shows_no_key(
    load, tmp_path, old, new, message
):
    with pytest.raises(SetupError) as refusal:
        load(TWO.replace(old, new))
    said = refusal.value.message.replace(str(tmp_path), "")
    assert message in said
    assert "0123" not in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"- model: a", "must be a mapping"),
        (b"models: []", "must list at least one entry"),
        (b"model: a\nkeys:\n", "must list at least one entry"),
        (b"port: 1", "Name a MODEL"),
        (TWO.encode("utf-16"), "Save it as UTF-8"),
        (TWO.encode("cp1252"), "Save it as UTF-8"),
        (b"#" * (5 << 20), "over the limit"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_used_says_why(load, content, message):
    with pytest.raises(SetupError, match=message):
        load(content)


def test_the_file_in_the_docs_loads(load, monkeypatch):
    monkeypatch.setenv("OPS_KEY", "sk-ops")
    (example,) = (block for block in blocks_of("docs/operations.md") if block.file == "team.yaml")
    assert [model.name for model in load(example.code).models] == ["chat", "embed"]
