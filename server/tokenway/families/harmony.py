"""OpenAI's Harmony format, for gpt-oss. The fixed texts are OpenAI's (Apache-2.0).

    <|start|>system<|message|>You are ChatGPT, ...<|end|><|start|>user<|message|>Hi<|end|>
    <|start|>assistant<|channel|>final<|message|>Hello.<|end|>

It follows the `openai-harmony` library, not the model's Jinja template, which loses calls.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from tokenway.core.conversation import Conversation, Json, Message, ResponseFormat, Tool
from tokenway.core.errors import InvalidRequest
from tokenway.core.grammar import (
    Grammar,
    Literal,
    Many,
    Maybe,
    Thought,
    Without,
    one_of,
    series,
)
from tokenway.grammars.lookup import as_list, as_object
from tokenway.parsers.constraint import Constraint
from tokenway.parsers.json_calls import JsonToolParser
from tokenway.parsers.output import Output, Write
from tokenway.parsers.reasoning import MessageText, ReasoningParser, Start
from tokenway.parsers.scanner import Ended, Malformed, Reading
from tokenway.parsers.value_grammars import JsonValues
from tokenway.parsers.values import is_json
from tokenway.templates.base import Template, prompt_date
from tokenway.templates.history import in_call_order, result_runs
from tokenway.templates.jinja import Convention
from tokenway.templates.thinking import ThinkingControls
from tokenway.tokens.files import ModelFiles
from tokenway.tokens.vocabulary import Vocabulary

_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_EFFORTS = ("low", "medium", "high")
_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_DEPARTURES = re.compile(r'<\|constrain\|>|(?<=<\|message\|>)"|("|\n\n)(?=<\|end\|>)')
"""OpenAI's template has no <|constrain|>, quotes results, and ends instructions in a blank line."""

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_ENDS = (END, "<|call|>", "<|return|>")
_BODY_ENDS = (*_ENDS, START, CHANNEL)
"""A message that lacks its end token ends where the next header starts."""
_RECIPIENT = re.compile(r"(?:(?<![^\s>])|(?<=commentary)|(?<=assistant))to=([^\s<]*)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|\w*)")
_FRAMING = re.compile(r"^\s*assistant\b|<\|constrain\|>\s*\w*|\s(?:json|code)\s*$|<\|\w+\|>")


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


def _message(header: str, text: str, end: str = "<|end|>") -> str:
    return f"<|start|>{header}<|message|>{text}{end}"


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


class _Header(NamedTuple):
    channel: str | None
    recipient: str | None
    stray: str
    regular: bool


def _read_header(text: str, *, repairs: bool) -> _Header:
    recipients = [name for name in _RECIPIENT.findall(text) if name not in ("", "assistant")]
    channels = _CHANNEL.findall(text)
    stray = _FRAMING.sub("", _CHANNEL.sub("", _RECIPIENT.sub("", text)))
    channel = channels[0] if channels else None
    name = recipients[0].removeprefix("functions.") if recipients else ""
    if repairs:
        name = name.split("to=")[0].rpartition("functions.")[2]
    known = channel in ("analysis", "commentary", "final") and len(channels) == 1
    return _Header(
        channel, name or None, stray, known and len(recipients) < 2 and not stray.strip()
    )


class HarmonyCalls(JsonToolParser):
    """Reads the body of a message that has a recipient. `HarmonyParser` reads all else."""

    openers = ()
    reasoning_parser = "openai_gptoss"

    def parse(self) -> Reading[None]:
        if self.recipient:
            yield from self.attempt(self.block(self.recipient))

    def block(self, opener: str) -> Reading[None]:
        self.start_call(opener)
        if self.out.rejects:
            yield from self._as_written()
        elif (yield from self.look("{")):
            yield from self.json_arguments()
            while (yield from self.skip("}")):
                self.slip("tool_arguments")
            if not (yield from self.is_at_end()):
                yield from self.until(into=self.stray)
        else:  # The maker's own tools take code.
            with suppress(Ended):
                yield from self.until(into=self.arguments)
            if self.cut_off:
                raise Ended
        self.end_call()

    def _as_written(self) -> Reading[None]:
        """The header has made it a call, whatever its body is."""
        with suppress(Ended):
            yield from self.until()
        body = self.give_back().strip()
        self.arguments(body)
        if self.cut_off:
            raise Ended
        if not is_json(self.out.vocabulary.from_symbols(body)):
            self.out.remark("tool_arguments")
            self.call.is_broken = True


