"""`tokenway export` and `GET /export`, and that `datasets` loads what they write."""

import json
import sys

import datasets
import pytest

from tests.support.gateway import Client, free_port, in_thread
from tests.support.requests import WEATHER
from tests.support.sessions import CALL, Episode, experts_of, rows_for, tell_experts, tell_policy
from tokenway.cli.main import main
from tokenway.sessions.training_files import JsonLines
from tokenway.sessions.visible import VisibleSessions


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its sessions differ in which fields are null, and in their metadata's names and types."""
    store = f"sqlite:///{tmp_path_factory.mktemp('export')}/store.db"
    with in_thread("qwen", record="sessions", store=store, api_key=["one", "two"]) as client:
        with pytest.MonkeyPatch.context() as patch:
            tell_experts(patch, client.engine)
            loop = Episode(client, "loop", tools=[WEATHER]).ask(CALL).ask("Warm")
        loop.patch("/calls/0", reward=0.5, rewards={"format": 1})
        episodes = [
            loop,
            Episode(client, "choices").ask("One", n=70),
            Episode(client, "bare").ask("One", logit_bias={"7": 2}, seed=-(2**62)),
        ]
        client.http.patch(
            "/sessions/loop",
            json={"reward": 1, "rewards": {"tests": 2}, "group": "g", "metadata": {"task": 7}},
        )
        client.http.patch("/sessions/choices", json={"metadata": {"task": "é", "tags": ["a"]}})
        Episode(Client(client.port, "two"), "loop").post()
        client.store = store
        client.rows = [row for episode in reversed(episodes) for row in episode.trajectories()]
        yield client


@pytest.fixture
def export(server, monkeypatch):
    """Returns the exit status, or the error."""

    def export(*words):
        source = [] if {"--store", "--url"} & {*words} else ["--url", f"{server.url}/v1"]
        monkeypatch.setattr(sys, "argv", ["tokenway", "export", *map(str, [*words, *source])])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code

    monkeypatch.setenv("TOKENWAY_API_KEY", "one")
    return export


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def load(kind, path):
        options = {"split": "train", "cache_dir": str(tmp_path / "cache")}
        return list(datasets.load_dataset(kind, data_files=str(path), **options))

    return load


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize(("kind", "name"), [("json", "out.jsonl"), ("parquet", "out.parquet")])
def test_datasets_loads_the_keys_trajectories(server, export, load, tmp_path, kind, name):
    assert export(tmp_path / name) == 0
    for row, expected in zip(load(kind, tmp_path / name), server.rows, strict=True):
        assert row == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-9)}
    assert experts_of(row).tolist() == rows_for(row["token_ids"])[:-1].tolist()
    assert list(map(bool, row["sampling_mask"])) == row["loss_mask"]


