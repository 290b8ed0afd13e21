"""A prompt's logprobs in the shape of vLLM's `prompt_logprobs`."""

from collections.abc import Iterator, Sequence
from itertools import islice

from tokenway.core.conversation import Json
from tokenway.core.sampling import Logprob
from tokenway.tokens.vocabulary import Vocabulary


def prompt_logprob_rows(
    vocabulary: Vocabulary, scores: Sequence[Logprob] | None, length: int, count: int
) -> Iterator[Json | None]:
    """One for each of the prompt's tokens: its own id first, then the likeliest."""

    def entry(id: int, logprob: float, rank: int | None) -> Json:
        text = vocabulary.bytes_of(id).decode(errors="replace")
        return {"logprob": logprob, "rank": rank, "decoded_token": text}

    yield None
    # The engine may also have scored the tokens that closed a thought.
    for own in islice(scores or (), length - 1):
        row = {str(own.token_id): entry(own.token_id, own.logprob, own.rank or None)}
        for rank, (id, logprob) in enumerate(own.top[:count], 1):
            row[str(id)] = entry(id, logprob, rank)
        yield row
