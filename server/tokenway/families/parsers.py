"""The built-in parsers, in the order in which they are tried. The names are vLLM's."""


def _by_name(names: dict[str, str]) -> dict[str, str]:
    return {
        name: f"tokenway.families.{target}"
        for target, spellings in names.items()
        for name in spellings.split()
    }


BUILT_IN_REASONING_PARSERS = _by_name(
    {
        "harmony.parser:HarmonyParser": "openai_gptoss",
        "mistral:REASONING": "mistral",
        "seed:REASONING": "seed_oss",
        "minimax:M3_REASONING": "minimax_m3",
        "gemma:REASONING": "gemma4",
        "cohere:REASONING": "cohere_command4",
        "cohere:COMMAND3_REASONING": "cohere_command3",
        "apertus:REASONING": "apertus",
        "inkling:REASONING": "inkling",
        "muse:REASONING": "muse_glimmer",
        "kimi_output:K3_REASONING": "kimi_k3",
        "qwen:REASONING": "qwen3 nemotron_v3 step3p5",
        "deepseek.output:R1_REASONING": "deepseek_r1 step5 glm45 glm47 ling3 kimi_k2 minimax_m2",
        "deepseek.output:V3_REASONING": "deepseek_v3 deepseek_v32 deepseek_v4 deepseek_v41",
    }
)

BUILT_IN_TOOL_PARSERS = _by_name(
    {
        "hermes:CALLS": "hermes qwen3_json granite4",
        "qwen:CALLS": "qwen3_coder qwen3_xml step3p5",
        "deepseek.output:V32_CALLS": "deepseek_v32",
        "deepseek.output:V4_CALLS": "deepseek_v4",
        "deepseek.output:V41_CALLS": "deepseek_v41",
        "deepseek.output:V3_CALLS": "deepseek_v3",
        "deepseek.output:V31_CALLS": "deepseek_v31",
        "mistral:CALLS": "mistral",
        "llama:JSON_CALLS": "llama3_json llama4_json",
        "lfm:CALLS": "lfm2",
        "llama:PYTHON_CALLS": "llama4_pythonic pythonic",
        "apertus:CALLS": "apertus",
        "cohere:CALLS": "cohere_command4 cohere_command3",
        "gemma:CALLS": "gemma4",
        "glm:CALLS": "glm47 glm45 ling3",
        "inkling:CALLS": "inkling",
        "kimi_output:K2_CALLS": "kimi_k2",
        "kimi_output:K3_CALLS": "kimi_k3",
        "minicpm:CALLS": "minicpm5",
        "minimax:M2_CALLS": "minimax_m2",
        "minimax:M3_CALLS": "minimax_m3",
        "muse:CALLS": "muse_glimmer",
        "seed:CALLS": "seed_oss",
        "harmony.parser:HarmonyCalls": "openai",
    }
)
