"""Teaches a tool-using agent to follow one record to another, with GRPO through tokenway."""

import argparse
import asyncio
import json
import random
import shutil
import time
from pathlib import Path
from statistics import mean

import agent
import torch
import transformers
from gateway import Gateway, serve
from matplotlib.figure import Figure
from openai import AsyncOpenAI
from tasks import HELD_OUT, TRAINING, Task, new_tasks
from trainer import Trainer


async def run_agent(client: AsyncOpenAI, base_url: str, task: Task, rng: random.Random) -> float:
    """Returns its reward."""
    client = client.with_options(base_url=base_url)
    reply = await agent.answer(client, task.question, task.directory, rng.randrange(2**30))
    return task.reward(reply)


async def roll_out(
    client: AsyncOpenAI, gateway: Gateway, groups: dict[str, Task], size: int, rng: random.Random
) -> float:
    """Runs the agent `size` times on each task, each time in a session of its own."""

    async def run(group: str, session: str) -> float:
        reward = await run_agent(client, f"{gateway.url}/sessions/{session}/v1", groups[group], rng)
        gateway.close_session(session, group, reward)
        return reward

    runs = [run(group, f"{group}-run{number}") for group in groups for number in range(size)]
    return mean(await asyncio.gather(*runs))


async def evaluate(client: AsyncOpenAI, gateway: Gateway, count: int, rng: random.Random) -> float:
    """Always on the same tasks. Outside a session nothing is recorded, so nothing is trained on."""
    tasks = new_tasks(HELD_OUT, count, random.Random(0))
    runs = [run_agent(client, f"{gateway.url}/v1", task, rng) for task in tasks]
    return mean(await asyncio.gather(*runs))


class Progress:
    """Prints each mean reward, and keeps the plot up to date."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start = time.monotonic()
        self._curves: dict[str, dict[int, float]] = {"training": {}, "held out": {}}

    def add(self, curve: str, steps: int, reward: float) -> None:
        minutes, bar = (time.monotonic() - self._start) / 60, "#" * round(reward * 40)
        print(f"{minutes:4.1f} min  {steps:2} steps  {curve}  {reward:.2f}  {bar}", flush=True)
        self._curves[curve][steps] = reward
        (self._folder / "rewards.json").write_text(json.dumps(self._curves))
        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.subplots()
        for name, points in self._curves.items():
            axes.plot(list(points), list(points.values()), marker="o", label=name)
        axes.set(xlabel="Gradient steps", ylabel="Mean reward", ylim=(-0.02, 1.02))
        axes.legend()
        figure.savefig(self._folder / "rewards.png")


async def train(gateway: Gateway, options: argparse.Namespace) -> None:
    rng, progress = random.Random(options.seed), Progress(options.out)
    trainer = Trainer(options.model, options.dtype, options.layers, options.learning_rate)
    async with AsyncOpenAI(base_url=gateway.url, api_key="unused") as client:
        progress.add("held out", 0, await evaluate(client, gateway, options.held_out, rng))
        for step in range(1, options.steps + 1):
            tasks = new_tasks(TRAINING, options.groups, rng)
            groups = {f"step{step}-task{number}": task for number, task in enumerate(tasks)}
            reward = await roll_out(client, gateway, groups, options.group_size, rng)
            progress.add("training", step - 1, reward)

            trajectories = list(gateway.new_trajectories())
            (options.out / f"trajectories-{step}.json").write_text(json.dumps(trajectories))
            trainer.step(trajectories)
            trainer.save(checkpoint := options.out / f"step-{step}")
            gateway.load_weights(checkpoint, version=checkpoint.name)
            if step > 1 and not options.keep_checkpoints:
                shutil.rmtree(options.out / f"step-{step - 1}")

            if step % options.evaluate_every == 0 or step == options.steps:
                reward = await evaluate(client, gateway, options.held_out, rng)
                progress.add("held out", step, reward)


def read_options(words: list[str] | None = None) -> argparse.Namespace:
    dtype = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-4.0-350m", help="a hub name or a folder")
    add("--out", type=Path, default=Path(__file__).with_name("output"), help="for all results")
    add("--seed", type=int, default=0, help="of the training tasks and of sampling")
    add("--steps", type=int, default=16, help="gradient steps")
    add("--groups", type=int, default=8, help="tasks in each step")
    add("--group-size", type=int, default=4, help="runs of the agent on each task")
    add("--held-out", type=int, default=48, help="tasks in each evaluation")
    add("--evaluate-every", type=int, default=8, help="steps between evaluations")
    add("--layers", type=int, default=16, help="how many of the last layers are trained")
    add("--learning-rate", type=float, default=5e-6, help="Adam's")
    add("--dtype", choices=["bfloat16", "float32"], default=dtype, help="of trainer and engine")
    add("--keep-checkpoints", action="store_true", help="all of them, and not just the last")
    return parser.parse_args(words)


def main(options: argparse.Namespace) -> None:
    transformers.logging.disable_progress_bar()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"Starting tokenway with {options.model} in {options.dtype}.", flush=True)
    with serve(options.model, options.dtype, options.out / "tokenway.log") as url:
        print(f"You can watch the sessions at {url}/ui", flush=True)
        asyncio.run(train(Gateway(url), options))
    print(f"The plot is {options.out / 'rewards.png'}.")


if __name__ == "__main__":
    main(read_options())
