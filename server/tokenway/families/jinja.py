"""Jinja templates, with what their makers' code does around them."""

from tokenway.families.harmony.template import HarmonyTurns
from tokenway.families.kimi_k2_prompt import NumberedCallIds, TypeScriptTools
from tokenway.families.mistral_prompt import ShortCallIds
from tokenway.templates.jinja import JinjaTemplate


class JinjaWithConventions(JinjaTemplate):
    known_conventions = (ShortCallIds(), NumberedCallIds(), TypeScriptTools(), HarmonyTurns())
