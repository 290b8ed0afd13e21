"""Loads the adapters of `--lora-modules` into vLLM."""

from collections.abc import Sequence
from typing import Any

from vllm.lora.request import LoRARequest

from tokenway.config.settings import Adapter
from tokenway.core.errors import SetupError


async def load_adapters(llm: Any, adapters: Sequence[Adapter]) -> dict[str | None, Any]:
    """The `LoRARequest` for each name. One that first fails in a request kills the engine."""
    loaded: dict[str | None, Any] = {None: None}
    for number, adapter in enumerate(adapters, 1):
        options = {"is_3d_lora_weight": True} if adapter.is_3d_lora_weight else {}
        loaded[adapter.name] = request = LoRARequest(adapter.name, number, adapter.path, **options)
        try:
            await llm.add_lora(request)
        except Exception as error:  # The engine's process sends any failure as a bare Exception.
            raise SetupError(f"Cannot load the adapter {adapter.name!r}: {error}") from None
    return loaded
