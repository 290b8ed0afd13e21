"""The flags of vLLM's engine that the transformers engine and `--engine none` have an answer to.

vLLM's own parser judges all of its flags, so one that is missing here still reaches it. Those
other engines refuse it, since they cannot tell whether it would change a result.
"""

MANY = -1
"""As a flag's number of values."""


def value_counts(switches: str = "", with_one: str = "", with_many: str = "") -> dict[str, int]:
    groups = {0: switches, 1: with_one, MANY: with_many}
    return {name: count for count, names in groups.items() for name in names.split()}


FOR_TRANSFORMERS = value_counts(
    switches="enable-prefix-caching",
    with_one="device dtype kv-cache-memory-bytes logprobs-mode max-num-seqs mm-processor-kwargs",
)
TUNING = value_counts(
    switches="""async-scheduling disable-custom-all-reduce disable-log-stats enable-chunked-prefill
    enable-expert-parallel enable-log-requests enable-lora enable-sleep-mode enforce-eager
    language-model-only""",
    with_one="""attention-backend block-size compilation-config config-format cpu-offload-gb
    data-parallel-size device-ids distributed-executor-backend download-dir gpu-memory-utilization
    kv-cache-dtype limit-mm-per-prompt load-format max-lora-rank max-loras max-num-batched-tokens
    max-num-queued-reqs optimization-level otlp-traces-endpoint pipeline-parallel-size
    scheduling-policy seed speculative-config structured-outputs-config tensor-parallel-size
    tokenizer-mode""",
    with_many="cudagraph-capture-sizes",
)
"""They decide how fast vLLM is, or where it runs, so another engine can pass over them."""
CHANGE_RESULTS = value_counts(
    switches="disable-sliding-window",
    with_one="hf-overrides pooler-config quantization",
)
"""Without an engine there are no results, so `--engine none` passes over these too."""
ENGINE_FLAGS = FOR_TRANSFORMERS | TUNING | CHANGE_RESULTS
