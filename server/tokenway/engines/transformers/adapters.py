"""LoRA adapters on one network, of which one at most is switched on for a forward pass."""

from collections.abc import Sequence
from typing import Any

from tokenway.config.settings import Adapter
from tokenway.core.errors import SetupError


class Adapters:
    def __init__(self, network: Any, adapters: Sequence[Adapter]) -> None:
        self._network = network
        # A served name may hold a dot, which torch does not take in the name of a module.
        self._keys = {adapter.name: f"adapter{place}" for place, adapter in enumerate(adapters)}
        self._active: str | None = None
        for adapter in adapters:
            self._load(adapter)
        if adapters:
            network.disable_adapters()

    def _load(self, adapter: Adapter) -> None:
        try:
            loaded = self._network.load_adapter(adapter.path, self._keys[adapter.name])
        except (OSError, ValueError, RuntimeError) as error:
            raise SetupError(f"Cannot load the adapter {adapter.name!r}: {error}") from None
        if loaded.missing_keys or loaded.unexpected_keys:  # transformers would only warn.
            raise SetupError(f"The adapter {adapter.name!r} was made for another model.")

    def switch_to(self, name: str | None) -> None:
        if name == self._active:
            return
        if name is None:
            self._network.disable_adapters()
        else:
            self._network.enable_adapters()
            self._network.set_adapter(self._keys[name])
        self._active = name
