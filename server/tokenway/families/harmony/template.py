"""OpenAI's Harmony format, for gpt-oss. The fixed texts are OpenAI's (Apache-2.0).

    <|start|>system<|message|>You are ChatGPT, ...<|end|><|start|>user<|message|>Hi<|end|>
    <|start|>assistant<|channel|>final<|message|>Hello.<|end|>

It follows the `openai-harmony` library, not the model's Jinja template, which loses calls.
"""

import json
import re
from collections.abc import Iterator
from itertools import takewhile

from tokenway.core.conversation import Conversation, Message, ResponseFormat
from tokenway.core.errors import InvalidRequest
from tokenway.families.harmony.tools import namespace
from tokenway.templates.base import Template
from tokenway.templates.conventions import Convention
from tokenway.templates.dates import prompt_date
from tokenway.templates.history import in_call_order, result_runs
from tokenway.templates.thinking import ThinkingControls
from tokenway.tokens.files import ModelFiles
from tokenway.tokens.vocabulary import Vocabulary

_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_EFFORTS = ("low", "medium", "high")
_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_DEPARTURES = re.compile(r'<\|constrain\|>|(?<=<\|message\|>)"|("|\n\n)(?=<\|end\|>)')
"""OpenAI's template has no <|constrain|>, quotes results, and ends instructions in a blank line."""


def _message(header: str, text: str, end: str = "<|end|>") -> str:
    return f"<|start|>{header}<|message|>{text}{end}"


class HarmonyTurns(Convention):
    """For a model with a template of its own. Some configs leave out the stop after a call."""

    finding = ("turns", "Harmony's")
    stop_strings = ("<|return|>", "<|call|>")
    turn_ends = ("<|end|>",)

    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        return all(marker in source and marker in vocabulary for marker in _MARKERS)


class Harmony(Template):
    keeps_text = True
    yields_to_jinja = True
    departures = _DEPARTURES
    stop_strings = HarmonyTurns.stop_strings
    turn_ends = HarmonyTurns.turn_ends
    reasoning_parser = "openai_gptoss"
    tool_call_parser = "openai"
    thinking = ThinkingControls(efforts={level: {} for level in _EFFORTS})

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        if all(marker in files.vocabulary for marker in _MARKERS):
            return "the vocabulary has Harmony's channel tokens"
        return None

    def render(self, conversation: Conversation) -> str:
        leading = list(takewhile(lambda message: message.is_instruction, conversation.messages))
        pieces = [_message("system", _system(conversation))]
        if developer := _developer(conversation, leading):
            pieces.append(_message("developer", developer))
        pieces += _history(conversation.messages[len(leading) :], conversation)
        if conversation.add_generation_prompt:
            pieces.append("<|start|>assistant")
        return "".join(pieces)


def _system(conversation: Conversation) -> str:
    effort = Harmony.thinking.nearest_effort(conversation.effort or "medium")
    if conversation.thinking is False:
        raise InvalidRequest(
            "This model always reasons, with an effort of low, medium or high.", "reasoning_effort"
        )
    if conversation.options.get("builtin_tools"):
        raise InvalidRequest(
            "This server runs no built-in tools. Declare a function in `tools` for each.",
            "chat_template_kwargs.builtin_tools",
        )
    if not isinstance(identity := conversation.options.get("model_identity", _IDENTITY), str):
        param = "chat_template_kwargs.model_identity"
        raise InvalidRequest(f"`{param}` must be a string.", param)
    text = f"{identity}\nKnowledge cutoff: 2024-06"
    if conversation.options.get("current_date", True) is not None:
        text += f"\nCurrent date: {prompt_date(conversation):%Y-%m-%d}"
    text += (
        f"\n\nReasoning: {effort}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message."
    )
    if conversation.tools:
        text += "\nCalls to these tools must go to the commentary channel: 'functions'."
    return text


def _developer(conversation: Conversation, leading: list[Message]) -> str:
    sections = []
    if instructions := "\n\n".join(message.text("") for message in leading):
        sections.append(f"# Instructions\n\n{instructions}")
    if conversation.tools:
        sections.append(f"# Tools\n\n## functions\n\n{namespace(conversation.tools)}")
    if (wanted := conversation.response_format) and wanted.schema is not None:
        sections.append(_response_format(wanted))
    return "\n\n".join(sections)


def _response_format(wanted: ResponseFormat) -> str:
    comment = f"// {wanted.description}\n" if wanted.description else ""
    schema = json.dumps(wanted.schema, ensure_ascii=False, separators=(",", ":"))
    return f"# Response Formats\n\n## {wanted.name}\n\n{comment}{schema}"


def _history(messages: tuple[Message, ...], conversation: Conversation) -> Iterator[str]:
    # Analysis is dropped once a final answer follows it; one still being written does not count.
    finished = messages[:-1] if conversation.continue_final_message else messages
    finals_left = sum(m.role == "assistant" and not m.calls for m in finished)
    names: dict[str | None, str] = {}
    for run, calls in result_runs(messages):
        # A result shows only its tool's name, so calls to one tool are told apart by position.
        if calls and len({call.name for call in calls}) < len(calls):
            run = in_call_order(run, calls)
        for message in run:
            text = message.text("")
            if message.role == "assistant":
                yield from _assistant(message, keep_analysis=not finals_left)
                finals_left -= finals_left > 0 and not message.calls
                names.update({call.id: call.name for call in message.calls})
            elif message.role == "tool":
                if not (name := names.get(message.call_id, message.name)):
                    raise InvalidRequest("A tool result's id matches no call.", "messages")
                yield _message(f"functions.{name} to=assistant<|channel|>commentary", text)
            elif message.is_instruction:
                yield _message("developer", f"# Instructions\n\n{text}")
            else:
                yield _message("user", text)


def _assistant(message: Message, keep_analysis: bool) -> Iterator[str]:
    if keep_analysis and message.reasoning:
        yield _message("assistant<|channel|>analysis", message.reasoning)
    text = message.text("")
    if text or not message.calls:
        yield _message(f"assistant<|channel|>{'commentary' if message.calls else 'final'}", text)
    for call in message.calls:
        header = f"assistant to=functions.{call.name}<|channel|>commentary <|constrain|>json"
        yield _message(header, call.arguments, "<|call|>")
