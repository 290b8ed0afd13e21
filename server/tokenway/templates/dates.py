"""The date that a template writes."""

from datetime import datetime

from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest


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
