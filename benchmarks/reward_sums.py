"""How long `GET /rewards` takes for a run, beside paging through `GET /sessions` for the same.

    python -m benchmarks.reward_sums [--sessions N] [--rounds N]

Prints Markdown, and fails if the two disagree.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime

from pydantic_core import to_json

from benchmarks.report import table
from tests.support.gateway import NAME, Client, in_thread
from tests.support.valkey import ValkeyServer
from tokenway.config.server_settings import RecordingSettings
from tokenway.gateway.callers import Caller
from tokenway.sessions.notes import changed_notes
from tokenway.sessions.session import Sampled, Summary
from tokenway.sessions.stored import NOTES, SUMMARY, sessions_collection
from tokenway.store.base import Amendment, Record
from tokenway.store.choose import create_store
from tokenway.store.ledger import Ledger

PER_GROUP, PER_VERSION = 8, 64
AT_ONCE = 32


def record_of(number: int, chance: random.Random) -> Record:
    """A session without its calls, which neither way reads."""
    id, step, now = f"run-{number}", number // PER_VERSION, time.time()
    summary = Summary(id, Caller().name, now, datetime.now(), "What is it? " * 16, False, now)
    sampled = (Sampled(NAME, f"step-{step}", now),)
    summary = summary._replace(models=(NAME,), call_count=3, closed_at=now, sampled=sampled)
    change = {
        "reward": chance.gauss(step / (step + 100), 0.1),
        "rewards": {"tests": chance.random(), "format": chance.randint(0, 1)},
        "group": f"task-{number // PER_GROUP}",
        "metadata": {"task": number // PER_GROUP},
    }
    return Record(id, {SUMMARY: to_json(summary), NOTES: changed_notes(b"", change, summary)})


async def fill(url: str, count: int) -> None:
    await (ledger := Ledger(create_store(url))).open()
    collection, chance = sessions_collection(ledger, RecordingSettings()), random.Random(0)
    for start in range(0, count, AT_ONCE):
        records = [record_of(n, chance) for n in range(start, min(count, start + AT_ONCE))]
        amend = ledger.records.amend
        await asyncio.gather(*(amend(collection, Caller().name, Amendment(r)) for r in records))
    await ledger.close()


def mean_by_route(client: Client) -> float:
    return float(client.http.get("/rewards").json()["rewards"][0]["mean"])


def mean_by_list(client: Client) -> float:
    page, rewards = {"has_more": True, "next_cursor": ""}, []
    while page["has_more"]:
        query = {"limit": 1000, "cursor": page["next_cursor"]}
        page = client.http.get("/sessions", params=query).json()
        rewards += [session["reward"] for session in page["data"]]
    return statistics.fmean(rewards)


def timed_round(client: Client) -> tuple[float, float]:
    start, by_route = time.perf_counter(), mean_by_route(client)
    middle, by_list = time.perf_counter(), mean_by_list(client)
    if abs(by_route - by_list) > 1e-12:
        sys.exit(f"The route gives a mean of {by_route}, and the list {by_list}.")
    return middle - start, time.perf_counter() - middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=3)
    options, rows = parser.parse_args(), []
    for kind in "SQLite file", "Valkey":
        with ExitStack() as stack:
            if kind == "Valkey":
                url = stack.enter_context(ValkeyServer()).start().url
            else:
                url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
            asyncio.run(fill(url, options.sessions))
            client = stack.enter_context(in_thread("qwen", record="sessions", store=url))
            rounds = [timed_round(client) for _ in range(options.rounds)]
        route, listed = map(statistics.median, zip(*rounds, strict=True))
        rows.append([kind, f"{route:.2f}", f"{listed:.2f}", f"{route / listed:.2f}"])
    print(table(["Store", "/rewards, s", "/sessions, s", "Ratio"], rows))


if __name__ == "__main__":
    main()
