"""Repairs of a conversation that a template cannot write as it is.

They change who speaks when, how calls and their results pair up, and write tools and calls as text.
"""

import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from tokenway.core.conversation import Conversation, Image, Json, Message, Role, Tool, ToolCall
from tokenway.grammars.lookup import TYPE_NAMES
from tokenway.parsers.declarations import PLACEHOLDER, CallFormat
from tokenway.templates.history import fold_late_instructions, lift_inline_thought, sort_results
from tokenway.tokens.guard import Guard
from tokenway.tokens.marks import OWN

_GO_ON = Message("user", ("Continue.",))
_UNDERSTOOD = Message("assistant", ("Understood.",))
_EMPTY = "[Empty]"
_MOVED_IMAGE = "[The image follows.]"

_NO_RESULT = "[No result was given.]"

PLAIN_CALLS = CallFormat(
    shape="json-object",
    lead="\n",
    call='<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>',
    separator="\n",
)
"""What a model is asked to write if it has no format of its own."""
_EXAMPLE = ToolCall.of("a1B2c3D4e", "TOOL_NAME", {"PARAMETER": "VALUE"})
_TOOLS = (
    "## Tools\n\nYou can call these tools, whose parameters are given in JSON Schema:\n\n{tools}"
)
_HOW_TO_CALL = (
    "\n\nTo call one, write exactly this form, with the tool's name and arguments, and end your "
    "turn. The result will follow.\n\n"
)

_json = json.JSONEncoder(ensure_ascii=False).encode


def _with_messages(conversation: Conversation, messages: Iterable[Message]) -> Conversation:
    """The very same conversation if nothing has changed."""
    new = tuple(messages)
    return conversation if new == conversation.messages else replace(conversation, messages=new)


def _joined(messages: Iterable[Message], role: Role) -> Message:
    """One message with the parts of all. Where two texts meet, a blank line is between them."""
    parts = [
        part
        for message in messages
        for part in _join_texts(message, "\n").parts
        if not isinstance(part, str) or part.strip()
    ]
    return _join_texts(Message(role, tuple(parts)), "\n\n")


def _join_texts(message: Message, separator: str) -> Message:
    if len(message.parts) < 2:
        return message
    runs = groupby(message.parts, lambda part: isinstance(part, str))
    parts = [
        part
        for is_text, run in runs
        for part in ([separator.join(map(str, run))] if is_text else run)
    ]
    return replace(message, parts=tuple(parts))


def _finished(conversation: Conversation) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """The messages, apart from a final one that the model is to continue."""
    end = len(conversation.messages) - conversation.continue_final_message
    return conversation.messages[:end], conversation.messages[end:]


def join_parts(conversation: Conversation) -> Conversation:
    return _with_messages(conversation, (_join_texts(m, "\n") for m in conversation.messages))


def fold_instructions(conversation: Conversation) -> Conversation:
    if not any(message.is_instruction for message in conversation.messages[1:]):
        return conversation
    return _with_messages(conversation, fold_late_instructions(conversation.messages))


def instructions_as_user(conversation: Conversation) -> Conversation:
    messages = conversation.messages
    return _with_messages(
        conversation, (Message("user", m.parts) if m.is_instruction else m for m in messages)
    )


def instructions_in_last_question(conversation: Conversation) -> Conversation:
    """For a template that writes them only into a final user message."""
    first, *rest = conversation.messages
    if not first.is_instruction or (at := conversation.last_user_index) in (-1, len(rest)):
        return conversation
    rest[at - 1] = _joined((first, rest[at - 1]), "user")
    return _with_messages(conversation, rest)