class HarmonyParser(ReasoningParser):
    """Harmony's channels: analysis is reasoning, a recipient makes a call, the rest is content.

        <|channel|>analysis<|message|>I need the tool.<|end|><|start|>assistant
        <|channel|>commentary to=functions.ls <|constrain|>json<|message|>{}<|call|>

    The output starts inside a header. Words that belong in no header are kept: as content where no
    message follows them, and otherwise as reasoning, so that they spoil neither an answer nor a
    call.
    """

    tool_call_parser = "openai"

    def __init__(self, out: Output, start: Start) -> None:
        super().__init__(out, start)
        self.thinking = start.prefill == "reasoning"
        self.answering = start.prefill == "content"
        self._spoken: set[Write] = set()
        self._times_closed = 0

    @classmethod
    def recognise(cls, template: str, vocabulary: Vocabulary) -> str | None:
        return f"the template writes {CHANNEL}" if CHANNEL in template else None

    def parse(self) -> Reading[None]:
        if self.start.prefill:
            yield from self._body(self.out.reasoning if self.thinking else self.out.content)
        while True:
            yield from self._message()

    def _message(self) -> Reading[None]:
        out, spell = self.out, self.out.vocabulary.from_symbols
        self.unclaimed.clear()
        try:
            text, marker = yield from self.read_name(MESSAGE, START, *_ENDS)
        except (Ended, Malformed):
            text, marker = self.give_back(), ""
        self.unclaimed.clear()
        header = _read_header(spell(text), repairs=out.repairs)
        into = out.reasoning if header.channel == "analysis" else out.content
        if marker != MESSAGE:
            if header.stray.strip():
                out.flag("header")
                yield from self._body(into, header.stray, closed=bool(marker))
            elif self.ended and not marker:
                raise Ended
            return
        if not header.regular:
            out.flag("header")
            if header.recipient and not out.repairs:
                yield from self._body(out.content, text + marker)
                return
            yield from self._body(out.reasoning, header.stray.strip(), closed=True)
        if header.recipient and self.tool_parser:
            yield from self._call(header.recipient)
        else:
            yield from self._body(into)

    def _call(self, recipient: str) -> Reading[None]:
        calls = HarmonyCalls(self.out, self.start.tools)
        calls.recipient = recipient
        calls.feed("")
        try:
            yield from self.until(*_BODY_ENDS, into=calls.feed, consume=False)
        except Ended:
            calls.finish(cut_off=self.cut_off)
            raise
        calls.finish(cut_off=False)

    def _body(self, into: Write, text: str = "", *, closed: bool = False) -> Reading[None]:
        out, write = self.out, MessageText(into, self._spoken)
        write(text)
        if closed:
            return
        self.thinking = into == out.reasoning
        try:
            yield from self.until(*_BODY_ENDS, into=write, consume=False)
        except Ended:
            if self.thinking and not self.cut_off:
                out.flag("unclosed_reasoning")
            raise
        self.thinking = False

    def closing(self) -> str:
        self._times_closed += 1
        # With tools the model may pick the next channel, once; it could pick analysis again.
        self.answering = not self.tool_parser or self._times_closed > 1
        return f"{END}{START}assistant" + (f"{CHANNEL}final{MESSAGE}" if self.answering else "")

    def grammar(self, constraint: Constraint) -> Grammar:
        bound = constraint.content
        content = Without((END, START, CHANNEL)) if bound is None else bound
        if self.answering:
            return content
        json_type = Maybe(one_of(" <|constrain|>json", "<|constrain|>json", " json"))
        endings = (
            [] if constraint.must_call else [series(f"{CHANNEL}final", json_type, MESSAGE, content)]
        )
        for tool in constraint.tools:
            to, channel = series(" to=functions.", Literal(tool.name)), f"{CHANNEL}commentary"
            header = one_of(series(channel, to), series(to, channel))
            endings.append(series(header, json_type, MESSAGE, JsonValues(tool).whole_arguments()))
        rest_of_message = series(Thought(END, (START, CHANNEL, *_ENDS)), f"{START}assistant")
        channels = [] if self._times_closed else ["analysis"]
        if bound is None:  # A preamble is content, which a schema would forbid.
            channels.append("commentary")
        messages = [series(f"{CHANNEL}{channel}{MESSAGE}", rest_of_message) for channel in channels]
        return series(
            rest_of_message if self.thinking else "",
            Many(one_of(*messages)) if messages else "",
            one_of(*endings),
        )


