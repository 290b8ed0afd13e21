"""Templates and parsers by name, in the order in which they are tried. The names are vLLM's."""

from tokenway.core.registry import Registry
from tokenway.families.harmony import HarmonyTurns
from tokenway.families.kimi_k2 import NumberedCallIds, TypeScriptTools
from tokenway.families.mistral import ShortCallIds
from tokenway.parsers.reasoning import ReasoningParser
from tokenway.parsers.tools import ToolParser
from tokenway.templates.base import Template
from tokenway.templates.jinja import JinjaTemplate


class JinjaWithConventions(JinjaTemplate):
    """A Jinja template, with what its maker's code does around it."""

    known_conventions = (ShortCallIds(), NumberedCallIds(), TypeScriptTools(), HarmonyTurns())


def _by_name(names: dict[str, str]) -> dict[str, str]:
    return {
        name: f"tokenway.families.{target}"
        for target, spellings in names.items()
        for name in spellings.split()
    }


TEMPLATES: Registry[type[Template]] = Registry(
    "template",
    "tokenway.templates",
    _by_name(
        {
            "harmony:Harmony": "harmony",
            "kimi_k3:KimiK3": "kimi_k3",
            "deepseek:DeepSeekV41": "deepseek_v41",
            "deepseek:DeepSeekV4": "deepseek_v4",
            "deepseek:DeepSeekV32": "deepseek_v32",
            "registries:JinjaWithConventions": "jinja",
        }
    ),
)

REASONING_PARSERS: Registry[type[ReasoningParser]] = Registry(
    "reasoning parser",
    "tokenway.reasoning_parsers",
    _by_name(
        {
            "harmony:HarmonyParser": "openai_gptoss",
            "mistral:REASONING": "mistral",
            "seed:REASONING": "seed_oss",
            "minimax:M3_REASONING": "minimax_m3",
            "gemma:REASONING": "gemma4",
            "cohere:REASONING": "cohere_command4",
            "cohere:COMMAND3_REASONING": "cohere_command3",
            "apertus:REASONING": "apertus",
            "inkling:REASONING": "inkling",
            "muse:REASONING": "muse_glimmer",
            "kimi_k3:REASONING": "kimi_k3",
            "qwen:REASONING": "qwen3 nemotron_v3 step3p5",
            "deepseek:R1_REASONING": "deepseek_r1 step5 glm45 glm47 ling3 kimi_k2 minimax_m2",
            "deepseek:V3_REASONING": "deepseek_v3 deepseek_v32 deepseek_v4 deepseek_v41",
        }
    )
    | {"none": "tokenway.parsers.reasoning:NoReasoning"},
)

TOOL_PARSERS: Registry[type[ToolParser]] = Registry(
    "tool-call parser",
    "tokenway.tool_parsers",
    _by_name(
        {
            "hermes:CALLS": "hermes qwen3_json granite4",
            "qwen:CALLS": "qwen3_coder qwen3_xml step3p5",
            "deepseek:V32_CALLS": "deepseek_v32",
            "deepseek:V4_CALLS": "deepseek_v4",
            "deepseek:V41_CALLS": "deepseek_v41",
            "deepseek:V3_CALLS": "deepseek_v3",
            "deepseek:V31_CALLS": "deepseek_v31",
            "mistral:CALLS": "mistral",
            "llama:JSON_CALLS": "llama3_json llama4_json",
            "lfm:CALLS": "lfm2",
            "llama:PYTHON_CALLS": "llama4_pythonic pythonic",
            "apertus:CALLS": "apertus",
            "cohere:CALLS": "cohere_command4 cohere_command3",
            "gemma:CALLS": "gemma4",
            "glm:CALLS": "glm47 glm45 ling3",
            "inkling:CALLS": "inkling",
            "kimi_k2:CALLS": "kimi_k2",
            "kimi_k3:CALLS": "kimi_k3",
            "minicpm:CALLS": "minicpm5",
            "minimax:M2_CALLS": "minimax_m2",
            "minimax:M3_CALLS": "minimax_m3",
            "muse:CALLS": "muse_glimmer",
            "seed:CALLS": "seed_oss",
            "harmony:HarmonyCalls": "openai",
        }
    ),
)
