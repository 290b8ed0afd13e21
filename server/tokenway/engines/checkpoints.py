"""Checks a checkpoint before vLLM reads it, since vLLM loads in place and takes half of one."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from tokenway.config.settings import PipelineSettings
from tokenway.core.errors import InvalidRequest
from tokenway.engines.control import FIRST_VERSION
from tokenway.tokens.files import ModelFiles

logger = logging.getLogger(__name__)

Shapes = dict[str, list[int]]
_NOT_LOADED = re.compile(r"\.rotary_emb\.|\.attn\.(masked_)?bias$|(^|\.)mtp\.")
"""Buffers that old checkpoints hold, and the layers that only a speculator uses."""
_LAYER = re.compile(r"^model\.layers\.(\d+)\.")
_HEAD = "lm_head.weight"


class Checkpoint(NamedTuple):
    path: str
    version: str
    stamps: list[tuple[str, int, int]]

    @property
    def is_unchanged(self) -> bool:
        """A trainer may write every step into the same folder."""
        return self.stamps == _stamps(Path(self.path))


class Checkpoints:
    """Those of one model. Its methods read files, so call them off the event loop."""

    def __init__(self, settings: PipelineSettings, files: ModelFiles) -> None:
        self._settings = settings
        self._files = files
        self._expected: Shapes | None = None
        self.latest: Checkpoint | None = None
        """The last that was loaded through this process."""

    def check(self, path: str, version: str) -> Checkpoint:
        if not (folder := Path(path)).is_dir():
            raise InvalidRequest(
                f"The gateway sees no folder {path}. It checks a checkpoint first, so it needs it "
                "at the same path as the engine.",
                "path",
            )
        stamps = _stamps(folder)
        if not (found := _shapes_in(folder)):
            raise InvalidRequest(f"{path} holds no .safetensors file.", "path")
        self._expected = self._expected or self._served_shapes()
        if self._expected and (fault := self._misfit(found, self._expected)):
            raise InvalidRequest(f"The checkpoint {path} does not fit the model: {fault}.", "path")
        return Checkpoint(str(folder.absolute()), version, stamps)

    def path_of(self, version: str | None, first_path: str) -> str | None:
        """Where the weights of that version can be read again. vLLM would forget a revision."""
        if version == FIRST_VERSION:
            return None if self._settings.revision else first_path
        is_latest = self.latest and self.latest.version == version and self.latest.is_unchanged
        return self.latest.path if self.latest and is_latest else None

    def _misfit(self, found: Shapes, expected: Shapes) -> str | None:
        for name in sorted(found.keys() | expected.keys()):
            if name in found and name in expected:
                if found[name] != expected[name]:
                    return f"{name} has the shape {found[name]}, not {expected[name]}"
            elif not self._is_optional(name):
                return f"the model has no tensor {name}" if name in found else f"it lacks {name}"
        return None

    def _is_optional(self, name: str) -> bool:
        if name.endswith(_HEAD):
            return self._files.setting("tie_word_embeddings") is not False
        layer, layers = _LAYER.match(name), self._files.setting("num_hidden_layers")
        return bool(_NOT_LOADED.search(name) or (layer and layers and int(layer[1]) >= layers))

    def _served_shapes(self) -> Shapes:
        """Empty if they cannot be had, as from a bucket. Then the first engine has to tell."""
        from huggingface_hub import get_safetensors_metadata, try_to_load_from_cache

        name, revision = self._settings.model, self._settings.revision
        try:
            if Path(name).is_dir():
                return _shapes_in(Path(name))
            config = try_to_load_from_cache(name, "config.json", revision=revision)
            if isinstance(config, str) and (cached := _shapes_in(Path(config).parent)):
                return cached
            files = get_safetensors_metadata(name, revision=revision).files_metadata.values()
        except Exception as error:  # The hub's client has many errors of its own.
            logger.warning("checkpoints cannot be compared with %s: %s", name, error)
            return {}
        return {name: tensor.shape for file in files for name, tensor in file.tensors.items()}


def _weight_files(folder: Path) -> list[Path]:
    """Mistral's repositories hold the weights twice, under other names in `consolidated`."""
    files = sorted(folder.glob("*.safetensors"))
    return [file for file in files if not file.name.startswith("consolidated")] or files


def _stamps(folder: Path) -> list[tuple[str, int, int]]:
    found = ((file.name, file.stat()) for file in _weight_files(folder) if file.exists())
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]


def _shapes_in(folder: Path) -> Shapes:
    from safetensors import SafetensorError, safe_open

    shapes: Shapes = {}
    for file in _weight_files(folder):
        try:
            with safe_open(file, "numpy") as tensors:
                shapes |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InvalidRequest(f"{file} cannot be read: {error}.", "path") from None
    return shapes
