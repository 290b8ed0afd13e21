"""Compare the transformers engine with that of an earlier commit, on one thread.

    python -m benchmarks.cpu_engine [MODEL] [--commit COMMIT] [--dtype DTYPE]

Seconds are the server's CPU time, so other work on the machine matters little. Prints a Markdown
table.
"""

import argparse
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.report import table
from tests.support import models
from tests.support.gateway import NAME, TOKENWAY, Process, free_port
from tests.support.requests import system, user

REPLY_TOKENS = 48
TOPICS = "rivers bread chess comets moss trains glass bees tides".split()
NOTES = " ".join(f"Shelf {number} holds {number * 7} boxes." for number in range(80))


def cpu_seconds(server):
    return sum(psutil.Process(server.popen.pid).cpu_times()[:2])


def tokens_a_second(server, topics):
    def ask(topic):
        messages = [user(f"Write about {topic}.")]
        reply = server.client.chat(messages=messages, max_tokens=REPLY_TOKENS, ignore_eos=True)
        return reply["usage"]["completion_tokens"]

    start = cpu_seconds(server)
    with ThreadPoolExecutor(len(topics)) as threads:
        tokens = sum(threads.map(ask, topics))
    return tokens / (cpu_seconds(server) - start)


def further_turn(server):
    """Its new tokens, those that the engine computed, and the seconds until its first token."""
    messages = [system(NOTES), user("How many boxes are on shelf 3?")]
    first = server.client.chat(messages=messages, max_tokens=16, temperature=0)
    messages += [first["choices"][0]["message"], user("And on shelf 12?")]
    start = cpu_seconds(server)
    usage = server.client.chat(messages=messages, max_tokens=1)["usage"]
    seconds = cpu_seconds(server) - start
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    new = usage["prompt_tokens"] - first["usage"]["total_tokens"]
    return new, usage["prompt_tokens"] - cached, seconds


def measure(source, options):
    port = free_port()
    command = [*TOKENWAY, "serve", options.model, "--port", port, "--served-model-name", NAME]
    command += ["--engine", "transformers", "--dtype", options.dtype, "--", "--device", "cpu"]
    with Process(command, port, {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}) as server:
        server.wait().client.chat(max_tokens=2)
        alone, together = tokens_a_second(server, TOPICS[:1]), tokens_a_second(server, TOPICS[1:])
        new, computed, seconds = further_turn(server)
    return {
        "Tokens a second, one request": alone,
        "Tokens a second, eight at once": together,
        "A further turn: new tokens": new,
        "A further turn: tokens computed": computed,
        "A further turn: seconds to its first token": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=models.SMOL)
    parser.add_argument("--commit", default="6e4b77f")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", options.commit, "server"], cwd=models.ROOT
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        old = measure(Path(folder, "server"), options)
    new = measure(models.ROOT / "server", options)
    rows = [
        [name, f"{old[name]:.4g}", f"{new[name]:.4g}", f"{new[name] / old[name]:.2f}"]
        for name in old
    ]
    print(table([options.model, options.commit, "This tree", "Ratio"], rows))


if __name__ == "__main__":
    main()
