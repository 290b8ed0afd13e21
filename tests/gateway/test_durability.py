"""What was acknowledged outlasts kills and restarts, and what is to be forgotten does not."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.support import models
from tests.support.deployment import Deployment, model_entry, usage_of
from tests.support.gateway import NAME, TOKENWAY, Process, free_port, wait_for
from tests.support.requests import assistant, user
from tests.support.responses import PATH
from tests.support.sessions import Episode
from tests.support.valkey import ValkeyServer

pytestmark = pytest.mark.slow


def serve(replica, port, environment, *flags):
    own = ["--served-model-name", NAME, "--upstream", replica.url, "--record", "sessions"]
    command = [*TOKENWAY, "serve", models.folder("qwen"), "--port", port, *own, *flags]
    return Process(command, port, {name: str(value) for name, value in environment.items()})


def test_without_a_flag_all_is_kept_in_a_private_file_for_the_port(replica, tmp_path):
    port, home = free_port(), {"XDG_STATE_HOME": "", "HOME": tmp_path}
    file = tmp_path / f".local/state/tokenway/{port}.db"
    with serve(replica, port, home) as first:
        episode = Episode(first.wait().client).ask()
        response, usage = first.client.ok(PATH, input="Hi"), usage_of(first.client)
        assert str(file) in first.log
    assert [path.stat().st_mode & 0o077 for path in (file, file.parent)] == [0, 0]
    with serve(replica, port, {"XDG_STATE_HOME": file.parents[1]}, "--workers", 2) as second:
        episode.client = second.wait().client
        assert second.client.http.get(f"{PATH}/{response['id']}").json() == response
        assert usage_of(second.client) == usage != {}
        assert episode.ask().chains() == [[0, 1]]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_place_that_cannot_be_written_stops_the_start(replica, tmp_path, workers):
    (tmp_path / "file").touch()
    (tmp_path / f"tokenway/{(port := free_port())}.db").mkdir(parents=True)
    place = tmp_path / "file" if workers == 1 else tmp_path
    with serve(replica, port, {"XDG_STATE_HOME": place}, "--workers", workers) as process:
        assert process.popen.wait(60) == 1
        assert "--store" in process.log.splitlines()[-1]


def test_workers_that_share_memory_leave_no_text_when_they_are_killed(replica, tmp_path):
    places, flags = {"TMPDIR": tmp_path, "XDG_STATE_HOME": tmp_path}, ["--workers", 2]
    with serve(replica, free_port(), places, *flags, "--store", "memory") as first:
        client = first.wait().client
        wait_for(lambda: len(first.listeners()) == 2, 60)
        client.http.headers["connection"] = "close"
        path = f"{PATH}/{client.ok(PATH, input='A private prompt')['id']}"
        assert {client.status(path) for _ in range(12)} == {200}
    (left,) = tmp_path.glob("tokenway-*")
    assert not [file for file in left.iterdir() if b"A private prompt" in file.read_bytes()]
    with serve(replica, free_port(), places, *flags, "--store", "memory") as second:
        second.wait()
        assert not left.exists()
        assert not (tmp_path / "tokenway").exists()


class Agent:
    """It makes random calls, and keeps all that the server has acknowledged."""

    def __init__(self, seed):
        self.chance, self.name = random.Random(seed), f"agent-{seed}"
        self.histories, self.calls, self.rewards, self.responses = {}, [], {}, []
        self.given = 0

    def act(self, client):
        id = f"{self.name}-{self.chance.randrange(6)}"
        action = self.chance.choice([self.call, self.call, self.reward, self.respond])
        with suppress(httpx.TransportError):
            action(client, id)

    def call(self, client, id):
        history = [*self.histories.get(id, [])[-6:], user(f"Step {self.chance.random()}")]
        path = f"/sessions/{id}/v1/chat/completions"
        if (reply := client.post(path, messages=history, return_token_ids=True)).is_success:
            (choice,) = reply.json()["choices"]
            self.histories[id] = [*history, assistant(choice["message"]["content"])]
            self.calls.append((id, reply.json()["prompt_token_ids"], choice["token_ids"]))

    def reward(self, client, id):
        """They only rise, since one that was not acknowledged may have been stored too."""
        self.given += 1
        if client.http.patch(f"/sessions/{id}", json={"reward": self.given}).is_success:
            self.rewards[id] = self.given

    def respond(self, client, _):
        if (reply := client.post(PATH, input="Hi")).is_success and reply.json()["store"]:
            self.responses.append(reply.json())

    def check(self, client):
        trained = set()
        for id in self.histories:
            assert (Episode(client, id).get()["reward"] or 0) >= self.rewards.get(id, 0)
            for row in Episode(client, id).get("/trajectories")["data"]:
                for call in row["calls"]:
                    if all(row["loss_mask"][call["start"] : call["end"]]):
                        trained.add((id, *row["token_ids"][: call["end"]]))
        assert {(id, *prompt, *output) for id, prompt, output in self.calls} <= trained
        for response in self.responses:
            assert client.http.get(f"{PATH}/{response['id']}").json() == response


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("valkey", marks=pytest.mark.deploy)])
def test_random_calls_rewards_kills_and_restarts_lose_nothing(replica, tmp_path, kind):
    chance, agents = random.Random(kind), [Agent(seed) for seed in range(4)]

    def work(agent, client, is_over):
        for _ in range(5000):
            if not is_over.wait(0.01):
                agent.act(client)

    with ExitStack() as running:
        store, valkey = f"sqlite:///{tmp_path}/store.db", None
        if kind == "valkey":
            lasting = ["--dir", str(tmp_path), "--appendonly", "yes", "--appendfsync", "always"]
            valkey = running.enter_context(ValkeyServer(*lasting)).start()
            store = valkey.url
        config = {"store": store, "record": "sessions", "models": [model_entry(NAME, replica)]}

        def start(workers):
            deployment = Deployment(tmp_path / "team.yaml", config | {"workers": workers})
            running.enter_context(deployment).wait().process.wait()
            return deployment

        for workers, ending in (2, "kill"), (1, "kill"), (1, "terminate"), (1, "kill"):
            gateway, is_over = start(workers), threading.Event()
            goal = sum(len(agent.calls) for agent in agents) + chance.randrange(20, 40)
            with ThreadPoolExecutor(len(agents)) as threads:
                working = [threads.submit(work, a, gateway.admin, is_over) for a in agents]
                if valkey:
                    time.sleep(chance.random() / 10)
                    valkey.kill()
                    valkey.start()
                wait_for(lambda goal=goal: sum(len(agent.calls) for agent in agents) >= goal, 60)
                if ending == "terminate":
                    gateway.process.popen.send_signal(signal.SIGTERM)
                    gateway.process.popen.wait(60)
                gateway.process.kill()
                is_over.set()
            for each in working:
                each.result()
        client = start(1).admin
        for agent in agents:
            assert agent.rewards and agent.responses
            agent.check(client)


@pytest.mark.deploy
def test_an_answer_that_a_stalled_valkey_turned_into_a_503_is_not_trained_on(replica, valkey):
    with serve(replica, free_port(), {}, "--store", valkey.url) as process:
        episode = Episode(process.wait().client).ask()
        replica.delay, sent = 0.05, len(replica.requests)
        with ThreadPoolExecutor(4) as threads:
            # The write reaches a frozen server only on a connection that is open already.
            valkey.client.client_pause(300)
            assert all(threads.map(lambda _: episode.get(), range(4)))
            lost = threads.submit(episode.post)
            wait_for(lambda: len(replica.requests) > sent)
            with valkey.frozen():
                assert lost.result().status_code == 503

        def masks():
            reply = process.client.http.get(f"{episode.prefix}/trajectories")
            rows = reply.json()["data"] if reply.is_success else []
            return [(row["aborted"], sum(row["loss_mask"])) for row in rows]

        wait_for(lambda: masks() == [(True, len(episode.outputs[0]))], 30)
