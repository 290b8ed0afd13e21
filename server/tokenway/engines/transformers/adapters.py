"""LoRA adapters on one network, of which one at most is switched on for a forward pass."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

from safetensors import SafetensorError

from tokenway.config.settings import Adapter
from tokenway.core.errors import InvalidRequest, SetupError, UnknownModel


class Adapters:
    """Each load gets a key of its own, so a name that is loaded again shares nothing old."""

    def __init__(self, network: Any, adapters: Sequence[Adapter]) -> None:
        self._network = network
        self._numbers = count()
        self._keys: dict[str, str] = {}
        self._active: str | None = None
        self.paths: dict[str, str] = {}
        """By name. It is replaced and never changed, since another thread reads it."""
        try:
            for adapter in adapters:
                self.load(adapter.name, adapter.path)
        except InvalidRequest as error:
            raise SetupError(error.message) from None

    def key_of(self, name: str | None) -> str | None:
        if name is not None and name not in self._keys:
            raise UnknownModel(f"The adapter {name!r} is not loaded.", "model")
        return None if name is None else self._keys[name]

    def load(self, name: str, path: str) -> None:
        """After a failure, `sweep` removes what was half loaded."""
        key = f"adapter{next(self._numbers)}"
        try:
            loaded = self._network.load_adapter(path, key)
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise InvalidRequest(f"Cannot load the adapter {name!r}: {error}") from None
        finally:
            self._switch_off()
        if loaded.missing_keys or loaded.unexpected_keys:  # transformers would only warn.
            raise InvalidRequest(f"The adapter {name!r} was made for another model.")
        self._keys[name] = key
        self.paths = self.paths | {name: path}

    def unload(self, name: str) -> None:
        self.key_of(name)
        del self._keys[name]
        self.paths = {other: path for other, path in self.paths.items() if other != name}

    def sweep(self, in_use: Collection[str | None]) -> None:
        """Frees those that have neither a name nor a request."""
        if unused := self._present() - {*self._keys.values(), *in_use}:
            self._network.delete_adapter(sorted(unused))
            self._switch_off()

    def switch_to(self, key: str | None) -> None:
        if key == self._active:
            return
        if key is None:
            self._network.disable_adapters()
        else:
            self._network.enable_adapters()
            self._network.set_adapter(key)
        self._active = key

    def _present(self) -> set[str]:
        return set(self._network.peft_config) if self._network._hf_peft_config_loaded else set()

    def _switch_off(self) -> None:
        """peft switches an adapter on whenever it adds or removes one."""
        if self._present():
            self._network.disable_adapters()
        self._active = None