def test_datasets_loads_a_long_file_whose_first_rows_have_nulls(server, load, tmp_path):
    long = server.rows[0] | {name: server.rows[0][name] * 500 for name in ("token_ids", "logprobs")}
    with (tmp_path / "long.jsonl").open("wb") as output:
        file = JsonLines(output)
        for row in [long] * (11_000_000 // len(json.dumps(long, separators=",:"))) + server.rows:
            file.add(row)
        file.finish()
    rows = [row for row in load("json", tmp_path / "long.jsonl") if row["session"] != "bare"]
    assert len(rows) == len(server.rows) - 1
    assert [(row["reward"], row["metadata"]) for row in rows if row["reward"]] == [(1, {"task": 7})]


@pytest.mark.parametrize(
    ("flags", "sessions"),
    [
        (["--rewarded"], {"loop"}),
        (["--group", "g"], {"loop"}),
        (["--group", "g", "--session", "bare", "--session", "loop"], {"loop"}),
        (["--search", "TAGS"], {"choices"}),
        (["--session", "bare", "--session", "loop"], {"bare", "loop"}),
    ],
)
def test_sessions_are_chosen_by_flags(server, export, capsys, flags, sessions):
    assert export("-", *flags) == 0
    written = capsys.readouterr()
    expected = [row for row in server.rows if row["session"] in sessions]
    assert rows_of(written.out) == expected
    assert f"trajectories: {len(expected)}, sessions: {len(sessions)}" in written.err


@pytest.mark.parametrize("source", ["--url", "--store"])
def test_an_export_goes_on_from_its_cursor_and_chooses_by_version_and_by_a_calls_reward(
    export, capsys, tmp_path, monkeypatch, source
):
    def exported(*flags):
        assert export("-", source, client.url if source == "--url" else store, *flags) == 0
        written = capsys.readouterr()
        rows = [(row["session"], row["index"]) for row in rows_of(written.out)]
        return rows, written.err.split()[-1]

    monkeypatch.delenv("TOKENWAY_API_KEY")
    store = f"sqlite:///{tmp_path}/store.db"
    with in_thread("qwen", record="sessions", store=store) as client:
        tell_policy(monkeypatch, client.engine, *[(None, version) for version in "11223"])
        old, mixed = Episode(client, "old").ask(), Episode(client, "mixed").ask().ask()
        new = Episode(client, "new").ask(n=2)
        old.patch(closed=True)
        rows, cursor = exported("--closed")
        assert rows == [("old", 0)]
        mixed.patch(closed=True)
        assert exported("--cursor", cursor)[0] == [("mixed", 0)]
        assert exported("--weight-version", "2")[0] == [("new", 0)]
        both = exported("--weight-version", "1", "--weight-version", "2")[0]
        assert both == [("new", 0), ("mixed", 0), ("old", 0)]
        new.patch("/calls/1", reward=1)
        assert exported("--rewarded")[0] == [("new", 1)]


def test_a_store_gives_every_keys_sessions_without_a_server(server, export, capsys):
    assert export("-", "--store", server.store) == 0
    others, *own = rows_of(capsys.readouterr().out)
    assert own == server.rows
    assert others["key"] != own[0]["key"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--session", "loop", "--session", "none"], "none: This key has no session"),
        (["--key", "another"], "No trajectory fits --key"),
        (["--session", "bare", "--rewarded"], "No trajectory fits --rewarded and --session"),
        (["--weight-version", "7"], "No trajectory fits --weight-version"),
        (["--session", "bare", "--closed"], "give no --session"),
        (["--store", "memory"], "only the server can read its memory"),
        (["--session", "../usage"], "A session's id has"),
        (["--api-key", "wrong"], "Send a valid API key"),
        (["--url", "CLOSED"], "Cannot read from"),
        (["--store", "sqlite:///none.db"], "there is no file"),
        (["--store", "sqlite:///none.db", "--url", "CLOSED"], "not both"),
        (["--format", "parquet"], "`parquet` extra"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_old_file(
    export, tmp_path, monkeypatch, flags, cause
):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "out.jsonl").write_text("old")
    closed = f"http://127.0.0.1:{free_port()}"
    assert cause in export(path, *(flag.replace("CLOSED", closed) for flag in flags))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_server_without_sessions_leaves_a_good_file_as_it_is(export, tmp_path):
    (path := tmp_path / "train.jsonl").write_text("good")
    with in_thread("qwen", record="sessions") as empty:
        assert "There is no session to export" in export(path, "--url", empty.url)
    assert path.read_text() == "good"


def test_an_export_keeps_a_files_mode_and_never_replaces_a_store(server, export, tmp_path):
    (path := tmp_path / "private.jsonl").touch(0o600)
    assert (export(path), path.stat().st_mode & 0o777) == (0, 0o600)
    store = server.store.removeprefix("sqlite:///")
    assert "is a database" in export(store, "--store", server.store)
    assert Episode(server, "bare").chains() == [[0]]


@pytest.mark.parametrize(
    "query",
    [{}, {"rewarded": True}, {"group": "g"}, {"search": "TAGS"}, {"session": ["bare", "loop"]}],
)
def test_the_route_gives_the_commands_file_and_counts(server, export, capsys, query):
    flags = []
    for name, value in query.items():
        for each in value if isinstance(value, list) else [value]:
            flags += [f"--{name}"] if each is True else [f"--{name}", each]
    assert export("-", *flags) == 0
    written, response = capsys.readouterr(), server.http.get("/export", params=query)
    assert response.text == written.out
    assert response.headers["x-tokenway-export"] == written.err.strip()


@pytest.mark.parametrize(
    ("query", "status", "cause"),
    [
        ("session=none", 404, "none: This key has no session"),
        ("key=another", 404, "no trajectory to export"),
        ("closed=true", 404, "no trajectory to export"),
        ("session=bare&closed=true", 400, "give no `session`"),
        ("closed=false&cursor=1", 400, "for closed sessions"),
        ("session=a/b", 400, "A session's id has"),
        ("format=parquet", 400, "format"),
    ],
)
def test_the_route_names_the_cause_of_a_failure(server, query, status, cause):
    response = server.http.get(f"/export?{query}")
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True)


def test_the_route_goes_on_without_a_session_that_is_removed_meanwhile(monkeypatch):
    async def remove_first(sessions, id, query, trajectories=VisibleSessions.trajectories):
        if id == "gone":
            await sessions.delete(id, query)
        return await trajectories(sessions, id, query)

    monkeypatch.setattr(VisibleSessions, "trajectories", remove_first)
    with in_thread("qwen", record="sessions") as client:
        for id in "old", "gone", "new":
            Episode(client, id).ask()
        response = client.http.get("/export")
    assert [row["session"] for row in rows_of(response.text)] == ["new", "old"]
    assert response.headers["x-tokenway-export"].endswith("sessions removed meanwhile: 1")


def test_the_route_refuses_a_file_over_its_limit_and_names_the_command():
    with in_thread("qwen", record="sessions", max_reply_bytes=4000) as client:
        small, _ = Episode(client).ask(), Episode(client).ask(n=5)
        refusal = client.http.get("/export")
        assert (refusal.status_code, "`tokenway export`" in refusal.text) == (400, True)
        assert rows_of(client.http.get(f"/export?session={small.id}").text) == small.trajectories()
