import hashlib
import re
import signal

from prometheus_client.parser import text_string_to_metric_families

from tests.support import models
from tests.support.deployment import new_key
from tests.support.gateway import NAME, Client, in_thread, serve, wait_for
from tokenway.core import metrics

CHAT = "/v1/chat/completions"


def line_of(team, response):
    (entry,) = wait_for(lambda: team.logged("request", request_id=response.headers["x-request-id"]))
    return entry


def values_of(client, label):
    families = text_string_to_metric_families(client.http.get("/metrics").text)
    return {sample.labels.get(label) for f in families for sample in f.samples} - {None, ""}


def test_a_request_is_known_by_its_key_and_model(team, replica):
    client = team.add_key(new_key())
    response = client.try_chat(model="claude-x", max_tokens=3)
    usage, entry = response.json()["usage"], line_of(team, response)
    facts = {
        "key": client.name,
        "model": NAME,
        "replica": replica.url,
        "finish_reason": "length",
        "prompt_tokens": usage["prompt_tokens"],
        "output_tokens": 3,
    }
    assert {name: entry[name] for name in facts} == facts
    labels = f'key="{client.name}",model="{NAME}"'
    series = {
        f'tokenway_requests_total{{route="{CHAT}",status="200",{labels}}}': 1,
        f"tokenway_prompt_tokens_total{{{labels}}}": usage["prompt_tokens"],
        f"tokenway_output_tokens_total{{{labels}}}": 3,
    }
    assert {name: team.admin.metric(name) for name in series} == series


def test_refusals_have_their_route_and_no_tokens(team):
    client = team.add_key(new_key(requests_per_minute=1))
    stranger = team.client({"name": "nobody", "key": "sk-secret-mistyped"})
    responses = [stranger.try_chat(), client.try_chat(model="private"), client.try_chat(model="?")]
    assert team.admin.metric(f'tokenway_prompt_tokens_total{{key="{client.name}"}}') == 0
    client.chat()
    entries = [line_of(team, response) for response in (*responses, client.try_chat())]
    found = [(e["status"], e.get("key", ""), e.get("model", "")) for e in entries]
    assert found == [
        (401, "", ""),
        (503, client.name, "private"),
        (404, client.name, ""),
        (429, client.name, NAME),
    ]
    assert {(entry["route"], entry.get("prompt_tokens", 0)) for entry in entries} == {(CHAT, 0)}
    for status, key, model in found:
        labels = f'route="{CHAT}",status="{status}",key="{key}",model="{model}"'
        assert team.admin.metric(f"tokenway_requests_total{{{labels}}}") >= 1


def test_no_key_is_in_the_log_or_the_metrics(team):
    for key in ("sk-secret-in-plain", "sk-secret-without-a-name", "sk-secret-mistyped"):
        response = team.client({"name": "", "key": key}).http.get(f"/v1/models?key={key}")
        line_of(team, response)
        shown = response.text + team.process.log + team.admin.http.get("/metrics").text
        assert "sk-secret" not in shown
        assert hashlib.sha256(key.encode()).hexdigest()[:8] not in shown


def test_a_named_key_sees_the_series_of_no_other_key_or_model(team):
    client = team.add_key(new_key(models=["other"]))
    client.chat(model="other")
    team.admin.chat(model="other")
    wait_for(lambda: {"ops", client.name} <= values_of(team.admin, "key"))
    assert (values_of(client, "key"), values_of(client, "model")) == ({client.name}, {"other"})


def test_an_unnamed_key_sees_no_count_or_name_of_another_key(team):
    client = team.add_key(new_key())
    unnamed = team.client({"name": "", "key": "sk-secret-without-a-name"})
    before = unnamed.metric("tokenway_output_tokens_total")
    client.chat(max_tokens=5)
    assert unnamed.metric("tokenway_output_tokens_total") == before
    status = unnamed.http.get("/status")
    assert values_of(unnamed, "key") == {status.json()["key"]["name"]}
    assert client.name not in status.text
    assert {NAME, "other", "private", "embed"} <= values_of(unnamed, "model")


def test_without_named_keys_each_gets_the_totals_but_no_other_keys_series(replica):
    keys = ["first", "second", "third"]
    with in_thread("qwen", upstream=[replica.url], api_key=keys) as first:
        before = first.metric("tokenway_output_tokens_total")
        for tokens, key in enumerate(keys, 1):
            client = Client(first.port, key)
            client.chat(max_tokens=tokens)
            client.http.close()
        name = first.http.get("/status").json()["key"]["name"]
        assert values_of(first, "key") == {name}
        assert first.metric(f'tokenway_output_tokens_total{{key="{name}"}}') == 1
        assert first.metric("tokenway_output_tokens_total") == before + 6
        series = [line.rpartition(" ")[0] for line in first.http.get("/metrics").text.splitlines()]
        counted = [one for one in series if one.startswith("tokenway_")]
        assert len(counted) == len(set(counted))  # Prometheus would drop a repeat.


def test_anthropics_client_gets_every_field_of_a_model_that_its_types_require(team):
    from anthropic.types import ModelInfo

    sdk, cards = team.admin.anthropic, team.admin.http.get("/v1/models").json()["data"]
    page = sdk.models.list()
    assert [model.id for model in page] == [card["id"] for card in cards]
    assert (page.first_id, page.last_id, page.has_more) == (NAME, cards[-1]["id"], False)
    for model in (*page, sdk.models.retrieve("claude-x")):
        ModelInfo.model_validate(model.to_dict())
        assert (model.display_name, model.max_input_tokens) == (model.id, model.max_model_len)
        assert model.created_at.timestamp() == model.created


def test_a_name_stays_text_everywhere(team):
    name = 'größe "{a}", \\ \'; -- 🙂'
    client = team.add_key(new_key(name=name, requests_per_minute=1))
    assert line_of(team, client.try_chat())["key"] == name
    assert repr(name) in client.try_chat().json()["error"]["message"]
    assert values_of(client, "key") == {name}
    assert client.http.get("/v1/usage").json()["data"][0]["key"] == name


def test_the_docs_give_every_metric_with_its_labels():
    page = (models.ROOT / "docs/reference.md").read_text(encoding="utf-8")
    documented = {
        name.removesuffix("_total"): re.findall(r"`(\w+)`", labels)
        for name, labels in re.findall(r"^\| `(tokenway_\w+)` \|(.*?)\|", page, re.M)
    }
    defined = [value for value in vars(metrics).values() if hasattr(value, "_labelnames")]
    assert documented == {metric._name: list(metric._labelnames) for metric in defined}


def test_sighup_without_a_file_is_a_line_in_the_log():
    with serve("qwen", "--engine", "none", "--log-format", "text") as process:
        process.wait().popen.send_signal(signal.SIGHUP)
        wait_for(lambda: re.search(r"^[\d:]{8} INFO +SIGHUP: there is no", process.log, re.M))
        assert process.client.render()["token_ids"]
        wait_for(lambda: f"status=200 key=anonymous model={NAME}" in process.log)
