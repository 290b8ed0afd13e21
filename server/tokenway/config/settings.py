"""Every option. Each field is a flag and a `TOKENWAY_*` variable."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    HttpUrl,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

MIB = 1 << 20
Truncation = Literal["disabled", "auto", "middle"]


def _split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


_Commas = BeforeValidator(_split_commas)
_Key = Annotated[SecretStr, Field(min_length=1)]


class FormatSettings(BaseModel):
    model_config = SettingsConfigDict(use_attribute_docstrings=True)

    model: str
    """A Hugging Face model name or a folder."""
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    trust_remote_code: bool = False
    """Run Python code from the model's repository."""
    chat_template: str | None = None
    """A template name, a .jinja file, or an MLC-LLM .json file."""
    reasoning_parser: str | None = None
    """A reasoning parser's name, or none. Detected by default."""
    tool_call_parser: str | None = None
    """A tool-call parser's name, or none. Detected by default."""
    max_model_len: PositiveInt | None = None
    """The context length in tokens. The model's own by default."""
    truncation: Truncation = "disabled"
    """What to do with a prompt that does not fit, unless the request says."""
    token_cache_bytes: PositiveInt = 64 * MIB
    """Memory for the ids of prompt text seen before."""


class Limits(BaseModel):
    model_config = SettingsConfigDict(use_attribute_docstrings=True)

    max_body_bytes: PositiveInt = 32 * MIB
    """The size of a request body, after decompression."""
    max_json_depth: int = Field(default=64, ge=8, le=128)
    """The nesting of a request's JSON, schemas included."""
    max_json_values: PositiveInt = 3_000_000
    """The values in a request's JSON, token ids included."""
    max_json_fields: PositiveInt = 400_000
    """Those of them that are objects, lists or fields, or are in tools, schemas and arguments."""
    max_messages: PositiveInt = 10_000
    """The messages in a request."""
    max_tools: PositiveInt = 1024
    """The tools in a request."""
    max_schema_size: PositiveInt = 100_000
    """The parts of all schemas that a request's grammar holds to, with references expanded."""
    max_pattern_length: PositiveInt = 4096
    """The characters in a `pattern` of such a schema."""
    max_n: PositiveInt = 128
    """The choices for one prompt."""
    max_choices: PositiveInt = 2048
    """The choices for all prompts of one request."""
    max_stop_strings: PositiveInt = 64
    """The stop strings in a request."""
    max_stop_length: PositiveInt = 1024
    """The characters in a stop string."""
    max_listed_ids: PositiveInt = 65_536
    """The entries of `logit_bias`, and those of `stop_token_ids`."""
    max_request_bytes: PositiveInt = 256 * MIB
    """What all choices of a request send to the engine: each has its ids, images and grammar."""
    max_reply_bytes: PositiveInt = 256 * MIB
    """The size of a reply that is not streamed, and of a prompt's logprobs in any reply."""
    max_images: PositiveInt = 64
    """The images in a request."""
    max_image_bytes: PositiveInt = 20 * MIB
    """The size of an image file."""
    max_image_pixels: PositiveInt = 40_000_000
    """The width times the height of an image."""
    max_request_pixels: PositiveInt = 400_000_000
    """The pixels of all images in a request, times `n`."""
    max_decoded_pixels: PositiveInt = 140_000_000
    """The pixels of all images in a request, each counted once."""


class PipelineSettings(BaseSettings, FormatSettings, Limits):
    """What generating needs, with or without a server."""

    model_config = SettingsConfigDict(
        env_prefix="TOKENWAY_", env_ignore_empty=True, hide_input_in_errors=True
    )

    engine: str = "auto"
    """auto, vllm, transformers, none, or a plugin's name."""
    upstream: Annotated[list[HttpUrl], NoDecode, _Commas] = []
    """A vLLM server to generate on. A name with many addresses is many replicas."""
    upstream_api_key: _Key | None = None
    """The key to send to upstreams."""
    health_interval: PositiveFloat = 5
    """Seconds between checks of an idle replica."""
    health_timeout: PositiveFloat = 15
    """Seconds without any token after which a checked replica counts as failed."""
    busy_timeout: PositiveFloat = 900
    """The same, for one whose engine shows that it is at work, as during a long prefill."""
    quarantine: PositiveFloat = 300
    """Seconds that a request which lost two replicas, or a replica with bad ids, is kept out."""
    upstream_model: Annotated[list[str], NoDecode, _Commas] = []
    """The `root` or `id` in a replica's /v1/models, where it is not named like MODEL."""
    served_model_name: str | None = None
    """The name that requests use. MODEL by default."""
    allowed_image_host: Annotated[list[str], NoDecode, _Commas] = []
    """A host name from which image URLs may be fetched."""
    replay: bool = False
    """Reuse the sampled ids of turns that clients send back."""
    replay_bytes: PositiveInt = 256 * MIB
    """Memory for remembered turns."""
    replay_ttl: PositiveFloat = 3600
    """Seconds for which an unused turn is remembered."""
    engine_args: list[str] = []
    """The flags after `--`."""

    @model_validator(mode="after")
    def _take_name_from_engine_args(self) -> Self:
        """Users of `vllm serve` put it among the engine's flags."""
        words = [part for word in self.engine_args for part in word.split("=", 1)]
        for flag, value in pairwise(words):
            if flag.replace("_", "-") == "--served-model-name":
                self.served_model_name = self.served_model_name or value
        return self

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def isolates_keys(self) -> bool:
        """Whether each key has a prefix cache of its own."""
        return False


class BatchSettings(PipelineSettings):
    concurrency: PositiveInt = 64
    """The requests that run at a time."""


class Settings(PipelineSettings):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on."""
    workers: PositiveInt = 1
    """Processes that share the port. More than one needs --upstream or --engine none."""
    api_key: Annotated[list[_Key], NoDecode, _Commas] = []
    """A key that clients must send."""
    api_key_file: Path | None = None
    """A file of such keys, one a line."""
    cors_origin: Annotated[list[str], NoDecode, _Commas] = []
    """An origin that browsers may call from."""
    share_prefix_cache: bool = False
    """Let all keys use one prefix cache. Each can then test guesses at the others' prompts."""
    max_header_bytes: PositiveInt = 64 * 1024
    """The size of a request's first line and headers."""
    header_timeout: PositiveFloat = 30
    """Seconds in which they must arrive."""
    max_pending_body_bytes: PositiveInt = 512 * MIB
    """The large bodies that one worker is receiving, or has not yet turned into prompts."""
    max_unread_bytes: PositiveInt = 512 * MIB
    """The replies that one worker holds for clients that are slow to read them."""
    max_concurrent_requests: PositiveInt = 2048
    """The POST requests that one worker handles at a time."""
    heartbeat_interval: PositiveFloat = 15
    """Seconds of silence after which a stream gets a heartbeat."""
    stall_timeout: PositiveFloat = 300
    """Seconds for which a client may leave a request unsent or a reply unread."""
    drain_timeout: NonNegativeFloat = 120
    """Seconds that requests get to finish after SIGTERM."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least level to log."""
    otlp_endpoint: HttpUrl | None = None
    """An OTLP/HTTP collector for traces. Needs the otel extra."""

    @property
    def isolates_keys(self) -> bool:
        return bool(self.api_key or self.api_key_file) and not self.share_prefix_cache
