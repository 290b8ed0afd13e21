"""What a maker's code does around a Jinja template, which the template does not do itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenway.core.conversation import Conversation, Json, Message
from tokenway.tokens.vocabulary import Vocabulary


class Convention(ABC):
    finding: tuple[str, str]
    """A topic and what holds for it, for `tokenway check`."""
    stop_strings: Sequence[str] = ()
    turn_ends: Sequence[str] = ()

    @abstractmethod
    def applies(self, source: str, vocabulary: Vocabulary) -> bool:
        """Whether a template with this source, on this vocabulary, is one of the maker's."""

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return messages

    def variables(self, conversation: Conversation) -> Json:
        """Further variables, or replacements for the usual ones."""
        return {}