def namespace(tools: Iterable[Tool]) -> str:
    """Tools as the TypeScript-like declarations that gpt-oss was trained on.

        // Get the weather.
        type get_weather = (_: {
        unit?: "celsius" | "fahrenheit", // default: celsius
        }) => any;

    The oddities, such as unescaped strings and a description printed twice, are the reference's.
    """
    return f"namespace functions {{\n\n{''.join(map(_function, tools))}}} // namespace functions"


def _function(tool: Tool) -> str:
    lines = tool.definition.get("description", "").replace("\r\n", "\n").split("\n")
    comment = "".join(f"// {line}\n" for line in (lines if lines[-1] else lines[:-1]))
    argument = "" if tool.parameters is None else f"_: {_type(tool.parameters, '')}"
    return f"{comment}type {tool.name} = ({argument}) => any;\n\n"


def _string(schema: Json, key: str) -> str | None:
    value = schema.get(key)
    return value if isinstance(value, str) else None


def _type(value: Any, indent: str) -> str:
    schema = as_object(value)
    if isinstance(schema.get("oneOf"), list):
        return "".join(
            f"\n{_variant(variant, indent, _string(variant, 'description'), bare_enums=False)}"
            for variant in map(as_object, schema["oneOf"])
        )
    kind = schema.get("type")
    if names := [name for name in as_list(kind) if isinstance(name, str)]:
        return " | ".join("number" if name == "integer" else name for name in names)
    match kind:
        case "object":
            return _object(schema, indent)
        case "string":
            choices = [f'"{c}"' for c in as_list(schema.get("enum")) if isinstance(c, str)]
            return " | ".join(choices) or "string"
        case "integer" | "number":
            return "number"
        case "boolean":
            return "boolean"
        case "array":
            return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    return "any"


def _nullable_type(schema: Json, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if schema.get("nullable") is True and "null" not in text else text


def _default(schema: Json, bare_enums: bool = True) -> str:
    value = schema["default"]
    if isinstance(value, str) and not as_list(schema.get("enum")):
        return f'default: "{value}"'
    if isinstance(value, str) and bare_enums:
        return f"default: {value}"
    return f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


def _variant(schema: Json, indent: str, description: str | None, bare_enums: bool = True) -> str:
    notes = [] if description is None else [description]
    if "default" in schema:
        notes.append(_default(schema, bare_enums))
    comment = f" // {' '.join(notes)}" if notes else ""
    return f"{indent} | {_nullable_type(schema, indent + '   ')}{comment}"


def _object(schema: Json, indent: str) -> str:
    description = _string(schema, "description")
    required = as_list(schema.get("required"))
    properties = "".join(
        _property(name if name in required else f"{name}?", as_object(value), indent)
        for name, value in as_object(schema.get("properties")).items()
    )
    comment = "" if description is None else f"{indent}// {description}\n"
    return f"{comment}{{\n{properties}{indent}}}"


def _property(label: str, schema: Json, indent: str) -> str:
    title, description = _string(schema, "title"), _string(schema, "description")
    lines = [] if title is None else [f"// {title}", "//"]
    if description is not None and "oneOf" not in schema:
        lines.append(f"// {description}")
    if examples := as_list(schema.get("examples")):
        lines += ["// Examples:", *(f'// - "{e}"' for e in examples if isinstance(e, str))]
    if isinstance(schema.get("oneOf"), list):
        lines += _union_lines(label, schema, indent)
    else:
        default = f" // {_default(schema)}" if "default" in schema else ""
        lines.append(f"{label}: {_nullable_type(schema, indent + '    ')},{default}")
    return "".join(f"{indent}{line}\n" for line in lines)


def _union_lines(label: str, schema: Json, indent: str) -> list[str]:
    variants = [as_object(variant) for variant in schema["oneOf"]]
    description = _string(schema, "description")
    own = [_string(variant, "description") for variant in variants]
    lines = [] if description is None or own[:1] == [description] else [f"// {description}"]
    if "default" in schema:
        lines.append(f"// {_default(schema)}")
    lines.append(f"{label}:")
    for place, (variant, note) in enumerate(zip(variants, own, strict=True)):
        is_repeat = description is not None and (place == 0 or note == description)
        lines.append(_variant(variant, indent, None if is_repeat else note).removeprefix(indent))
    return [*lines, ","]