def join_users(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for role, group in groupby(conversation.messages, lambda message: message.role):
        run = list(group)
        messages += [_joined(run, "user")] if role == "user" and len(run) > 1 else run
    return _with_messages(conversation, messages)


def join_answers(conversation: Conversation) -> Conversation:
    """A message that is continued stays as it is, since the reply goes on from it."""
    finished, continued = _finished(conversation)
    messages: list[Message] = []
    for role, group in groupby(finished, lambda message: message.role):
        run = list(group)
        messages += [_one_answer(run)] if role == "assistant" and len(run) > 1 else run
    if continued and messages and messages[-1].role == "assistant":
        messages.append(_GO_ON)
    return _with_messages(conversation, (*messages, *continued))


def _one_answer(answers: list[Message]) -> Message:
    answers = list(map(lift_inline_thought, answers))
    return replace(
        _joined(answers, "assistant"),
        reasoning="\n\n".join(m.reasoning for m in answers if m.reasoning) or None,
        calls=tuple(call for message in answers for call in message.calls),
    )


def fill_empty_messages(conversation: Conversation) -> Conversation:
    finished, continued = _finished(conversation)
    filled = (m if m.calls or any(m.parts) else replace(m, parts=(_EMPTY,)) for m in finished)
    return _with_messages(conversation, (*filled, *continued))


def ask_at_all(conversation: Conversation) -> Conversation:
    return conversation if conversation.last_user_index >= 0 else ask_first(conversation)


def ask_first(conversation: Conversation) -> Conversation:
    messages = conversation.messages
    at = next((i for i, m in enumerate(messages) if not m.is_instruction), len(messages))
    if at < len(messages) and messages[at].role == "user":
        return conversation
    return _with_messages(conversation, (*messages[:at], _GO_ON, *messages[at:]))


def ask_last(conversation: Conversation) -> Conversation:
    if conversation.add_generation_prompt and conversation.messages[-1].role == "assistant":
        return _with_messages(conversation, (*conversation.messages, _GO_ON))
    return conversation


def answer_after_results(conversation: Conversation) -> Conversation:
    """For a template in which only the assistant may speak after a result."""
    messages: list[Message] = []
    for message in conversation.messages:
        if message.role == "user" and messages and messages[-1].role == "tool":
            messages.append(_UNDERSTOOD)
        messages.append(message)
    return _with_messages(conversation, messages)


def images_from_user(conversation: Conversation, blind: Collection[Role]) -> Conversation:
    """The images of the `blind` roles follow in a user message, in the same order."""
    if not conversation.images:
        return conversation
    messages: list[Message] = []
    finished, continued = _finished(conversation)
    for role, run in groupby(finished, lambda message: message.role):
        images: list[Image] = []
        for message in run:
            if role in blind and (own := [p for p in message.parts if isinstance(p, Image)]):
                images += own
                parts = (_MOVED_IMAGE if isinstance(p, Image) else p for p in message.parts)
                message = replace(message, parts=tuple(parts))
            messages.append(message)
        if images:
            messages.append(Message("user", tuple(images)))
    return _with_messages(conversation, (*messages, *continued))


class _Step(NamedTuple):
    """A message with the results right after it. None, if the history starts with results."""

    message: Message | None
    results: list[Message]

    @property
    def calls(self) -> Sequence[ToolCall]:
        return self.message.calls if self.message else ()

    @property
    def head(self) -> list[Message]:
        return [self.message] if self.message else []

    def paired(self) -> tuple[list[Message | None], list[Message]]:
        """The result of each call, and the results that answer none of them."""
        if [call.id for call in self.calls] == [result.call_id for result in self.results]:
            return [*self.results], []
        waiting: dict[str | None, deque[int]] = defaultdict(deque)
        for place, call in enumerate(self.calls):
            waiting[call.id].append(place)
        answers: list[Message | None] = [None] * len(self.calls)
        strays = []
        for result in self.results:
            if places := waiting[result.call_id]:
                answers[places.popleft()] = result
            else:
                strays.append(result)
        return answers, strays


def _steps(messages: Sequence[Message]) -> list[_Step]:
    steps = [_Step(None, [])]
    for message in messages:
        if message.role == "tool":
            steps[-1].results.append(message)
        else:
            steps.append(_Step(message, []))
    return steps


def _is_well_paired(messages: Sequence[Message]) -> bool:
    """Whether all calls have their results at once and in order, and there is no other result."""
    due: list[str] = []
    for message in messages:
        if message.role == "tool":
            if not due or due.pop() != message.call_id:
                return False
        elif due:
            return False
        elif message.calls:
            due = [call.id for call in reversed(message.calls)]
    return not due


def _no_result(call: ToolCall) -> Message:
    return Message("tool", (_NO_RESULT,), call_id=call.id, name=call.name)


def _as_user(result: Message, name: str | None) -> Message:
    lead = f"Result of the call to {name}:\n" if name else "Result of a tool call:\n"
    return Message("user", (lead,)).with_more(result.parts)


def results_as_user(conversation: Conversation) -> Conversation:
    names: dict[str | None, str] = {}
    messages = []
    for message in sort_results(conversation.messages):
        names.update((call.id, call.name) for call in message.calls)
        is_result = message.role == "tool"
        name = names.get(message.call_id, message.name)
        messages.append(_as_user(message, name) if is_result else message)
    return _with_messages(conversation, messages)


def stray_results_as_user(conversation: Conversation) -> Conversation:
    """A stray result does not follow its call at once, or is the second for it."""
    if _is_well_paired(conversation.messages):
        return conversation
    names: dict[str | None, str] = {}
    messages: list[Message] = []
    for step in _steps(conversation.messages):
        names.update((call.id, call.name) for call in step.calls)
        answers, strays = step.paired() if step.results else ([], [])
        messages += step.head
        messages += filter(None, answers) if strays else step.results
        messages += [_as_user(m, names.get(m.call_id, m.name)) for m in strays]
    return _with_messages(conversation, messages)


def add_missing_results(conversation: Conversation) -> Conversation:
    if _is_well_paired(conversation.messages):
        return conversation
    steps, messages = _steps(conversation.messages), []
    for step in steps:
        messages += [*step.head, *step.results]
        is_open = step is steps[-1] and not conversation.add_generation_prompt
        if len(step.results) < len(step.calls) and not is_open:
            pairs = zip(step.calls, step.paired()[0], strict=True)
            missing = [_no_result(call) for call, answer in pairs if not answer]
            messages += missing[: len(step.calls) - len(step.results)]
    return _with_messages(conversation, messages)


def one_call_a_turn(conversation: Conversation) -> Conversation:
    def turns(step: _Step) -> Iterator[Message]:
        if not step.message or len(step.calls) < 2:
            yield from (*step.head, *step.results)
            return
        answers, strays = step.paired()
        for place, (call, answer) in enumerate(zip(step.calls, answers, strict=True)):
            yield replace(Message("assistant") if place else step.message, calls=(call,))
            yield answer or (strays.pop(0) if strays else _no_result(call))
        yield from strays

    return _with_messages(
        conversation, (m for s in _steps(conversation.messages) for m in turns(s))
    )


def preambles_after_results(conversation: Conversation) -> Conversation:
    """For a format in which a turn is either text or calls.

    A turn of its own for the text would teach the model to end its turn before it calls.
    """
    messages: list[Message] = []
    for step in _steps(conversation.messages):
        message = step.message and step.calls and lift_inline_thought(step.message)
        if message and message.text().strip():
            *results, last = step.results or [_no_result(step.calls[0])]
            note = f"[With this call, the assistant wrote: {message.text()}]"
            images = tuple(part for part in message.parts if not isinstance(part, str))
            messages += [replace(message, parts=images), *results, last.with_more((note,), "\n\n")]
        else:
            messages += [*step.head, *step.results]
    return _with_messages(conversation, messages)


class CallWriter:
    """Writes calls as the model would. Only the format's own control strings become tokens."""

    def __init__(self, form: CallFormat, guard: Guard) -> None:
        self._form = form
        self._guard = guard

    def block(self, calls: Sequence[ToolCall]) -> str:
        form = self._form
        written = (
            self._fill(
                form.call, name=call.name, id=call.id, index=str(at), arguments=self._body(call)
            )
            for at, call in enumerate(calls)
        )
        return self._fill(form.block, calls=self._fill(form.separator).join(written))

    def _fill(self, pattern: str, **values: str) -> str:
        marked = (
            values.get(part[1:-1], "") if place % 2 else self._guard.inside(part, OWN)
            for place, part in enumerate(PLACEHOLDER.split(pattern))
        )
        return "".join(marked)

    def _body(self, call: ToolCall) -> str:
        if self._form.argument:
            return self._arguments(list(call.values.items()))
        return _json(call.values) if call.is_broken else call.arguments

    def _arguments(self, items: list[tuple[str, Any]]) -> str:
        form = self._form
        written = (
            self._fill(form.argument, key=key, type=self._type(value), value=self._value(value))
            for key, value in items
        )
        return self._fill(form.argument_separator).join(written)

    def _type(self, value: Any) -> str:
        types: Json = {**self._form.types}  # type: ignore[dict-item]
        name = TYPE_NAMES[type(value)].replace("integer", "number")
        return str(types.get(name, types.get("other", name)))

    def _value(self, value: Any) -> str:
        form = self._form
        if form.shape == "literal":
            return self._literal(value)
        if form.shape == "nested-tags" and isinstance(value, dict):
            return self._arguments(list(value.items()))
        if form.shape == "nested-tags" and isinstance(value, list):
            return self._arguments([(form.item, item) for item in value])
        if isinstance(value, str) and form.values != "json":
            return value
        return _python(value) if form.values == "python" else _json(value)

    def _literal(self, value: Any) -> str:
        if not self._form.string:
            return _python(value)
        if isinstance(value, str):
            return self._fill(self._form.string, value=value)
        if isinstance(value, dict):
            return f"{{{self._arguments(list(value.items()))}}}"
        if isinstance(value, list):
            return f"[{self._form.argument_separator.join(map(self._literal, value))}]"
        return _json(value)

    def calls_as_text(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        return _with_messages(conversation, (self._as_text(m) if m.calls else m for m in messages))

    def calls_after_text(self, conversation: Conversation) -> Conversation:
        """For a template that writes calls, but drops the text beside them."""
        written = (
            self._as_text(message) if message.calls and message.text().strip() else message
            for message in conversation.messages
        )
        return _with_messages(conversation, written)

    def _as_text(self, message: Message) -> Message:
        lead = self._form.lead if message.text() else ""
        return replace(message.with_more((self.block(message.calls),), lead), calls=())


def _python(value: Any) -> str:
    """Not `repr`, which would spell out the guard's marks."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_json(k)}: {_python(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    return _json(value) if isinstance(value, str) else repr(value)


def tools_as_text(conversation: Conversation, writer: CallWriter | None) -> Conversation:
    """After the instructions. There is no writer if no call could be read."""
    if not conversation.callable_tools:
        return conversation
    text = _TOOLS.format(tools="\n".join(_json(tool.definition) for tool in conversation.tools))
    if writer:
        text += _HOW_TO_CALL + writer.block([_EXAMPLE])
    first, *rest = messages = conversation.messages
    if first.is_instruction:
        messages = (first.with_more((text,), "\n\n"), *rest)
    else:
        messages = (Message("system", (text,)), *messages)
    return replace(conversation, messages=messages, tools=())


def complete_tools(conversation: Conversation) -> Conversation:
    """For a template that counts on the keys that a client may leave out."""

    def completed(tool: Tool) -> Tool:
        parameters = {"type": "object", "properties": {}} | (tool.parameters or {})
        if "description" in tool.definition and parameters == tool.parameters:
            return tool
        fields = {"description": tool.definition.get("description", ""), "parameters": parameters}
        return replace(tool, definition=tool.definition | fields)

    tools = tuple(map(completed, conversation.tools))
    return conversation if tools == conversation.tools else replace(conversation, tools=tools)
