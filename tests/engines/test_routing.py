"""Where requests go: the router alone, against simulated fleets, and in a gateway."""

import random
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from benchmarks.routing.simulation import RoundRobin, Simulation
from benchmarks.routing.workloads import WORKLOADS, Outcome, Traffic
from tests.support.gateway import in_thread, wait_for
from tests.support.replica import FakeReplica
from tests.support.requests import assistant, system, user
from tokenway.core.conversation import Conversation, Image, Message
from tokenway.core.errors import Overloaded
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest
from tokenway.engines.control import Command
from tokenway.engines.routing import homes, router
from tokenway.engines.routing.prefixes import BLOCK, Prefixes, prefixes_of
from tokenway.engines.routing.ranks import Ranks, Ticket
from tokenway.engines.routing.router import Router
from tokenway.pipeline.affinity import affinity_of
from tokenway.pipeline.prompts import Prompt
from tokenway.tokens.encoder import to_ids


def text(name, tokens):
    return "".join(random.Random(name).choices("abcdefgh", k=tokens))


def request(*turns, rules="", key=None, **fields):
    """Each character is a token. The user and the assistant take turns."""
    messages, ids = [Message("system", (rules,))], to_ids(map(ord, rules))
    for place, turn in enumerate(turns):
        messages.append(Message("assistant" if place % 2 else "user", (turn,)))
        ids.extend([0] if isinstance(turn, Image) else map(ord, turn))
    affinity = affinity_of(Prompt(ids, Conversation(tuple(messages))), key)
    return EngineRequest("", ids, Sampling(None), affinity=affinity, **fields)


class Gateway:
    def __init__(self, count=4):
        self.router, self.engine = Router(), Ranks()
        self.ranks = self.engine.current(range(count))

    def start(self, request):
        return self.router.place(request, self.ranks)

    def run(self, request):
        with self.start(request) as ticket:
            return ticket.rank.number

    def busy(self, number, tokens):
        return Ticket(self.ranks[number], decoding=tokens)

    def prefill_of(self, request):
        """What it expects the request to compute."""
        with self.start(request) as ticket:
            return ticket.rank.prefill


HISTORY = [text("task", 3000), "Done.", "Thanks."]


@pytest.mark.parametrize("strangers", [0, 20])
def test_a_conversation_stays_where_it_has_overflowed_to(strangers):
    gateway = Gateway()
    for number in range(strangers):  # Their first turns went to another gateway.
        gateway.run(request(str(number), "Yes?", "Go on."))
    home = gateway.run(request(text("task", 600)))
    history = [text("task", 600), "Yes?", text("more", 3000)]
    with gateway.busy(home, 50_000):
        second = gateway.run(request(*history))
    assert second != home
    for turn in range(5):
        history += ["So.", text(turn, 300)]
        assert gateway.run(request(*history)) == second


@pytest.mark.parametrize(("tokens", "stays"), [(300, False), (30_000, True)])
def test_the_longer_a_cached_prefix_the_more_work_it_waits_for(tokens, stays):
    gateway, task = Gateway(), text("task", tokens)
    home = gateway.run(request(task))
    with gateway.busy(home, 12_000):
        assert (gateway.run(request(task, "Yes?", "Go on.")) == home) == stays


def test_a_long_prefill_counts_until_its_first_token_and_the_reply_until_its_end():
    gateway = Gateway()
    with gateway.start(request(text("long", 40_000))) as ticket:
        others = [gateway.start(request(text(number, 200))) for number in range(30)]
        assert ticket.rank not in {other.rank for other in others}
        ticket.begin()
        assert ticket.rank.prefill == 0 < ticket.rank.decoding
    assert ticket.rank.decoding == 0


def test_a_long_prompt_that_is_over_drives_no_conversation_away_but_new_ones_avoid_it():
    gateway = Gateway(2)
    home = gateway.run(request(HISTORY[0]))
    Ticket(gateway.ranks[home], prefill=100_000).begin()
    assert gateway.run(request(*HISTORY)) == home
    assert home not in {gateway.run(request(text(number, 500))) for number in range(10)}


@pytest.mark.parametrize("rules", [0, 2000, 20_000])
@pytest.mark.parametrize("is_alike", [False, True])
def test_one_popular_prefix_leaves_no_rank_idle(rules, is_alike):
    gateway, rules = Gateway(), text("rules", rules)
    tasks = ["Fix it." if is_alike else text(number, 100) for number in range(128)]
    load = Counter(gateway.start(request(task, rules=rules)).rank for task in tasks)
    assert len(load) == 4
    assert max(load.values()) <= 1.25 * 32


