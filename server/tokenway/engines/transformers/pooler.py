"""Embeds and scores with sentence-transformers, which knows how each model pools its states."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.engines.base import PoolingInput, PoolingRequest, Vector
from tokenway.engines.transformers.adapters import Adapters
from tokenway.engines.transformers.options import Options
from tokenway.engines.transformers.worker import Runner, Ticket
from tokenway.formats.model_format import ModelFormat

_PASS_TOKENS = 2048
"""With padding. Between two passes others get their turn and a cancellation is noticed."""


class PoolingTicket(Ticket):
    def __init__(self, request: PoolingRequest) -> None:
        super().__init__(request.priority, request.adapter)
        self.inputs = request.inputs
        self.passes: Iterator[None] | None = None


class Pooler(Runner[PoolingTicket]):
    def __init__(
        self, settings: PipelineSettings, model_format: ModelFormat, options: Options
    ) -> None:
        self._ranks = model_format.purpose == "rank"
        self._network = (CrossEncoder if self._ranks else SentenceTransformer)(
            settings.model,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            device=options.device,
            model_kwargs={"dtype": options.dtype},
        ).eval()
        if self._ranks and (labels := self._network.num_labels) != 1:
            raise SetupError(f"A model that ranks gives one score, and this one gives {labels}.")
        inner = self._network.transformers_model
        self._size: int = inner.get_input_embeddings().weight.shape[0]
        self._padding: int = model_format.files.special_id("pad_token") or 0
        self.adapters = Adapters(inner, settings.lora_modules)

    def advance(self, tickets: Sequence[PoolingTicket]) -> None:
        for ticket in tickets:
            with ticket.failing_alone():
                ticket.passes = ticket.passes or self._passes(ticket)
                next(ticket.passes, None)

    def _passes(self, ticket: PoolingTicket) -> Iterator[None]:
        inputs = ticket.inputs
        if max(max(input.ids) for input in inputs) >= self._size:
            raise InvalidRequest(f"This model's token ids end at {self._size - 1}.", "input")
        # Inputs of like length go together, which saves padding.
        waiting = sorted(range(len(inputs)), key=lambda place: -len(inputs[place].ids))
        found: dict[int, Vector] = {}
        while waiting:
            count = max(1, _PASS_TOKENS // len(inputs[waiting[0]].ids))
            places, waiting = waiting[:count], waiting[count:]
            self.adapters.switch_to(ticket.adapter_key)
            found.update(zip(places, self._forward([inputs[p] for p in places]), strict=True))
            yield
        ticket.deliver([found[place] for place in range(len(inputs))])
        ticket.end()

    def _forward(self, inputs: Sequence[PoolingInput]) -> Any:
        """The first input is the longest."""
        ids = torch.full((len(inputs), len(inputs[0].ids)), self._padding)
        mask, types = torch.zeros_like(ids), torch.zeros_like(ids)
        for row, input in enumerate(inputs):
            length = len(input.ids)
            ids[row, :length], mask[row, :length] = torch.tensor(input.ids.tolist()), 1
            if input.second_start is not None:
                types[row, input.second_start : length] = 1
        features = {"input_ids": ids, "attention_mask": mask}
        if types.any():
            features["token_type_ids"] = types
        result = self._network({name: t.to(self._network.device) for name, t in features.items()})
        if not self._ranks:
            return result["sentence_embedding"].float().cpu().numpy()
        scores = self._network.activation_fn(result["scores"].float())
        return scores.reshape(len(inputs), 1).cpu().numpy()
