"""The `logprobs` of an `output_text`, which are those of the tokens that spell it."""

from collections.abc import Iterable

from tokenway.core.conversation import Json
from tokenway.formats.content_tokens import ContentTokens
from tokenway.pipeline.choice import Choice
from tokenway.protocols.token_fields import ReplyTokens


class TextLogprobs:
    """They are kept apart from the items, which are stored and repeated in heartbeats."""

    def __init__(self, tokens: ReplyTokens, choice: Choice) -> None:
        self._tokens = tokens
        self._choice = choice
        if tokens.wants_logprobs:
            choice.reader.follow_content()
        self._spans: dict[int, tuple[int, int]] = {}
        """For each message, by its place in the output, its characters among all the content."""
        self._length = 0

    @property
    def _content(self) -> ContentTokens | None:
        """A choice that is sampled again gets a new reader."""
        return self._choice.reader.content_tokens

    def extend(self, index: int, text: str) -> Iterable[Json]:
        """Returns those of the new text."""
        if self._content is None:
            return []
        start, self._length = self._length, self._length + len(text)
        self._spans[index] = (self._spans.get(index, (start,))[0], self._length)
        return self._tokens.logprobs_at(self._content.between(start, self._length))

    def of_item(self, index: int) -> Iterable[Json]:
        if self._content is None:
            return []
        return self._tokens.logprobs_at(self._content.between(*self._spans[index]))

    def in_item(self, index: int, item: Json) -> Json:
        if index not in self._spans:
            return item
        return item | {"content": [item["content"][0] | {"logprobs": self.of_item(index)}]}
