"""DeepSeek-V3.2 and V4, which come with Python encoders in place of Jinja templates.

    <｜begin▁of▁sentence｜>Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello.<｜end▁of▁sentence｜>
    <｜User｜>Is 91 prime?<｜Assistant｜><think>

Where the reference encoders fail or garble, these go on; docs/differences.md lists the cases.
"""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files as package_files
from typing import Any

from tokenway.core.conversation import Conversation, Message, ToolCall
from tokenway.core.errors import InvalidRequest
from tokenway.templates.base import Template
from tokenway.templates.history import in_call_order, lift_inline_thought, result_runs
from tokenway.templates.thinking import EFFORTS, ThinkingControls
from tokenway.tokens.files import ModelFiles

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, DSML = "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"
RESPONSE_FORMAT = (
    "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
)

_json = json.JSONEncoder(ensure_ascii=False).encode


@cache
def _text(name: str) -> str:
    path = package_files("tokenway.families.deepseek") / "texts" / f"deepseek-{name}.txt"
    return path.read_text(encoding="utf-8")


class DeepSeek(Template):
    keeps_text = True
    yields_to_jinja = True
    stop_strings = (EOS,)
    reasoning_parser = "deepseek_v3"
    thinking = ThinkingControls(on={"thinking": True}, off={"thinking": False})
    tag_start = DSML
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
            text += f"\n\n{RESPONSE_FORMAT}{_json(wanted.schema)}"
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
        return text + EOS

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
        return "".join([BOS, *self._write(conversation, messages)])

    @abstractmethod
    def _write(self, conversation: Conversation, messages: Sequence[Message]) -> list[str]:
        """The pieces after BOS. The first message is an instruction."""


def opening(thinks: bool) -> str:
    return "<think>" if thinks else "</think>"


class DeepSeekV32(DeepSeek):
    tool_call_parser = "deepseek_v32"
    version, calls_tag, part_separator, no_parameters = "v3.2", "function_calls", "\n", "\n"

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        is_later = "<｜latest_reminder｜>" in files.vocabulary or bool(files.templates)
        named = files.config.get("model_type") == "deepseek_v32"
        if DSML in files.vocabulary and (named or not is_later):
            return f"the vocabulary is DeepSeek-V3.2's, with {DSML}"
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
                    pieces += [cue or ASSISTANT, opening(thinks), self._assistant(message, thinks)]
                    cue, results_due = None, len(message.calls)
                elif message.role == asker:
                    text = message.text()
                    if asker == "developer":
                        text = f"{declarations}\n\n# The user's message is: {text}"
                    pieces += [f"{cue}</think>" if cue else "", USER, text]
                    cue, questions_left = ASSISTANT, questions_left - 1
                else:
                    pieces += ["\n\n" if cue else "", message.text(), declarations]
                declarations = ""
        if conversation.add_generation_prompt:
            if results_due > 0 and messages[-1].role == "tool":
                raise InvalidRequest("Every tool call needs a result.", "messages")
            pieces += [cue or ASSISTANT, opening(bool(conversation.thinking))]
        return pieces


class DeepSeekV4(DeepSeek):
    tool_call_parser = "deepseek_v4"
    version, calls_tag, part_separator, no_parameters = "v4", "tool_calls", "\n\n", ""
    # It has three levels, and DeepSeek's library takes the other names for one of them.
    thinking = replace(DeepSeek.thinking, efforts={level: {} for level in EFFORTS})

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        if DSML in files.vocabulary and files.config.get("model_type") == "deepseek_v4":
            return f"the architecture is deepseek_v4 and the vocabulary has {DSML}"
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
                    pieces += [ASSISTANT, opening(thinks), self._assistant(message, thinks)]
                    in_user_turn = False
                elif message.is_instruction:
                    pieces += ["\n\n" if in_user_turn else "", text]
                else:
                    if message.role == "tool":
                        text = f"<tool_result>{text}</tool_result>"
                    pieces += ["\n\n" if in_user_turn else USER, text]
                    in_user_turn = True
                    questions_left -= message.role == "user"
        if conversation.add_generation_prompt:
            pieces += [ASSISTANT, opening(thinking)]
        return pieces
