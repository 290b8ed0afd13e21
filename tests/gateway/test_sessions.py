"""Sessions and replay in the store: across keys, workers, gateways, restarts and failures."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from itertools import cycle
from types import SimpleNamespace

import agents
import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tests.support import models
from tests.support.deployment import ADMIN, Deployment, model_entry, new_key
from tests.support.gateway import NAME, events_of, in_thread, signal_each, wait_for
from tests.support.replica import FakeReplica
from tests.support.requests import WEATHER, user
from tests.support.sessions import CALL, Episode, Trainer, run_across, sunset, trained
from tests.support.valkey import ValkeyServer

ANSWER = "<think>\nSo\n</think>\n\nIt is sunny."
LOOP = [CALL, CALL.replace("Paris", "Oslo"), ANSWER]
ANN, BOB = new_key(), new_key()


@pytest.fixture(scope="module")
def engine():
    with FakeReplica("qwen", ANSWER) as replica:
        yield replica


def config_of(engine, store, **more):
    models = [model_entry(NAME, engine)]
    return {"models": models, "keys": [ANN, BOB], "store": store, "record": "sessions", **more}


@pytest.fixture(scope="module")
def fleet(engine, tmp_path_factory):
    """Two gateway processes that share a Valkey."""
    folder = tmp_path_factory.mktemp("fleet")
    with ExitStack() as running:
        config = config_of(engine, running.enter_context(ValkeyServer()).start().url)
        gateways = [running.enter_context(Deployment(folder / n, config)) for n in "ab"]
        yield [gateway.wait() for gateway in gateways]


@pytest.fixture
def pair(url):
    """Two gateways on either store."""
    with ExitStack() as running:
        options = {"record": "sessions", "replay": True, "store": url}
        yield [running.enter_context(in_thread("qwen", **options)) for _ in range(2)]


@asynccontextmanager
async def round_robin(gateways):
    """A load balancer. It yields its address, and the gateway that got each request."""
    turns, balancer = cycle(gateways), SimpleNamespace(used=[])

    async def forward(request):
        balancer.used.append(gateway := next(turns))
        url, body = gateway.admin.url + request.path_qs, await request.read()
        async with aiohttp.request("POST", url, data=body, headers=request.headers) as reply:
            data = await reply.read()
            return web.Response(body=data, status=reply.status, content_type=reply.content_type)

    await (runner := web.ServerRunner(web.Server(forward))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    balancer.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield balancer
    finally:
        await runner.cleanup()


def get_weather(city: str) -> str:
    """Get the weather."""
    return f"Sunny in {city}"


async def run_agents_sdk(base_url, model_class):
    async with openai.AsyncOpenAI(base_url=f"{base_url}/v1", api_key=ANN["key"]) as client:
        tools = [agents.function_tool(get_weather)]
        agent = agents.Agent("forecaster", tools=tools, model=model_class(NAME, client))
        config = agents.RunConfig(tracing_disabled=True)
        return (await agents.Runner.run(agent, "Paris or Oslo?", run_config=config)).final_output


async def run_anthropic_sdk(base_url, stream):
    @anthropic.beta_async_tool(name="get_weather")
    async def weather(city: str) -> str:
        """Get the weather."""
        return get_weather(city)

    async with anthropic.AsyncAnthropic(base_url=base_url, api_key=ANN["key"]) as client:
        messages = [user("Paris or Oslo?")]
        runner = client.beta.messages.tool_runner(
            model=NAME, max_tokens=200, tools=[weather], messages=messages, stream=stream
        )
        return (await runner.until_done()).content[-1].text


@pytest.mark.deploy
@pytest.mark.parametrize(
    ("agent", "variant"),
    [
        pytest.param(run_agents_sdk, agents.OpenAIResponsesModel, id="agents-responses"),
        pytest.param(run_agents_sdk, agents.OpenAIChatCompletionsModel, id="agents-chat"),
        pytest.param(run_anthropic_sdk, False, id="anthropic"),
        pytest.param(run_anthropic_sdk, True, id="anthropic-streamed"),
    ],
)
def test_an_sdks_tool_loop_over_two_gateways_is_one_trajectory(fleet, engine, run, agent, variant):
    episode, engine.next_scripts = Episode(fleet[1].client(ANN)), list(LOOP)

    async def loop():
        async with round_robin(fleet) as balancer:
            assert await agent(balancer.url + episode.prefix, variant) == "It is sunny."
            # Anthropic's runner first asks for a thread, and is told to do without.
            assert balancer.used[-3:] in ([*fleet, fleet[0]], [fleet[1], *fleet])

    run(loop())
    (trajectory,) = episode.trajectories()
    prompts = [trajectory["token_ids"][: call["start"]] for call in trajectory["calls"]]
    assert prompts == [request["token_ids"] for request in engine.requests[-3:]]
    decode = models.files("qwen").vocabulary.decode
    assert decode(trained(trajectory)) == "".join(f"{step}<|im_end|>" for step in LOOP)
    assert "Sunny in Oslo" in decode(trajectory["token_ids"])


@pytest.mark.deploy
def test_a_session_is_its_keys_and_an_admins(fleet):
    ann, bob, admin = (fleet[0].client(key) for key in (ANN, BOB, ADMIN))
    path = (episode := Episode(ann).ask()).prefix
    for method, route in (
        ("GET", ""),
        ("GET", "/trajectories"),
        ("GET", "/calls/0"),
        ("PATCH", ""),
        ("DELETE", ""),
    ):
        for query in {}, {"key": ann.name}:
            assert bob.http.request(method, path + route, params=query, json={}).status_code == 404
    assert bob.http.get("/sessions", params={"key": ann.name}).json()["data"] == []
    assert bob.http.get("/sessions").json()["data"] == []
    assert Episode(admin, episode.id).get() == episode.get()

    bobs = Episode(bob, episode.id).ask()
    assert bobs.chains() == episode.chains() == [[0]]
    assert admin.status(path) == 400
    assert Episode(admin, episode.id).get(key=bob.name) == bobs.get()
    newest = admin.http.get("/sessions", params={"limit": 2}).json()["data"]
    assert [session["key"] for session in newest] == [bob.name, ann.name]
    assert admin.http.delete(path, params={"key": bob.name}).json()["deleted"]
    assert (bob.status(path), ann.status(path)) == (404, 200)
    assert admin.http.patch(path, params={"key": bob.name}, json={"closed": True}).is_success
    assert [Trainer(each).fetch() for each in (ann, bob, admin)] == [[], [episode.id], [episode.id]]
    assert fleet[0].logged("request", session=episode.id, key=bob.name)


@pytest.mark.slow
def test_a_reply_that_was_finished_survives_sigkill_and_a_new_secret(engine, url, tmp_path):
    config = config_of(engine, url, workers=2)
    with Deployment(tmp_path / "first", config) as first:
        episode = Episode(first.wait().client(ANN)).ask().ask().ask()
        trainer = Trainer(episode.client)
        assert trainer.fetch() == []
        closed = [Episode(first.client(ANN)).patch(closed=True)["id"] for _ in range(6)]
        assert trainer.fetch() == closed
        unseen = Episode(first.client(ANN)).patch(closed=True)["id"]
        body = {"model": NAME, "messages": episode.messages, "stream": True}
        family = first.process.family()
        path = f"{episode.prefix}/v1/chat/completions"
        with episode.client.http.stream("POST", path, json=body) as reply:
            next(line for line in reply.iter_lines() if '"finish_reason":"stop"' in line)
            signal_each(family, signal.SIGKILL)
    changed = ANN | {"key": "sk-another"}
    with Deployment(tmp_path / "second", config | {"workers": 1, "keys": [changed]}) as second:
        episode.client, episode.outputs = second.wait().client(changed), []
        episode.messages += episode.messages[-2:]
        assert episode.post().status_code == 200
        assert episode.chains() == [[0, 1, 2, 3, 4]]
        trainer.client = episode.client
        episode.patch(closed=True)
        assert trainer.fetch() == [unseen, episode.id]


def test_calls_that_end_side_by_side_on_two_gateways_are_all_kept(pair):
    def talk(number):
        episode = Episode(pair[0], "shared")
        for step in range(3):
            episode.client = pair[(number + step) % 2]
            episode.ask().client.http.patch("/sessions/shared", json={"metadata": {number: step}})
        return episode.prompts[-1] + episode.outputs[-1]

    with ThreadPoolExecutor(6) as threads:
        sequences = list(threads.map(talk, range(6)))
    first, second = (Episode(client, "shared").trajectories() for client in pair)
    assert first == second
    assert sorted(trajectory["token_ids"] for trajectory in first) == sorted(sequences)
    assert first[0]["metadata"] == dict.fromkeys("012345", 2)


def test_a_trainer_gets_all_that_is_closed_side_by_side_on_two_gateways(url, pair):
    def roll_out(number):
        episode = Episode(pair[number % 2]).ask()
        episode.client = pair[number // 2 % 2]
        return episode.patch(reward=1, closed=True)["id"]

    trainer, fetched, gateways = Trainer(pair[0], limit=2), [], cycle(pair)
    with ThreadPoolExecutor(4) as threads:
        rollouts = [threads.submit(roll_out, number) for number in range(16)]
        for rollout in rollouts:
            rollout.result()
            trainer.client = next(gateways)
            fetched += trainer.fetch()
    assert sorted(fetched) == sorted(rollout.result() for rollout in rollouts)
    last = Episode(pair[0]).patch(closed=True)["id"]
    with in_thread("qwen", record="sessions", store=url) as trainer.client:
        assert trainer.fetch() == [last]


def test_a_session_that_another_gateway_closes_takes_no_running_or_further_call(pair):
    episode = Episode(pair[0]).ask()
    running = run_across(episode, lambda: Episode(pair[1], episode.id).patch(closed=True))
    for response in running, episode.post():
        assert response.json()["error"]["code"] == "session_closed"
    assert episode.chains() == [[0]]


def test_a_gateway_sees_that_another_has_deleted_a_session_and_begun_it_again(pair):
    old = Episode(pair[0]).ask()
    for calls in 1, 2, 1:
        assert pair[1].http.delete(old.prefix).status_code == 200
        new = Episode(pair[1], old.id)
        for _ in range(calls):
            new.ask()
        new.client = pair[0]
        assert new.chains() == [[*range(calls)]]


def test_replay_without_a_session_works_across_gateways(pair):
    episode = Episode(pair[0], is_named=False, tools=[WEATHER])
    for step, script in enumerate([[CALL], sunset("qwen")]):
        episode.ask(*script).client = pair[1 - step]
    sequence = episode.prompts[0] + episode.outputs[0]
    assert episode.prompts[1][: len(sequence)] == sequence


@pytest.mark.deploy
@pytest.mark.parametrize("record", ["sessions", "all"])
def test_without_the_store_a_recorded_request_is_a_503_and_leaves_no_hole(valkey, record):
    with in_thread("qwen", record=record, replay=True, store=valkey.url) as client:
        episode = Episode(client, is_named=record == "sessions").ask("One")
        client.engine.play(["Two", 0.5])
        with ThreadPoolExecutor(2) as threads:
            running = [threads.submit(episode.post, stream=stream) for stream in (False, True)]
            wait_for(lambda: client.engine.running == 2)
            valkey.client.execute_command("ACL", "SETUSER", "default", "-@scripting")
            try:
                buffered, streamed = (each.result() for each in running)
                client.engine.play()
                later, unrecorded = episode.post(), client.try_chat(messages=episode.messages)
                assert client.render(messages=episode.messages)["replayed_tokens"] == 0
            finally:
                valkey.client.execute_command("ACL", "SETUSER", "default", "+@all")
        assert (buffered.status_code, later.status_code) == (503, 503)
        assert events_of(streamed)[-1]["error"]["code"] == "store_unavailable"
        assert '"finish_reason":"stop"' not in streamed.text
        assert unrecorded.status_code == (200 if record == "sessions" else 503)
        assert len(client.engine.requests) == (record == "sessions")
        wait_for(lambda: client.status("/sessions") == 200)
        assert episode.ask("Two").chains() == [[0, 1]]
