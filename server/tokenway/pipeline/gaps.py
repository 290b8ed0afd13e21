"""Content that a model cannot be given: a note in the history, and a refusal in the question."""

from dataclasses import replace

from tokenway.core import notes
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Gap, Image, Message, Part
from tokenway.core.errors import InvalidRequest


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
        notes.left_out("an image", None, "This model cannot see images."),
    )
