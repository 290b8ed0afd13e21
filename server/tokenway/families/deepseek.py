"""DeepSeek's thought and calls, and the prompts of V3.2, V4 and V4.1.

Calls are JSON up to V3.1, and DSML since V3.2.
"""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files as package_files
from typing import Any

from tokenway.core.conversation import Conversation, Message, ResponseFormat, Tool, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.parsers.declarations import CallFormat, ReasoningFormat
from tokenway.parsers.declared_calls import DeclaredCalls, call_parser
from tokenway.parsers.declared_reasoning import reasoning_parser
from tokenway.templates.base import Template
from tokenway.templates.history import in_call_order, lift_inline_thought, result_runs, sort_results
from tokenway.templates.thinking import EFFORTS, ThinkingControls
from tokenway.tokens.files import ModelFiles

R1_REASONING = reasoning_parser(
    ReasoningFormat(thought="<think>\n{reasoning}\n</think>\n\n", hint="")
)
V3_REASONING = reasoning_parser(
    ReasoningFormat(thought="<think>{reasoning}</think>", keeps_newlines=True)
)

_V31 = CallFormat(
    shape="name-then-json",
    block="<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>",
    call="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
)
V31_CALLS = call_parser(_V31)

_V3 = _V31.but(
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
    "```json\n{arguments}\n```<｜tool▁call▁end｜>",
    separator="\n",
)
V3_CALLS = call_parser(_V3, _V3.but(call=_V3.call.replace("```json", "```"), use="accept"))


def _dsml(block: str, space: str = "") -> type[DeclaredCalls]:
    """An invoke without its block is still a call."""
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    form = CallFormat(
        shape="tagged",
        lead="\n\n",
        block=f"{start}{block}>\n{{calls}}\n{end}{block}>",
        call=f'{start}invoke name="{{name}}">\n{{arguments}}\n{end}invoke>',
        separator="\n",
        argument=f'{start}parameter name="{{key}}" string="{{type}}">{{value}}{end}parameter>',
        argument_separator="\n",
        types={"string": "true", "other": "false"},
    )
    return call_parser(form, form.but(block=f"{{calls}}\n{end}{block}>", use="report"))


V32_CALLS = _dsml("function_calls")
V4_CALLS = _dsml("tool_calls")
V41_CALLS = _dsml("calls", space=" ")

_BOS, _EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT, _DSML = "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"
_RESPONSE_FORMAT = (
    "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
)

_json = json.JSONEncoder(ensure_ascii=False).encode


@cache
def _text(name: str) -> str:
    path = package_files("tokenway.families") / "deepseek_texts" / f"deepseek-{name}.txt"
    return path.read_text(encoding="utf-8")


class DeepSeek(Template):
    """What the versions share. They come with Python encoders in place of Jinja templates.

        <｜begin▁of▁sentence｜>Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello.
        <｜end▁of▁sentence｜><｜User｜>Is 91 prime?<｜Assistant｜><think>

    Where the reference encoders fail or garble, these go on, as docs/reference/models.md lists.
    """

    keeps_text = True
    yields_to_jinja = True
    stop_strings = (_EOS,)
    reasoning_parser = "deepseek_v3"
    thinking = ThinkingControls(on={"thinking": True}, off={"thinking": False})
    tag_start = _DSML
    version: str
    calls_tag: str
    part_separator: str
    no_parameters: str

    def _declarations(self, conversation: Conversation) -> str:
        text = ""
        if conversation.tools:
            schemas = "\n".join(_json(tool.definition) for tool in conversation.tools)
            text += "\n\n" + _text(f"{self.version}-tools").replace("{tool_schemas}", schemas)
        if (wanted := conversation.response_format) and wanted.schema is not None:
            text += f"\n\n{_RESPONSE_FORMAT}{_json(wanted.schema)}"
        return text

    def _assistant(self, message: Message, thinks: bool) -> str:
        if (text := message.derived.get(key := (type(self), thinks))) is None:
            text = message.derived[key] = self._write_assistant(message, thinks)
        return str(text)

    def _write_assistant(self, message: Message, thinks: bool) -> str:
        message = lift_inline_thought(message)
        text = f"{message.reasoning or ''}</think>" if thinks else ""
        text += message.text(self.part_separator)
        if message.calls:
            invokes = "".join(map(self._invoke, message.calls))
            tag = self.tag_start + self.calls_tag
            text += f"\n\n<{tag}>\n{invokes}</{tag}>"
        return text + _EOS

    def _invoke(self, call: ToolCall) -> str:
        parameters = "".join([self._parameter(name, value) for name, value in call.values.items()])
        tag = f"{self.tag_start}invoke"
        return f'<{tag} name="{call.name}">\n{parameters or self.no_parameters}</{tag}>\n'

    def _parameter(self, name: str, value: Any) -> str:
        is_string, tag = isinstance(value, str), f"{self.tag_start}parameter"
        return (
            f'<{tag} name="{name}" string="{"true" if is_string else "false"}">'
            f"{value if is_string else _json(value)}</{tag}>\n"
        )

    def render(self, conversation: Conversation) -> str:
        messages = list(conversation.messages)
        if not messages[0].is_instruction:
            messages.insert(0, Message("system"))
        return "".join([_BOS, *self._write(conversation, messages)])

    @abstractmethod
    def _write(self, conversation: Conversation, messages: Sequence[Message]) -> list[str]:
        """The pieces after BOS. The first message is an instruction."""


def _opening(thinks: bool) -> str:
    return "<think>" if thinks else "</think>"


