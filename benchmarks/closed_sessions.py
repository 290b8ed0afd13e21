"""How long a trainer waits for the newly closed sessions, as a store comes to hold ten times more.

    python -m benchmarks.closed_sessions [--sessions N] [--rounds N]

Prints Markdown, and fails if the larger store takes 25% longer.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

from benchmarks.report import table
from tests.support.gateway import Client, in_thread
from tests.support.valkey import ValkeyServer
from tokenway.config.server_settings import RecordingSettings
from tokenway.gateway.callers import Caller
from tokenway.sessions.session import Name
from tokenway.sessions.stored import StoredSessions
from tokenway.store.choose import create_store
from tokenway.store.ledger import Ledger

NEW_SESSIONS = 50
AT_ONCE = 10
MOST_RATIO = 1.25


async def close_sessions(url: str, numbers: range) -> None:
    await (ledger := Ledger(create_store(url))).open()
    sessions, change = StoredSessions(ledger, RecordingSettings()), {"reward": 1, "closed": True}
    names = [Name(Caller().name, f"run-{number}") for number in numbers]
    for start in range(0, len(names), AT_ONCE):
        batch = names[start : start + AT_ONCE]
        await asyncio.gather(*(sessions.annotate(n, change, may_create=True) for n in batch))
    await ledger.close()


def fill(client: Client, url: str, count: int) -> str:
    """Returns the cursor of a trainer that has seen all but the last sessions."""
    asyncio.run(close_sessions(url, range(count - NEW_SESSIONS)))
    page = {"has_more": True, "next_cursor": "0"}
    while page["has_more"]:
        query = {"closed": "true", "limit": 1000, "cursor": page["next_cursor"]}
        page = client.http.get("/sessions", params=query).json()
    asyncio.run(close_sessions(url, range(count - NEW_SESSIONS, count)))
    return str(page["next_cursor"])


def fetch_seconds(client: Client, cursor: str) -> float:
    start = time.perf_counter()
    reply = client.http.get("/sessions", params={"closed": "true", "cursor": cursor})
    seconds = time.perf_counter() - start
    assert len(reply.json()["data"]) == NEW_SESSIONS
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    counts, rows, worst = (options.sessions, 10 * options.sessions), [], 0.0
    for kind in "SQLite file", "Valkey":
        with ExitStack() as stack:
            trainers = []
            for count in counts:
                if kind == "Valkey":
                    url = stack.enter_context(ValkeyServer()).start().url
                else:
                    url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
                client = stack.enter_context(in_thread("qwen", record="sessions", store=url))
                trainers.append((client, fill(client, url, count)))
            rounds = [[fetch_seconds(*each) for each in trainers] for _ in range(options.rounds)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        rows.append([kind, f"{small * 1000:.1f}", f"{large * 1000:.1f}", f"{large / small:.2f}"])
        worst = max(worst, large / small)
    print(table(["Store", *(f"{count:,} sessions, ms" for count in counts), "Ratio"], rows))
    return int(worst > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
