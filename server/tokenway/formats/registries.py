"""Templates and parsers by name, in the order in which they are tried. The names are vLLM's."""

from tokenway.core.registry import Registry
from tokenway.families.templates import BUILT_IN_TEMPLATES
from tokenway.parsers.reasoning import ReasoningParser
from tokenway.parsers.tools import ToolParser
from tokenway.templates.base import Template

TEMPLATES: Registry[type[Template]] = Registry(
    "template",
    "tokenway.templates",
    BUILT_IN_TEMPLATES,
)

REASONING_PARSERS: Registry[type[ReasoningParser]] = Registry(
    "reasoning parser",
    "tokenway.reasoning_parsers",
    {
        "openai_gptoss": "tokenway.families.harmony.parser:HarmonyParser",
        "mistral": "tokenway.parsers.think:MistralThinkParser",
        "seed_oss": "tokenway.parsers.think:SeedThinkParser",
        "deepseek_r1": "tokenway.parsers.think:ThinkParser",
        "qwen3": "tokenway.parsers.think:ThinkParser",
        "step5": "tokenway.parsers.think:ThinkParser",
        "deepseek_v3": "tokenway.parsers.think:VerbatimThinkParser",
        "deepseek_v32": "tokenway.parsers.think:VerbatimThinkParser",
        "deepseek_v4": "tokenway.parsers.think:VerbatimThinkParser",
        "none": "tokenway.parsers.reasoning:NoReasoning",
    },
)

TOOL_PARSERS: Registry[type[ToolParser]] = Registry(
    "tool-call parser",
    "tokenway.tool_parsers",
    {
        "hermes": "tokenway.families.hermes:HermesParser",
        "qwen3_json": "tokenway.families.hermes:HermesParser",
        "qwen3_coder": "tokenway.families.qwen_xml:QwenXmlParser",
        "qwen3_xml": "tokenway.families.qwen_xml:QwenXmlParser",
        "deepseek_v32": "tokenway.families.deepseek.dsml:DsmlV32Parser",
        "deepseek_v4": "tokenway.families.deepseek.dsml:DsmlV4Parser",
        "deepseek_v3": "tokenway.families.deepseek.calls:DeepSeekV3Parser",
        "deepseek_v31": "tokenway.families.deepseek.calls:DeepSeekV31Parser",
        "mistral": "tokenway.families.mistral:MistralParser",
        "llama3_json": "tokenway.families.llama:LlamaParser",
        "llama4_json": "tokenway.families.llama:LlamaParser",
        "openai": "tokenway.families.harmony.parser:HarmonyCalls",
    },
)
