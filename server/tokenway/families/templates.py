"""The built-in templates by name, in the order in which they are tried."""

BUILT_IN_TEMPLATES = {
    "harmony": "tokenway.families.harmony.template:Harmony",
    "kimi_k3": "tokenway.families.kimi_k3_prompt:KimiK3",
    "deepseek_v41": "tokenway.families.deepseek.template_v41:DeepSeekV41",
    "deepseek_v4": "tokenway.families.deepseek.template:DeepSeekV4",
    "deepseek_v32": "tokenway.families.deepseek.template:DeepSeekV32",
    "jinja": "tokenway.families.jinja:JinjaWithConventions",
}
