"""A thinking switch that a template reads from the text of a message, as `/no_think`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from tokenway.core.conversation import Conversation, Message

_ON, _OFF_WORDS = "/think", ("/no_think", "/nothink")
_QUESTION = (Message("user", ("a",)),)


@dataclass(frozen=True)
class TextSwitch:
    on: str
    """Empty if the template has no word for it."""
    off: str
    role: Literal["user", "system"]

    def written_into(self, messages: tuple[Message, ...], *, thinking: bool) -> tuple[Message, ...]:
        """The latest word counts, so it goes into the last message that can have it."""
        if not (word := self.on if thinking else self.off):
            return messages
        users = (at for at in reversed(range(len(messages))) if messages[at].role == "user")
        at = next(users, None) if self.role == "user" else None
        if at is None and not messages[0].is_instruction:
            return (Message("system", (word,)), *messages)
        at = at or 0
        return (*messages[:at], messages[at].with_more((word,), " "), *messages[at + 1 :])

    def findings(self) -> dict[str, str]:
        place = "in the last user message" if self.role == "user" else "in the system text"
        on = f"{self.on} {place}" if self.on else "the default"
        return {"thinking on": on, "thinking off": f"{self.off} {place}"}


def find_text_switch(
    words: Collection[str], render: Callable[[Conversation], str]
) -> TextSwitch | None:
    """`words` are the template's string constants. `render` gives no text if it refuses."""
    if not (off := next((word for word in _OFF_WORDS if word in words), None)):
        return None

    def prompt(switch: TextSwitch, *, thinking: bool) -> str:
        return render(Conversation(switch.written_into(_QUESTION, thinking=thinking)))

    on = _ON if _ON in words else ""
    for switch in (TextSwitch(on, off, "user"), TextSwitch(on, off, "system")):
        switched_on, switched_off = (prompt(switch, thinking=mode) for mode in (True, False))
        # A word that stayed in a user's message would be gone from it in the next turn's prompt.
        if not (switched_on and switched_off) or (switch.role == "user" and off in switched_off):
            continue
        if switched_on.replace(on, "").split() != switched_off.replace(off, "").split():
            return switch
    return None