def test_many_short_turns_and_edits_do_not_make_a_conversation_look_popular():
    gateway, history = Gateway(), [text("task", 20_000)]
    home = gateway.run(request(*history))
    for turn in range(40):
        gateway.run(request(*history, "Hm.", text(-turn, 300 * (turn % 8 == 0))))
        history += ["So.", text(turn, 20)]
        with gateway.busy(home, 20_000):
            assert gateway.run(request(*history)) == home


@pytest.mark.parametrize("fields", [{"cache_salt": "other"}, {"adapter": "sql"}], ids=repr)
def test_a_salt_or_an_adapter_has_a_cache_of_its_own(fields):
    gateway = Gateway()
    gateway.run(request(HISTORY[0]))
    assert gateway.prefill_of(request(*HISTORY, **fields)) == len("".join(HISTORY))
    assert gateway.prefill_of(request(*HISTORY)) == len("Done.Thanks.")


def test_other_images_are_another_prefix_but_a_further_image_keeps_the_conversation():
    gateway, cat, dog = Gateway(), Image("data:cat"), Image("data:dog")
    gateway.run(request(cat, "A cat.", HISTORY[0]))
    assert gateway.prefill_of(request(dog, "A cat.", HISTORY[0])) > 3000
    assert gateway.prefill_of(request(cat, "A cat.", HISTORY[0], "So.", dog)) == 4


@pytest.mark.parametrize(
    ("command", "is_kept"),
    [
        (Command("/reset_prefix_cache"), False),
        (Command("/sleep", "level=1"), False),
        (Command("/finish_weight_update"), False),
        (Command("/pause", "mode=keep"), False),
        (Command("/pause", "mode=keep&clear_cache=False"), True),
        (Command("/is_paused"), True),
    ],
)
def test_a_command_that_empties_the_caches_is_followed(command, is_kept):
    gateway = Gateway()
    gateway.run(request(HISTORY[0]))
    gateway.engine.note(command)
    assert (gateway.prefill_of(request(*HISTORY)) < BLOCK) == is_kept


def test_a_rank_that_turns_a_request_down_has_not_cached_it():
    gateway = Gateway()
    with pytest.raises(Overloaded), gateway.start(request(HISTORY[0])):
        raise Overloaded("Full.")
    assert gateway.prefill_of(request(HISTORY[0])) == 3000


def test_requests_with_one_cache_key_go_to_one_rank_on_any_gateway_unless_it_is_far_busier():
    gateways, used = [Gateway(), Gateway()], set()
    for key in "abcdefghijkl":
        requests = [request(text(key + str(n), 10 + 500 * n), key=key) for n in range(20)]
        (home,) = {gateways[n % 2].run(each) for n, each in enumerate(requests)}
        used.add(home)
    assert len(used) == 4
    running = [gateways[0].start(request(text(n, 20), key="a")).rank for n in range(100)]
    assert (len(set(running[:8])), len(set(running))) == (1, 4)


def test_losing_a_rank_moves_only_the_homes_that_it_had():
    def homes_on(numbers):
        return [
            Router().place(request(str(key)), Ranks().current(numbers)).rank.number
            for key in range(500)
        ]

    before, after = homes_on(range(5)), homes_on(range(4, 0, -1))
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {0}
    assert min(Counter(before).values()) > 70


def test_what_is_remembered_is_bounded_and_the_latest_stays(monkeypatch):
    monkeypatch.setattr(router, "MOST_PREFIXES", 100)
    monkeypatch.setattr(homes, "MOST_REMEMBERED", 100)
    gateway = Gateway()
    for number in range(300):
        gateway.run(request(task := text(number, 600)))
        assert sum(len(rank.prefixes) for rank in gateway.ranks) <= 100
        assert gateway.prefill_of(request(task)) == 0
    assert len(gateway.router._homes._turns) == len(gateway.router._homes._forks) == 100


def test_a_prompt_that_is_longer_than_the_memory_keeps_its_start():
    memory, prefixes = Prefixes(), prefixes_of(to_ids(range(100 * BLOCK)), scope=0)
    memory.limit(40)
    memory.add(prefixes[1:])
    assert 20 <= memory.blocks_of(prefixes) == len(memory) <= 40


def simulated(name, replicas, gateways, seeds, waves=2, **options):
    workloads = [WORKLOADS[name](Traffic(seed, replicas, waves=waves)) for seed in seeds]
    outcomes = [Simulation(each, replicas, gateways, **options).run() for each in workloads]
    return Outcome(*map(statistics.mean, zip(*outcomes, strict=True)))


