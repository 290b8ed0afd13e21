"""GRPO on recorded trajectories: a rollout that beats its group is made likelier."""

from collections import defaultdict
from pathlib import Path
from statistics import mean, pstdev

import torch
from transformers import AutoModelForCausalLM


def advantages(trajectories: list[dict]) -> list[float]:
    """How far each reward is from its group's mean, in standard deviations."""
    rewards = defaultdict(list)
    for trajectory in trajectories:
        rewards[trajectory["group"]].append(trajectory["reward"])
    return [
        (t["reward"] - mean(rewards[t["group"]])) / (pstdev(rewards[t["group"]]) or 1)
        for t in trajectories
    ]


class TokenTree:
    """Trajectories as one sequence, in which each prefix that they share stands only once.

    Most of their tokens are such prefixes: the tools, the question, and often the first call.
    """

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.parents: list[int | None] = []
        self.weights: dict[int, float] = defaultdict(float)
        """For each sampled token, the advantages of all the trajectories that sampled it."""
        self._nodes: dict[tuple[int | None, int], int] = {}

    def add(self, trajectory: dict, advantage: float) -> None:
        node = None
        for token, is_sampled in zip(trajectory["token_ids"], trajectory["loss_mask"], strict=True):
            if (node, token) not in self._nodes:
                self._nodes[node, token] = len(self.ids)
                self.ids.append(token)
                self.parents.append(node)
            node = self._nodes[node, token]
            if is_sampled:
                self.weights[node] += advantage

    def logprobs(self, network) -> torch.Tensor:
        """Of the sampled tokens, in the order of `weights`."""
        sees = torch.eye(len(self.ids), dtype=torch.bool)
        for node, parent in enumerate(self.parents):
            if parent is not None:
                sees[node] |= sees[parent]  # A token attends only to its own ancestors.
        ids = torch.tensor(self.ids)
        logits = network(
            ids[None],
            attention_mask=sees[None, None],
            position_ids=sees.sum(1)[None] - 1,
            logits_to_keep=torch.tensor([self.parents[node] for node in self.weights]),
            use_cache=False,
        ).logits[0]
        sampled = ids[list(self.weights)]
        return -torch.nn.functional.cross_entropy(logits.float(), sampled, reduction="none")


class Trainer:
    """It trains only the last layers, which shortens the backward pass."""

    def __init__(self, model: str, dtype: str, layers: int, learning_rate: float) -> None:
        self._network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._network.requires_grad_(False)
        self._trained = list(self._network.model.layers[-layers:].requires_grad_().parameters())
        # An update is too small to change a bfloat16 number, so they add up in float32.
        self._exact = [weight.detach().to(torch.float32, copy=True) for weight in self._trained]
        # Little momentum: with so few steps, it would overshoot.
        self._optimizer = torch.optim.Adam(
            self._exact, learning_rate, betas=(0.5, 0.99), fused=True
        )

    def step(self, trajectories: list[dict]) -> None:
        """The current weights sampled them, so there is no ratio to an older policy to clip."""
        tree = TokenTree()
        for trajectory, advantage in zip(trajectories, advantages(trajectories), strict=True):
            if advantage:
                tree.add(trajectory, advantage)
        if not tree.weights:
            return
        weights = torch.tensor(list(tree.weights.values()))
        loss = -(weights * tree.logprobs(self._network)).sum() / len(trajectories)
        loss.backward()
        for exact, weight in zip(self._exact, self._trained, strict=True):
            exact.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(self._exact, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        for exact, weight in zip(self._exact, self._trained, strict=True):
            weight.detach().copy_(exact)

    def save(self, folder: Path) -> None:
        self._network.save_pretrained(folder)
