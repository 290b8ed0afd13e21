"""The options of one model. Each field is a flag, a `TOKENWAY_*` variable and a key in the file."""

import json
import re
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    HttpUrl,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tokenway.config.limits import Limits
from tokenway.config.text_files import read_text
from tokenway.config.values import MIB, Count, FromJson, Listed, Name, Options, Secret, Words
from tokenway.core.conversation import ToolStrictLevel
from tokenway.core.location import Location

Truncation = Literal["disabled", "auto", "middle"]


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


class FormatSettings(Options):
    """The model and its format"""

    model: Name
    """A Hugging Face model name or a folder."""
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    tokenizer: str | None = None
    """Where the tokenizer and the template are, if not with the model."""
    tokenizer_revision: str | None = None
    """Their branch, tag or commit, if it is not the model's."""
    trust_remote_code: bool = False
    """Run Python code from the model's repository."""
    chat_template: str | None = None
    """A template name, a .jinja file, an MLC-LLM .json file, or Jinja text."""
    reasoning_parser: str | None = None
    """A reasoning parser's name, or none. Detected by default."""
    tool_call_parser: str | None = None
    """A tool-call parser's name, or none. Detected by default."""
    format_file: str | None = None
    """A YAML file that declares how the model writes reasoning and calls."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """Whether the model generates, or embeds or ranks."""
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    """Use a model that generates to embed or to rank."""
    token_cache_bytes: Count = 64 * MIB
    """A worker's memory for the ids of prompt text seen before. The first model's value is used
    once more, for the chat messages and tools seen before."""

    @property
    def location(self) -> Location:
        return Location(*(getattr(self, name) for name in Location._fields))


class SamplingDefaults(Options):
    """Outside these ranges, a value kills an engine behind vLLM's Rust frontend."""

    temperature: float | None = Field(default=None, ge=0, le=2, strict=True)
    top_p: float | None = Field(default=None, ge=0, le=1, strict=True)
    top_k: float | None = Field(default=None, ge=-1, lt=2**31, strict=True)
    """0 and -1 allow every token."""
    min_p: float | None = Field(default=None, ge=0, le=1, strict=True)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100, strict=True)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2, strict=True)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2, strict=True)
    max_new_tokens: Count | None = None
    """The most tokens in any reply."""
    do_sample: bool | None = None
    """false makes the default temperature 0, unless one is given beside it."""


class RequestSettings(Options):
    """Names and defaults"""

    served_model_name: Listed[Name] = []
    """A name that requests use; MODEL by default. One with * or ? is a pattern."""
    default_chat_template_kwargs: FromJson[dict[str, Any]] = {}
    """Template arguments, as JSON, for requests that do not set them."""
    generation_config: str = "auto"
    """Where sampling defaults come from: auto (the model), vllm (nowhere) or a folder."""
    override_generation_config: FromJson[SamplingDefaults] = SamplingDefaults()
    """Sampling defaults, as JSON, that win over those. Its max_new_tokens caps every reply."""
    truncation: Truncation = "disabled"
    """What to do with a prompt, or a text to embed or rank, that does not fit, unless the request
    says."""
    strict: bool = False
    """Refuse a request that would otherwise be adjusted, and repair no output."""
    tool_strict_level: ToolStrictLevel = "auto"
    """What a grammar enforces of every call: what the request asks for, also the call's markup and
    the tool's name (function), or also its arguments (parameter)."""
    enable_force_include_usage: bool = False
    """End every stream with the usage, even if the request does not ask."""
    open_responses: bool = False
    """Follow the Open Responses schema in the two places where OpenAI's types contradict it."""
    allowed_image_host: Listed[str] = []
    """A host name from which image URLs may be fetched."""


class ReplaySettings(Options):
    """Replay"""

    replay: bool = False
    """Reuse the sampled ids of turns that clients send back."""
    replay_bytes: Count = 256 * MIB
    """The size of a model's remembered turns in the store."""
    replay_ttl: float = Field(default=3600, gt=0, le=1e9)
    """Seconds for which an unused turn is remembered."""


class Adapter(Options):
    name: Name
    """The name that requests use."""
    path: Name
    """A folder or a Hugging Face name."""
    base_model_name: str | None = None
    """Accepted as in vLLM, and not used: the parent is the model that it is listed under."""
    is_3d_lora_weight: bool = False
    """For vLLM: the adapter's MoE weights are fused, with one tensor for each layer."""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("{"):
            return json.loads(value)
        name, is_split, path = value.partition("=")
        if not is_split:
            raise ValueError("write it as NAME=PATH")
        return {"name": name.strip(), "path": path.strip()}


