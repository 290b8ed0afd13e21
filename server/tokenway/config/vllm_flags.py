"""The flags of `vllm serve` that we handle or refuse ourselves. Any other is for vLLM to judge."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from os.path import commonprefix
from typing import Any, NamedTuple

from tokenway.config.engine_flags import ENGINE_FLAGS, MANY, value_counts
from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError

FIT_TO_MEMORY = ("auto", "-1")
"""As a `max_model_len`, these leave the choice to vLLM."""
SHARED = value_counts(
    switches="disable-fastapi-docs enable-force-include-usage enable-ssl-refresh trust-remote-code",
    with_one="""chat-template config convert default-chat-template-kwargs generation-config host
    log-level max-logprobs max-model-len model override-generation-config port reasoning-parser
    revision root-path runner ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile
    tokenizer tokenizer-revision tool-call-parser tool-strict-level uds""",
    with_many="api-key lora-modules served-model-name",
)
"""Flags of ours that vLLM has too, which may therefore be spelled in its ways."""
RENAMED = {
    "api-server-count": "workers",
    "allowed-origins": "cors_origin",
    "allowed-media-domains": "allowed_image_host",
    "shutdown-timeout": "drain_timeout",
    "h11-max-incomplete-event-size": "max_header_bytes",
}


def _each(reasons: dict[str, str]) -> dict[str, str]:
    return {name: reason for names, reason in reasons.items() for name in names.split()}


UNNEEDED = _each(
    {
        "enable-auto-tool-choice enable-prompt-tokens-details enable-request-id-headers "
        "enable-tokenizer-info-endpoint": "that is always on",
        "chat-template-content-format": "the template shows what it takes",
        "sse-keep-alive-interval": "streams get heartbeats (--heartbeat-interval)",
        "uvicorn-log-level disable-uvicorn-access-log disable-access-log-for-endpoints "
        "log-error-stack": "--log-level decides what is logged",
        "max-log-len enable-log-outputs enable-log-deltas": "prompts and replies are not logged",
        "enable-per-request-metrics enable-server-load-tracking": "/metrics has the figures",
        "allowed-methods allowed-headers allow-credentials": "--cors-origin decides alone",
        "h11-max-header-count max-tokenize-tokens": "limits in bytes bound that",
        "fingerprint-mode fingerprint-value": "replies carry no fingerprint",
        "allowed-local-media-path": "no request can name a file, so send images as data: URLs",
        "enable-scale-out enable-prompt-token-ids": "/v1/completions takes and returns token ids",
        "enable-offline-docs enable-flash-late-interaction cohere-is-reasoning-model "
        "cohere-format anthropic-disabled-thinking-effort dp-supervisor-probe-interval-s "
        "dp-supervisor-probe-timeout-s dp-supervisor-probe-failure-threshold "
        "data-parallel-supervisor-port endpoint-plugin-stop-timeout": (
            "it tunes a part of vLLM's server that is not used"
        ),
    }
)
RETIRED = {
    "swap-space": 1,
    "max-seq-len-to-capture": 1,
    "num-scheduler-steps": 1,
    "guided-decoding-backend": 1,
    "disable-cascade-attn": 0,
    "disable-mm-preprocessor-cache": 0,
    "disable-frontend-multiprocessing": 0,
    "enable-reasoning": 0,
}
"""With their numbers of values. Older recipes have them, and none changed a result."""
REPLACED = _each(
    {
        "task": "To embed or to rank, give --runner pooling, and --convert embed or --convert "
        "classify if the model was made to generate. Otherwise leave it out.",
        "rope-scaling rope-theta": "Give --hf-overrides '{\"rope_parameters\": {...}}'.",
        "override-pooler-config": "Give --pooler-config.",
        "cuda-graph-sizes": "Give --cudagraph-capture-sizes.",
        "speculative-model num-speculative-tokens": "Give --speculative-config.",
    }
)
"""Older recipes have these too, but to drop one would change what is served."""
IMPOSSIBLE = _each(
    {
        "headless headless-client-handshake-address": "Run `vllm serve` itself on that node.",
        "grpc grpc-port tokens-only mm-tensor-refs-config data-parallel-multi-port-external-lb": (
            "Run `vllm serve` with it, and give its HTTP address to --upstream."
        ),
        "middleware": "Keys and quotas go in --config; anything else, in a proxy in front.",
        "tool-parser-plugin reasoning-parser-plugin": (
            "Leave out the plugin and its parser's name to have the format detected, or port the "
            "parser to `tokenway.plugins`."
        ),
        "tool-server": "Run the tools in the client.",
        "trust-request-chat-template": "Serve the model under a second name with that template.",
        "trust-request-mm-kwargs": "Give the engine --mm-processor-kwargs.",
        "hf-token": "Set the variable HF_TOKEN.",
        "reasoning-effort-map": "Have requests name an effort that the model has.",
        "response-role": "Leave it out: replies have the role `assistant`.",
        "return-tokens-as-token-ids": "Have requests set `return_token_ids`.",
        "exclude-tools-when-tool-choice-none": "Have such requests leave out `tools`.",
    }
)
_ALWAYS = {"response-role": "assistant"}
"""With these values, or an empty one, a flag that we cannot honour asks for nothing."""
VALUE_COUNTS = (
    dict.fromkeys([*RENAMED, *UNNEEDED, *IMPOSSIBLE], 1)
    | value_counts(
        switches="""allow-credentials cohere-is-reasoning-model data-parallel-multi-port-external-lb
        disable-uvicorn-access-log enable-auto-tool-choice enable-flash-late-interaction
        enable-log-deltas enable-log-outputs enable-offline-docs enable-per-request-metrics
        enable-prompt-token-ids enable-prompt-tokens-details enable-request-id-headers
        enable-scale-out enable-server-load-tracking
        enable-tokenizer-info-endpoint exclude-tools-when-tool-choice-none grpc headless
        log-error-stack return-tokens-as-token-ids tokens-only trust-request-chat-template
        trust-request-mm-kwargs""",
        with_many="allowed-media-domains",
    )
    | SHARED
    | ENGINE_FLAGS
)
"""Of all the flags that we know."""
OTHER_NAMES = {
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dp": "data-parallel-size",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-ep": "enable-expert-parallel",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
}


class Flag(NamedTuple):
    name: str
    value_count: int
    is_off: bool = False

    @classmethod
    def unknown(cls, word: str) -> "Flag":
        """It is for vLLM's parser, with whatever values follow it."""
        return cls(word.lstrip("-").partition(".")[0].replace("_", "-"), MANY)


