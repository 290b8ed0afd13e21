"""Measure what vLLM's prefix cache saves with --replay, and with tokenway's routing.

    python -m benchmarks.prefix_cache [MODEL]

The schedulers and caches are vLLM's own; only the tokens are scripted. The counts are the ones
that the replies report. MODEL must write calls as DeepSeek-V3.2 does. Prints Markdown tables.
"""

import argparse
import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, pairwise
from typing import NamedTuple

from tests.support.gateway import serve
from tests.support.requests import THINK, assistant, dsml, result, system, tool, user
from tests.support.vllm import Script, vllm_server

# Each word is one token, so a length in words is a length in tokens.
WORDS = """
the of and to in is that for it as with was on be by at this have from or one had not but what all
file test value return list error function line change build result number system
""".split()
SYSTEM, THOUGHT, COMMAND, RESULT = 2000, 300, 20, 600
CHAT_SYSTEM, QUESTION, ANSWER = 500, 300, 200
SHELL = tool("shell", "Run a command.", command="string")


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def ask(client, **body):
    reply = client.chat(**body)
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    counts = Usage(usage["prompt_tokens"], cached, usage["completion_tokens"])
    return reply["choices"][0]["message"], counts


def tool_loop(client, script, steps=30):
    """The usage of each step of an agent that never sends reasoning back."""
    rng, salt = random.Random(1), secrets.token_hex(8)  # A new salt is an empty cache.
    script.play(
        {
            step: f"{words(rng, THOUGHT)}</think>{dsml('shell', command=words(rng, COMMAND))}"
            for step in range(steps)
        }
    )
    messages, usages = [system(words(rng, SYSTEM)), user("Make the tests pass.")], []
    for step in range(steps):
        message, usage = ask(
            client, messages=messages, tools=[SHELL], seed=step, cache_salt=salt, **THINK
        )
        [call] = message["tool_calls"]
        messages += [assistant(message["content"], call), result(words(rng, RESULT), call["id"])]
        usages.append(usage)
    return usages


def hit_rate(usages):
    """Of each step's earlier tokens (the previous prompt and output), the share that is cached."""
    earlier = sum(before.prompt + before.output for before, _ in pairwise(usages))
    return sum(usage.cached for usage in usages[1:]) / earlier


def conversations(clients, scripts, count=32, turns=8):
    """The usage of every request, when requests go to `clients` in turn."""
    rng, salt, next_client = random.Random(2), secrets.token_hex(8), cycle(clients)
    opening = system(words(rng, CHAT_SYSTEM))
    histories, usages = [[opening] for _ in range(count)], []

    def take_turn(client, history, seed):
        message, usage = ask(client, messages=history, seed=seed, cache_salt=salt)
        history.append(assistant(message["content"]))
        return usage

    with ThreadPoolExecutor(8) as pool:
        for _ in range(turns):
            rng.shuffle(histories)  # In a fixed order, each would meet the same replica every time.
            for history in histories:
                history.append(user(words(rng, QUESTION)))
            answers = {seed: words(rng, ANSWER) for seed in range(count)}
            for script in scripts:
                script.play(answers)
            targets = [next(next_client) for _ in histories]
            usages += pool.map(take_turn, targets, histories, range(count))
    return usages


def totals(usages):
    prompt, cached = sum(u.prompt for u in usages), sum(u.cached for u in usages)
    return f"{prompt:,} | {cached / prompt:.1%} | {prompt - cached:,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("model", nargs="?", default="deepseek-v3.2")
    model, scripts = parser.parse_args().model, [Script(), Script()]
    with ExitStack() as stack:
        replicas = [stack.enter_context(vllm_server(model, script)) for script in scripts]
        first, second = (["--upstream", r.wait(seconds=600).client.url] for r in replicas)
        started = [
            stack.enter_context(serve(model, *flags))
            for flags in (first, second, [*first, *second], [*first, "--replay"])
        ]
        to_first, to_second, to_both, replaying = (each.wait().client for each in started)

        columns = "Prompt tokens | Cached | Computed"
        print(f"| Tool loop | Earlier tokens cached | {columns} |\n|---|--:|--:|--:|--:|")
        for name, client in {"default": to_first, "`--replay`": replaying}.items():
            usages = tool_loop(client, scripts[0])
            print(f"| {name} | {hit_rate(usages):.2%} | {totals(usages)} |", flush=True)

        print(f"\n| Two replicas | Requests each | {columns} |\n|---|--:|--:|--:|--:|")
        for name, clients in {"round-robin": [to_first, to_second], "tokenway": [to_both]}.items():
            before = [len(script.records("add")) for script in scripts]
            usages = conversations(clients, scripts)
            shares = [len(s.records("add")) - n for s, n in zip(scripts, before, strict=True)]
            print(f"| {name} | {shares[0]} and {shares[1]} | {totals(usages)} |", flush=True)


if __name__ == "__main__":
    main()