class DeepSeekV32(DeepSeek):
    tool_call_parser = "deepseek_v32"
    version, calls_tag, part_separator, no_parameters = "v3.2", "function_calls", "\n", "\n"

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        is_later = "<｜latest_reminder｜>" in files.vocabulary or bool(files.templates)
        named = files.config.get("model_type") == "deepseek_v32"
        if _DSML in files.vocabulary and (named or not is_later):
            return f"the vocabulary is DeepSeek-V3.2's, with {_DSML}"
        return None

    def _write(self, conversation: Conversation, messages: Sequence[Message]) -> list[str]:
        # `developer` asks a search agent's question; beside a user it is OpenAI's word for system.
        asker = "user" if conversation.last_user_index >= 0 else "developer"
        questions_left = sum(message.role == asker for message in messages)
        declarations = self._declarations(conversation)
        pieces: list[str] = []
        # What must precede the assistant. It is held back so that late notes come before it.
        cue: str | None = None
        results_due = 0
        for run, calls in result_runs(messages):
            if calls is not None:
                if len(run) > results_due:
                    raise InvalidRequest("There are more tool results than calls.", "messages")
                if results_due == len(calls):
                    pieces.append("\n\n<function_results>")
                pieces += [f"\n<result>{m.text()}</result>" for m in in_call_order(run, calls)]
                results_due -= len(run)
                if not results_due:
                    pieces.append("\n</function_results>")
                    cue = "\n\n"
                continue
            for message in run:
                if message.role == "assistant":
                    thinks = bool(conversation.thinking) and not questions_left
                    pieces += [
                        cue or _ASSISTANT,
                        _opening(thinks),
                        self._assistant(message, thinks),
                    ]
                    cue, results_due = None, len(message.calls)
                elif message.role == asker:
                    text = message.text()
                    if asker == "developer":
                        text = f"{declarations}\n\n# The user's message is: {text}"
                    pieces += [f"{cue}</think>" if cue else "", _USER, text]
                    cue, questions_left = _ASSISTANT, questions_left - 1
                else:
                    pieces += ["\n\n" if cue else "", message.text(), declarations]
                declarations = ""
        if conversation.add_generation_prompt:
            if results_due > 0 and messages[-1].role == "tool":
                raise InvalidRequest("Every tool call needs a result.", "messages")
            pieces += [cue or _ASSISTANT, _opening(bool(conversation.thinking))]
        return pieces


class DeepSeekV4(DeepSeek):
    tool_call_parser = "deepseek_v4"
    version, calls_tag, part_separator, no_parameters = "v4", "tool_calls", "\n\n", ""
    # It has three levels, and DeepSeek's library takes the other names for one of them.
    thinking = replace(DeepSeek.thinking, efforts={level: {} for level in EFFORTS})

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        if _DSML in files.vocabulary and files.config.get("model_type") == "deepseek_v4":
            return f"the architecture is deepseek_v4 and the vocabulary has {_DSML}"
        return None

    def _write(self, conversation: Conversation, messages: Sequence[Message]) -> list[str]:
        thinking = conversation.thinking is not False
        pieces: list[str] = []
        if thinking and conversation.effort not in ("minimal", "low"):
            level = "max" if conversation.effort == "max" else "high"
            pieces.append(_text(f"v4-effort-{level}"))
        pieces += [messages[0].text("\n\n"), self._declarations(conversation)]
        questions_left = sum(message.role == "user" for message in messages)
        in_user_turn = False
        for run, calls in result_runs(messages[1:]):
            for message in in_call_order(run, calls or ()):
                text = message.text("\n\n")
                if message.role == "assistant":
                    thinks = thinking and (bool(conversation.tools) or not questions_left)
                    pieces += [_ASSISTANT, _opening(thinks), self._assistant(message, thinks)]
                    in_user_turn = False
                elif message.is_instruction:
                    pieces += ["\n\n" if in_user_turn else "", text]
                else:
                    if message.role == "tool":
                        text = f"<tool_result>{text}</tool_result>"
                    pieces += ["\n\n" if in_user_turn else _USER, text]
                    in_user_turn = True
                    questions_left -= message.role == "user"
        if conversation.add_generation_prompt:
            pieces += [_ASSISTANT, _opening(thinking)]
        return pieces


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
    """DeepSeek-V4.1, as `deepseek-recipe` writes it. The fixed texts are DeepSeek's (MIT).

        <｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: 75 (range 1-100, ...)

        Be brief.<｜User｜>Is 91 prime?<｜Assistant｜><think>

    Unlike V4 it has a token for system messages, a numeric effort, and a space in each DSML tag.
    """

    reasoning_parser = tool_call_parser = "deepseek_v41"
    version, calls_tag, part_separator, no_parameters = "v4.1", "calls", "\n\n", "\n"
    tag_start = f"{_DSML} "
    thinking = replace(DeepSeek.thinking, efforts={level: {} for level in _EFFORTS})

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        named = files.config.get("model_type") == "deepseek_v41"
        if named and _DSML in files.vocabulary and _SYSTEM in files.vocabulary:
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
                pieces += [_ASSISTANT, _opening(thinks), self._assistant(message, thinks)]
                in_user_turn = False
            elif message.is_instruction:
                pieces += [_SYSTEM, text]
                in_user_turn = False
            else:
                text = f"<tool_result>{text}</tool_result>" if message.role == "tool" else text
                pieces += ["\n\n" if in_user_turn else _USER, text]
                in_user_turn = True
        if conversation.add_generation_prompt:
            pieces += [_ASSISTANT, _opening(thinking)]
        return pieces
