"""Repairs of who speaks when, and of what a message may hold."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import groupby

from tokenway.core.conversation import Conversation, Image, Message, Role
from tokenway.templates.history import fold_late_instructions, lift_inline_thought

_GO_ON = Message("user", ("Continue.",))
_UNDERSTOOD = Message("assistant", ("Understood.",))
_EMPTY = "[Empty]"
_MOVED_IMAGE = "[The image follows.]"


def with_messages(conversation: Conversation, messages: Iterable[Message]) -> Conversation:
    """The very same conversation if nothing has changed."""
    new = tuple(messages)
    return conversation if new == conversation.messages else replace(conversation, messages=new)


def joined(messages: Iterable[Message], role: Role) -> Message:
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
    return with_messages(conversation, (_join_texts(m, "\n") for m in conversation.messages))


def fold_instructions(conversation: Conversation) -> Conversation:
    if not any(message.is_instruction for message in conversation.messages[1:]):
        return conversation
    return with_messages(conversation, fold_late_instructions(conversation.messages))


def instructions_as_user(conversation: Conversation) -> Conversation:
    messages = conversation.messages
    return with_messages(
        conversation, (Message("user", m.parts) if m.is_instruction else m for m in messages)
    )


def instructions_in_last_question(conversation: Conversation) -> Conversation:
    """For a template that writes them only into a final user message."""
    first, *rest = conversation.messages
    if not first.is_instruction or (at := conversation.last_user_index) in (-1, len(rest)):
        return conversation
    rest[at - 1] = joined((first, rest[at - 1]), "user")
    return with_messages(conversation, rest)


def join_users(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for role, group in groupby(conversation.messages, lambda message: message.role):
        run = list(group)
        messages += [joined(run, "user")] if role == "user" and len(run) > 1 else run
    return with_messages(conversation, messages)


def join_answers(conversation: Conversation) -> Conversation:
    """A message that is continued stays as it is, since the reply goes on from it."""
    finished, continued = _finished(conversation)
    messages: list[Message] = []
    for role, group in groupby(finished, lambda message: message.role):
        run = list(group)
        messages += [_one_answer(run)] if role == "assistant" and len(run) > 1 else run
    if continued and messages and messages[-1].role == "assistant":
        messages.append(_GO_ON)
    return with_messages(conversation, (*messages, *continued))


def _one_answer(answers: list[Message]) -> Message:
    answers = list(map(lift_inline_thought, answers))
    return replace(
        joined(answers, "assistant"),
        reasoning="\n\n".join(m.reasoning for m in answers if m.reasoning) or None,
        calls=tuple(call for message in answers for call in message.calls),
    )


def fill_empty_messages(conversation: Conversation) -> Conversation:
    finished, continued = _finished(conversation)
    filled = (m if m.calls or any(m.parts) else replace(m, parts=(_EMPTY,)) for m in finished)
    return with_messages(conversation, (*filled, *continued))


def ask_at_all(conversation: Conversation) -> Conversation:
    return conversation if conversation.last_user_index >= 0 else ask_first(conversation)


def ask_first(conversation: Conversation) -> Conversation:
    messages = conversation.messages
    at = next((i for i, m in enumerate(messages) if not m.is_instruction), len(messages))
    if at < len(messages) and messages[at].role == "user":
        return conversation
    return with_messages(conversation, (*messages[:at], _GO_ON, *messages[at:]))


def ask_last(conversation: Conversation) -> Conversation:
    if conversation.add_generation_prompt and conversation.messages[-1].role == "assistant":
        return with_messages(conversation, (*conversation.messages, _GO_ON))
    return conversation


def answer_after_results(conversation: Conversation) -> Conversation:
    """For a template in which only the assistant may speak after a result."""
    messages: list[Message] = []
    for message in conversation.messages:
        if message.role == "user" and messages and messages[-1].role == "tool":
            messages.append(_UNDERSTOOD)
        messages.append(message)
    return with_messages(conversation, messages)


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
    return with_messages(conversation, (*messages, *continued))
