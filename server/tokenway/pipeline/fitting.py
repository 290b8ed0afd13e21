"""Adjusts a conversation to what the model can be given, whichever protocol it came by."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from tokenway.core.adjustments import Adjustments, left_out_note
from tokenway.core.conversation import Conversation, Gap, Image, Message, Part
from tokenway.core.errors import InvalidRequest
from tokenway.formats.model_format import ModelFormat, prefill_of

_NO_NAME = "unnamed_tool"


def fit(conversation: Conversation, adjustments: Adjustments, *, sees: bool) -> Conversation:
    """What holds for any template. `sees` is whether images can reach the model."""
    conversation = without_gaps(conversation, adjustments, sees=sees)
    messages, tools = conversation.messages, conversation.tools
    if len(by_name := {tool.name: tool for tool in tools}) < len(tools):
        adjustments.add("tools", "Two tools have the same name.")
        conversation = replace(conversation, tools=tuple(by_name.values()))
    if conversation.continue_final_message and (
        not messages or messages[-1].role != "assistant" or messages[-1].calls
    ):
        raise InvalidRequest(
            "Only a final assistant message without tool calls can be continued. For a new answer, "
            "leave out `continue_final_message`.",
            "continue_final_message",
        )
    calls = [call for message in messages for call in message.calls]
    if not all(call.name.strip() for call in calls):
        adjustments.add("messages", "A past tool call has no name.")
        messages = tuple(map(_with_names, messages))
    ids = [call.id for call in calls] + [m.call_id or "" for m in messages if m.role == "tool"]
    if not adjustments.is_strict and not all(ids):
        messages = tuple(_with_ids(messages))
    if adjustments.is_strict:
        conversation = replace(conversation, is_verbatim=True)
    is_same = messages is conversation.messages
    return conversation if is_same else replace(conversation, messages=messages)


def with_repairs(
    conversation: Conversation, model_format: ModelFormat, adjustments: Adjustments
) -> Conversation:
    """Asks for the repairs that the template is known to need. A strict model gets none."""
    if adjustments.is_strict:
        return conversation
    if model_format.template.value.moves_instructions(conversation):
        adjustments.add("messages", "The template cannot write later system messages.")
    if not (needed := model_format.repairs.needed(conversation)):
        return conversation
    for repair in needed:
        adjustments.add(repair.field, f"The template cannot write {repair.subject}.")
    return replace(conversation, repairs="known")


def plainer_forms(conversation: Conversation) -> Iterator[Conversation]:
    """What to try if a template still refuses, as it may for any value in a request."""
    if prefill_of(conversation) == "reasoning":
        conversation = _not_continued(conversation)
        conversation = replace(conversation, messages=conversation.messages[:-1] or (_NOTHING,))
        yield replace(conversation, repairs="known")
    yield replace(conversation, repairs="all")
    # A client puts the reply behind its own text, so a new answer cannot stand in for the rest.
    if conversation.continue_final_message and not conversation.messages[-1].text().strip():
        yield replace(_not_continued(conversation), repairs="all")


_NOTHING = Message("user", ("",))


def _not_continued(conversation: Conversation) -> Conversation:
    return replace(conversation, continue_final_message=False, add_generation_prompt=True)


def _with_names(message: Message) -> Message:
    calls = (call if call.name.strip() else replace(call, name=_NO_NAME) for call in message.calls)
    return replace(message, calls=tuple(calls))


def _with_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """A result without an id answers the first open call, of its own tool if it names one."""
    new_ids = (f"call{number:05}" for number in count())
    open_calls: dict[str, str] = {}
    for message in messages:
        if message.calls:
            calls = tuple(c if c.id else replace(c, id=next(new_ids)) for c in message.calls)
            message, open_calls = replace(message, calls=calls), {c.id: c.name for c in calls}
        elif message.role == "tool":
            if not message.call_id:
                own = (id for id, name in open_calls.items() if message.name in (None, name))
                id = next(own, None) or next(iter(open_calls), None) or next(new_ids)
                message = replace(message, call_id=id)
            open_calls.pop(message.call_id or "", None)
        yield message


def report_gap(gap: Gap, field: str, adjustments: Adjustments, *, is_asked: bool) -> None:
    """`is_asked` says that it is in the question, where a reply would be to something else."""
    if is_asked:
        # Claude Code joins a refused message to the next one, which would be refused in turn. On
        # these first words, which are Anthropic's, it takes the image or the PDF out.
        message = f"Could not process {gap.subject}. {gap.cause} {gap.advice}"
        raise adjustments.respelled(InvalidRequest(message, gap.place))
    adjustments.add(field, gap.cause, is_counted=True)


def without_gaps(
    conversation: Conversation, adjustments: Adjustments, *, sees: bool
) -> Conversation:
    """`sees` is whether images can reach the model."""
    unusable = (Gap,) if sees else (Gap, Image)
    if not any(type(part) in unusable for m in conversation.messages for part in m.parts):
        return conversation
    question = conversation.question_index

    def with_notes(index: int, message: Message) -> Message:
        parts: list[Part | None] = []
        for part in message.parts:
            if isinstance(part, Gap) or (isinstance(part, Image) and not sees):
                gap = part if isinstance(part, Gap) else _unseen(part)
                field = gap.place if gap is part else "messages"
                report_gap(gap, field, adjustments, is_asked=index == question)
                parts.append(gap.note)
            else:
                parts.append(part)
        return replace(message, parts=tuple(part for part in parts if part is not None))

    messages = (m if m.is_plain else with_notes(i, m) for i, m in enumerate(conversation.messages))
    return replace(conversation, messages=tuple(messages))


def _unseen(image: Image) -> Gap:
    return Gap(
        image.place,
        "image",
        f"`{image.place}` holds an image, and this model takes no images.",
        "Use a model that sees, or send what the image shows as text.",
        left_out_note("an image", None, "This model cannot see images."),
    )
