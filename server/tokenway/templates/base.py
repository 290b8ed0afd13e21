"""What every template is, the stand-in for a missing one, and the date that they write."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime

from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest
from tokenway.templates.thinking import ThinkingControls
from tokenway.tokens.files import ModelFiles


class Template(ABC):
    """Writes a conversation as text.

    The conversation arrives guarded, so a template simply joins strings: only the control strings
    that it writes itself become tokens. BOS and continuing a final message are handled for it.
    """

    prefix_ids: Sequence[int] = ()
    """Ids that go before the text."""
    stop_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    turn_ends: Sequence[str] = ()
    """Control strings that end a past assistant turn without being stop tokens."""
    reasoning_parser: str | None = None
    """The parser for this format, or None to have it detected."""
    tool_call_parser: str | None = None
    source: str = ""
    """The template's text, if it has one."""
    thinking = ThinkingControls()
    """Its own names for the thinking switch, and the efforts that it has."""
    takes_images = False
    takes_documents = False
    """True if it has a place of its own for the option `documents`."""
    keeps_text = False
    """True if it cannot make a control string out of typed text, which spares checking that."""
    yields_to_jinja = False
    """True if it is not chosen for a model whose own Jinja template writes other prompts."""
    departures: re.Pattern[str] | None = None
    """Text in which it is meant to differ from its maker's Jinja template."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files

    @classmethod
    def recognise(cls, files: ModelFiles) -> str | None:
        """Why this template is the model's own, if it is."""
        return None

    def findings(self) -> dict[str, str]:
        """What is known of how the template is driven, for `tokenway check`."""
        return self.thinking.findings()

    def moves_instructions(self, conversation: Conversation) -> bool:
        """Whether `render` joins a later system message to a neighbour, for lack of a place."""
        return False

    @abstractmethod
    def render(self, conversation: Conversation) -> str:
        """Raises `InvalidRequest` for a conversation that the format cannot express."""


class MissingTemplate(Template):
    """What a base model, an embedder or a reranker has in place of a chat template."""

    keeps_text = True
    reasoning_parser = "none"
    tool_call_parser = "none"

    def render(self, conversation: Conversation) -> str:
        raise InvalidRequest(
            "This model has no chat template, so it cannot take messages. Use /v1/completions, "
            "or give it a template with --chat-template (`chat_template` in the config file).",
            "model",
        )


def prompt_date(conversation: Conversation) -> datetime:
    """Now, unless the request or its session pins it so that its prefix survives midnight."""
    pinned = conversation.options.get("current_date")
    if pinned is None:
        return conversation.date or datetime.now()
    try:
        return datetime.fromisoformat(pinned)
    except (TypeError, ValueError):
        raise InvalidRequest(
            "current_date must be a date such as 2025-06-28.", "chat_template_kwargs.current_date"
        ) from None
