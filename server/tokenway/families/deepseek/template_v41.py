"""DeepSeek-V4.1, as `deepseek-recipe` writes it. The fixed texts are DeepSeek's (MIT).

    <｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: 75 (range 1-100, ...)

    Be brief.<｜User｜>Is 91 prime?<｜Assistant｜><think>

Unlike V4 it has a token for system messages, a numeric effort, and a space in each DSML tag.
"""

from collections.abc import Sequence
from dataclasses import replace

from tokenway.core.conversation import Conversation, Message, ResponseFormat, Tool
from tokenway.families.deepseek.template import ASSISTANT, DSML, USER, DeepSeek, opening
from tokenway.templates.history import sort_results
from tokenway.tokens.files import ModelFiles

_SYSTEM = "<｜System｜>"
_EFFORT = (
    "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
)
_EFFORTS = {"minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100}


def _as_declared(conversation: Conversation) -> Conversation:
    """DeepSeek's library gives each tool the same three keys, and hides tools that are off."""
    tools = tuple(
        Tool({"name": tool.name, "description": "", "parameters": {}} | tool.definition)
        for tool in (() if conversation.tool_choice == "none" else conversation.tools)
    )
    wanted = conversation.response_format
    if wanted and wanted.schema is None:
        wanted = ResponseFormat({"type": "json_object"})
    return replace(conversation, tools=tools, response_format=wanted)


class DeepSeekV41(DeepSeek):
    reasoning_parser = tool_call_parser = "deepseek_v41"
    version, calls_tag, part_separator, no_parameters = "v4.1", "calls", "\n\n", "\n"
    tag_start = f"{DSML} "
    thinking = replace(DeepSeek.thinking, efforts={level: {} for level in _EFFORTS})

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        named = files.config.get("model_type") == "deepseek_v41"
        if named and DSML in files.vocabulary and _SYSTEM in files.vocabulary:
            return f"the architecture is deepseek_v41 and the vocabulary has {_SYSTEM}"
        return None

    def _write(self, conversation: Conversation, messages: Sequence[Message]) -> list[str]:
        conversation = _as_declared(conversation)
        thinking = conversation.thinking is not False
        effort = _EFFORT.format(_EFFORTS[conversation.effort or "high"]) if thinking else ""
        spoken = [m for m in messages if not m.is_instruction or m.text("")]
        instruction = spoken.pop(0).text("\n\n") if spoken and spoken[0].is_instruction else ""
        head = effort + instruction + self._declarations(conversation)
        pieces = [_SYSTEM, head] if head else []
        # Without tools, a thought is kept only until anyone else speaks.
        others_left = sum(message.role != "assistant" for message in spoken)
        in_user_turn = False
        for message in sort_results(spoken):
            text = message.text("\n\n")
            others_left -= message.role != "assistant"
            if message.role == "assistant":
                thinks = thinking and (bool(conversation.tools) or not others_left)
                pieces += [ASSISTANT, opening(thinks), self._assistant(message, thinks)]
                in_user_turn = False
            elif message.is_instruction:
                pieces += [_SYSTEM, text]
                in_user_turn = False
            else:
                text = f"<tool_result>{text}</tool_result>" if message.role == "tool" else text
                pieces += ["\n\n" if in_user_turn else USER, text]
                in_user_turn = True
        if conversation.add_generation_prompt:
            pieces += [ASSISTANT, opening(thinking)]
        return pieces
