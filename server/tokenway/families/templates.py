"""The built-in templates by name, in the order in which they are tried."""

BUILT_IN_TEMPLATES = {
    "harmony": "tokenway.families.harmony.template:Harmony",
    "deepseek_v4": "tokenway.families.deepseek.template:DeepSeekV4",
    "deepseek_v32": "tokenway.families.deepseek.template:DeepSeekV32",
    "jinja": "tokenway.templates.jinja:JinjaTemplate",
}
