"""The sampling values of a request that does not set them."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenway.config.settings import RequestSettings, SamplingDefaults
from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError
from tokenway.core.text_files import read_text
from tokenway.tokens.files import ModelFiles


def sampling_defaults(files: ModelFiles, settings: RequestSettings) -> dict[str, Any]:
    """As fields of `Sampling`."""
    config = _generation_config(files, settings.generation_config)
    try:
        own = SamplingDefaults(
            **{n: config[n] for n in SamplingDefaults.model_fields if n in config}
        )
    except ValidationError as error:
        fault = error.errors()[0]
        raise SetupError(f"generation_config.json: `{fault['loc'][0]}`: {fault['msg']}.") from None
    override = settings.override_generation_config
    values = own.model_dump(exclude_none=True) | override.model_dump(exclude_none=True)
    if values.pop("do_sample", None) is False and override.temperature is None:
        values["temperature"] = 0.0
    if "top_k" in values:
        values["top_k"] = int(values["top_k"])
    values["max_tokens"] = values.pop("max_new_tokens", None)
    return values


def _generation_config(files: ModelFiles, source: str) -> Json:
    if source in ("auto", "vllm"):
        return files.generation_config if source == "auto" else {}
    path = Path(source, "generation_config.json")
    try:
        return dict(json.loads(read_text(path)))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"--generation-config: cannot read {path}: {error}") from None