AGENTS, TWINS, ROLLOUTS, LONG, CHURN, _ = WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_one_gateway_computes_little_twice_and_evenly(name):
    prefill, busiest = simulated(name, 3, 1, seeds=range(4))
    assert prefill < (1.16 if name == CHURN else 1.1)  # What the leaver had is lost.
    assert busiest < 1.15


def test_the_simulation_tells_a_bad_router_from_a_good_one():
    assert simulated(AGENTS, 3, 1, seeds=[0], router=RoundRobin).prefill > 2


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize("name", [AGENTS, TWINS, ROLLOUTS])
def test_turns_at_random_gateways_find_their_prefixes(name, is_raw):
    prefill, busiest = simulated(name, 8, 4, seeds=[0], waves=6, is_raw=is_raw)
    assert prefill < (1.2 if is_raw else 1.1)
    assert busiest < 1.4


@contextmanager
def fleet(count, ranks=1, **options):
    with ExitStack() as stack:
        replicas = [stack.enter_context(FakeReplica("qwen")) for _ in range(count)]
        for replica in replicas:
            replica.ranks, replica.weight_version = ranks, "default"
        options |= {"upstream": [replica.url for replica in replicas], "health_interval": 0.1}
        yield stack.enter_context(in_thread("qwen", **options)), replicas


def place_of(client, replicas, besides=None, **fields):
    """The replica and the rank that get the request."""
    for replica in replicas:
        replica.asked_ranks.clear()
    client.chat(**fields)
    (place,) = [(r, rank) for r in replicas for rank in r.asked_ranks if r is not besides]
    return place


@contextmanager
def turning_down(replica):
    replica.fault = "full"
    yield
    replica.fault = None


def test_a_conversation_keeps_the_replica_and_the_rank_that_it_has_overflowed_to():
    with fleet(2, ranks=3) as (client, replicas):
        places = set()
        for number in range(12):
            history = [system("Rules. " * 200), user(f"{number} " * 200)]
            home, _ = place_of(client, replicas, messages=history)
            history += [assistant("So."), user(f"{number}! " * 150)]
            with turning_down(home):
                places.add(place := place_of(client, replicas, besides=home, messages=history))
            history += [assistant("Well."), user("More.")]
            assert place_of(client, replicas, messages=history) == place
        assert len({rank for _, rank in places}) > 1


def test_the_prompts_of_one_request_are_shared_by_two_replicas():
    with fleet(4) as (client, replicas), ThreadPoolExecutor() as threads:
        for replica in replicas:
            replica.fault = "prefill"
        prompts = [f"Prompt {number}" for number in range(200)]
        reply = threads.submit(client.ok, "/v1/completions", prompt=prompts, max_tokens=1)
        wait_for(lambda: sum(len(replica.requests) for replica in replicas) == 200, 60)
        for replica in replicas:
            replica.fault = None
        assert len(reply.result()["choices"]) == 200
        assert sorted(len(r.requests) for r in replicas) == pytest.approx([0, 0, 100, 100], abs=10)


def test_inputs_to_embed_are_spread_by_their_tokens():
    with fleet(3, runner="pooling") as (client, replicas):
        for length in [900, 10, 10] * 12:
            client.ok("/v1/embeddings", input=[[5] * length] * 2)
        tokens = [sum(len(inputs[0]) for inputs in replica.requests) for replica in replicas]
        assert max(tokens) < 1.15 * statistics.mean(tokens)


@pytest.mark.parametrize("event", ["restart", "reset", "new weights"])
def test_a_replica_that_has_lost_its_cache_does_not_hold_a_conversation(event):
    with fleet(2, engine_control=True) as (client, replicas):
        history = [user("Hi")]
        home, _ = place_of(client, replicas, messages=history)
        history += [assistant("So."), user("Rivers flow. " * 400)]
        with turning_down(home):
            holder, _ = place_of(client, replicas, besides=home, messages=history)
        assert place_of(client, replicas, messages=history)[0] is holder
        if event == "reset":
            client.ok("/reset_prefix_cache")
        elif event == "restart":
            for holder.is_dead in (True, False):
                wait_for(lambda: client.metric(health_of(holder)) != holder.is_dead)
        else:
            home.weight_version = holder.weight_version = "2"  # Behind the gateway's back.
            members = client.engine._members
            wait_for(lambda: [r.weight_version for r in members.in_rotation()] == ["2", "2"])
            # One that is still being checked for the update would be passed over.
            wait_for(lambda: not any(r.suspected.is_set() for r in members.in_rotation()))
        assert place_of(client, replicas, messages=history)[0] is home


def health_of(replica):
    return f'tokenway_replica_healthy{{replica="{replica.url}"}}'
