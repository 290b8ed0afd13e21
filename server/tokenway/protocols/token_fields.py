"""Token ids and logprobs for the protocols whose replies are blocks, in the shapes of chat's."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json
from tokenway.core.sampling import PackedLogprobs
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.choice import Choice, Delta
from tokenway.pipeline.job import reply_bytes
from tokenway.protocols.chat.writer import logprob_entries
from tokenway.protocols.fields import Alternatives
from tokenway.protocols.long_json import as_array
from tokenway.protocols.openai_writer import id_label
from tokenway.tokens.vocabulary import Vocabulary


class TokenFields(BaseModel):
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def wants_logprobs(self) -> bool:
        """`top_logprobs` alone asks for them too."""
        return self.logprobs if "logprobs" in self.model_fields_set else self.top_logprobs > 0

    def logprob_sampling(self, adjustments: Adjustments) -> dict[str, Any]:
        if self.top_logprobs and not self.wants_logprobs:
            adjustments.add("top_logprobs", "`top_logprobs` needs `logprobs: true`.")
        return {"logprobs": self.top_logprobs} if self.wants_logprobs else {}


class ReplyTokens:
    """Keeps what the request asked for until the reply's end, which has it for every token."""

    def __init__(
        self, asked: TokenFields, choice: Choice, vocabulary: Vocabulary, limits: Limits
    ) -> None:
        self._wants_ids, self.wants_logprobs = asked.return_token_ids, asked.wants_logprobs
        self.is_wanted = self._wants_ids or self.wants_logprobs
        self._label = id_label if asked.return_tokens_as_token_ids else None
        self._choice = choice
        self._vocabulary = vocabulary
        self._limits = limits
        self._logprobs = PackedLogprobs()
        self.size = 7 * len(choice.prompt_ids) * self._wants_ids
        """About the bytes that it takes as JSON."""

    def add(self, delta: Delta) -> None:
        if self.wants_logprobs:
            self.size += reply_bytes(delta)
            check_limit(self.size, self._limits, "max_reply_bytes", "top_logprobs")
            self._logprobs.extend(delta.logprobs)

    def logprobs_at(self, positions: Sequence[int]) -> Iterable[Json]:
        """A long array can be written only once."""
        entries = PackedLogprobs(map(self._logprobs.__getitem__, positions))
        return logprob_entries(self._vocabulary, entries, self._label)

    def of_prompt(self) -> Json:
        ids = self._choice.prompt_ids
        return {"prompt_token_ids": as_array(ids)} if self._wants_ids else {}

    def of_output(self) -> Json:
        choice, fields = self._choice, dict[str, Any]()
        if self._wants_ids:
            fields["token_ids"] = as_array(choice.reader.token_ids)
            fields["weight_versions"] = choice.weight_versions
        if self.wants_logprobs:
            entries = logprob_entries(self._vocabulary, self._logprobs, self._label)
            fields["logprobs"] = {"content": entries}
        if self.is_wanted and choice.finish and choice.finish.forced:
            fields["forced_token_indices"] = choice.finish.forced
        return fields
