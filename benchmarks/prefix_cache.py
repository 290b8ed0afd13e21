"""Measure what vLLM's prefix cache saves with --replay.

    python -m benchmarks.prefix_cache [MODEL]

The scheduler and the cache are vLLM's own; only the tokens are scripted. The counts are the ones
that the replies report. MODEL must write calls as DeepSeek-V3.2 does. Prints a Markdown table.
"""

import argparse
import random
import secrets
from contextlib import ExitStack
from itertools import pairwise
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


def totals(usages):
    prompt, cached = sum(u.prompt for u in usages), sum(u.cached for u in usages)
    return f"{prompt:,} | {cached / prompt:.1%} | {prompt - cached:,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("model", nargs="?", default="deepseek-v3.2")
    model, script = parser.parse_args().model, Script()
    with ExitStack() as stack:
        replica = stack.enter_context(vllm_server(model, script)).wait(seconds=600)
        flags = ["--upstream", replica.client.url]
        started = [stack.enter_context(serve(model, *flags, *more)) for more in ([], ["--replay"])]
        default, replaying = (each.wait().client for each in started)
        columns = "Prompt tokens | Cached | Computed"
        print(f"| Tool loop | Earlier tokens cached | {columns} |\n|---|--:|--:|--:|--:|")
        for name, client in {"default": default, "`--replay`": replaying}.items():
            usages = tool_loop(client, script)
            print(f"| {name} | {hit_rate(usages):.2%} | {totals(usages)} |", flush=True)


if __name__ == "__main__":
    main()
