"""What a maker's code does around a Jinja template, which the template does not do itself."""

from collections.abc import Sequence

from tokenway.core.conversation import Conversation, Json, Message


class Convention:
    sign: str
    """Text in the source of the templates that it applies to."""
    finding: tuple[str, str]
    """A topic and what holds for it, for `tokenway check`."""

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return messages

    def variables(self, conversation: Conversation) -> Json:
        """Further variables, or replacements for the usual ones."""
        return {}