def _adapters(value: Any) -> Any:
    if isinstance(value, dict):
        return [{"name": name, "path": path} for name, path in value.items()]
    return ([value] if "{" in value else value.split(",")) if isinstance(value, str) else value


class EngineSettings(Options):
    """The engine"""

    engine: str = "auto"
    """auto, vllm, transformers, none, or a plugin's name."""
    max_model_len: Count | None = None
    """The context length in tokens, such as 32768 or 32K. The model's own by default."""
    max_logprobs: int = Field(default=20, ge=-1)
    """The most alternatives that a request may ask for beside a token's logprob. -1 is no limit.
    Replicas need the flag too."""
    lora_modules: Annotated[list[Adapter], BeforeValidator(_adapters)] = []
    """A LoRA adapter to serve, as NAME=PATH."""
    engine_args: Words = []
    """The engine's own flags. A variable may hold them as a command line does."""


def _key_in(path: Path) -> str:
    try:
        words = read_text(path).split()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(words) != 1:
        raise ValueError(f"{path} must hold one key")
    return words[0]


class ReplicaSettings(Options):
    """Replicas"""

    upstream: Listed[HttpUrl] = []
    """A vLLM or SGLang server to generate on. A name with many addresses is many replicas."""
    upstream_api_key_file: Path | None = None
    """A file with the key to send to upstreams. It wins over --upstream-api-key."""
    upstream_api_key: Secret | None = Field(default=None, validate_default=True)
    """The key to send to upstreams."""
    upstream_model: Listed[str] = []
    """The `root` or `id` in a replica's /v1/models, where it is not named like MODEL."""
    upstream_sampling_masks: bool = False
    """Ask SGLang replicas for sampling masks. vLLM sends them under its --return-sampling-mask."""
    health_interval: PositiveFloat = 5
    """Seconds between checks of an idle replica, or of vLLM in process."""
    health_timeout: PositiveFloat = 15
    """Seconds without any token after which a checked replica counts as failed. vLLM in process
    counts as hung when it leaves a check unanswered for so long."""
    busy_timeout: PositiveFloat = 900
    """The same, for one whose engine shows that it is at work, as during a long prefill."""
    quarantine: PositiveFloat = 300
    """Seconds that a request which lost two replicas, or a replica with bad ids, is kept out."""

    @field_validator("upstream_api_key_file")
    @classmethod
    def _holds_a_key(cls, path: Path | None) -> Path | None:
        if path:
            _key_in(path)
        return path

    @field_validator("upstream_api_key", mode="before")
    @classmethod
    def _from_file(cls, key: Any, info: ValidationInfo) -> Any:
        return _key_in(path) if (path := info.data.get("upstream_api_key_file")) else key


MODEL_GROUPS = (FormatSettings, RequestSettings, EngineSettings, ReplicaSettings, ReplaySettings)


class PipelineSettings(
    FormatSettings, RequestSettings, EngineSettings, ReplicaSettings, ReplaySettings, Limits
):
    """What serving one model needs, with or without a server."""

    @property
    def names(self) -> list[str]:
        """The first is the one in replies. The others, patterns among them, are aliases."""
        names = self.served_model_name or self._among_engine_args("--served-model-name")
        exact = [name for name in names if not is_pattern(name)] or [self.model]
        return list(dict.fromkeys([*exact, *names]))

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_in_process(self) -> bool:
        """Whether the server runs this model's engine itself."""
        return not self.upstream and self.engine not in ("none", "remote")

    @property
    def most_logprobs(self) -> int:
        """`max_logprobs`, which may also stand among vLLM's flags."""
        given = [
            text
            for text in self._among_engine_args("--max-logprobs")
            if re.fullmatch(r"-?\d+", text)
        ]
        is_own = "max_logprobs" in self.model_fields_set or not given
        return self.max_logprobs if is_own else int(given[-1])

    def _among_engine_args(self, wanted: str) -> list[str]:
        words = [part for word in self.engine_args for part in word.split("=", 1)]
        pairs = pairwise(words)
        return [value for flag, value in pairs if flag.replace("_", "-") == wanted]

    def part(self, *groups: type[Options]) -> dict[str, Any]:
        return {name: getattr(self, name) for group in groups for name in group.model_fields}


class BatchOptions(Options):
    """Batch"""

    concurrency: Count = 64
    """The requests that run at a time."""