def is_flag(word: str) -> bool:
    """As opposed to a value, which may be a negative number or a text with spaces."""
    return bool(re.match(r"--?[a-zA-Z][^ =]*(=|$)", word))


def _opposite(name: str) -> str:
    return re.sub(
        r"^(en|dis)able-", lambda found: "disable-" if found[1] == "en" else "enable-", name
    )


@cache
def _spellings() -> dict[str, Flag]:
    counts = VALUE_COUNTS | RETIRED
    flags = {f"--{name}": Flag(name, count) for name, count in counts.items()}
    for name in (name for name, count in counts.items() if not count):
        for negation in (f"--no-{name}", f"--{_opposite(name)}"):
            flags.setdefault(negation, Flag(name, 0, is_off=True))
    return flags | {other: flags[f"--{name}"] for other, name in OTHER_NAMES.items()}


def find_flag(word: str) -> Flag | None:
    """One that we know, be it short, negated, abbreviated, or with underscores or keys."""
    if word.startswith("-O"):
        return Flag("optimization-level", int(word == "-O"))
    written, spellings = word.partition(".")[0].replace("_", "-"), _spellings()
    if written in spellings:
        return spellings[written]
    longer = {
        flag
        for spelling, flag in spellings.items()
        if spelling.startswith(written) and written.startswith("--") and flag.name not in RETIRED
    }
    return longer.pop() if len(longer) == 1 else None


def nearest(name: str, known: Iterable[str], cutoff: float = 0.5) -> str | None:
    return next(iter(get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)


def is_slip(name: str, known: Iterable[str]) -> bool:
    """Whether one wrong, missing, extra or swapped letter is all that parts it from a known name.

    No flag of vLLM's comes so close to another, so this need not wait for vLLM's parser.
    """
    for other in known:
        same = len(commonprefix([name, other]))
        a, b = name[same:], other[same:]
        is_swap = a[:2] == b[1::-1] and a[2:] == b[2:]
        if len(name) > 3 and a != b and (a[1:] in (b, b[1:]) or a == b[1:] or is_swap):
            return True
    return False


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to add to a message about this flag, or nothing. `known` has no dashes."""
    guess = nearest(word.lstrip("-").partition(".")[0].replace("_", "-"), known, cutoff=0.75)
    return f" Did you mean --{guess}?" if guess else ""


@dataclass
class VllmFlags:
    """Collects what such flags amount to."""

    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, flag: Flag, word: str, values: Sequence[str]) -> None:
        """`word` is the flag as it was written, which the engine reads as vLLM would."""
        name = flag.name
        asks_nothing = flag.is_off or list(values) in ([""], [_ALWAYS.get(name)])
        if name in IMPOSSIBLE and not asks_nothing:
            raise SetupError(f"tokenway cannot honour --{name}. {IMPOSSIBLE[name]}")
        if name in RENAMED:
            self.settings[RENAMED[name]] = _renamed_value(flag, values)
        elif name in RETIRED:
            self.notes.append(f"{word} is not needed: vLLM no longer has it")
        elif name in UNNEEDED:
            self.notes.append(f"{word} is not needed: {UNNEEDED[name]}")
        elif name in IMPOSSIBLE:
            self.notes.append(f"{word} is not needed: that is the default")
        else:
            is_like_flag = len(values) == 1 and is_flag(values[0])
            words = [f"{word}={values[0]}"] if is_like_flag else [word, *values]
            self.settings.setdefault("engine_args", []).extend(words)


def _renamed_value(flag: Flag, values: Sequence[str]) -> Any:
    if flag.value_count != 1:
        return list(values)
    if len(values) != 1:
        raise SetupError(f"--{flag.name} takes one value.")
    try:
        return json.loads(values[0])
    except ValueError:
        return values[0]


MATRYOSHKA_KEYS = frozenset({"is_matryoshka", "matryoshka_dimensions"})
"""They only say to which lengths an embedding may be cut, so they need nothing of an engine."""


def hf_overrides(words: Sequence[str]) -> Json:
    """From an engine's flags: one JSON object, or `--hf-overrides.KEY VALUE` for each key."""
    whole: Json = {}
    by_key: Json = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        written, has_value, value = word.partition("=")
        flag = find_flag(written) if is_flag(word) else None
        if not flag or flag.name != "hf-overrides":
            continue
        text, key = value if has_value else following, written.partition(".")[2]
        if key.endswith("+"):
            by_key[key[:-1]] = list(map(_value, text.split(",")))
        elif key:
            by_key[key] = _value(text)
        elif not isinstance(whole := _value(text), dict):
            raise SetupError("--hf-overrides takes a JSON object.")
    overrides = by_key or whole
    if not isinstance(overrides.get("matryoshka_dimensions") or [], list):
        raise SetupError("In --hf-overrides, `matryoshka_dimensions` is a list of numbers.")
    return overrides


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
