"""The ids of texts to embed and of pairs to score, framed as the tokenizer frames them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tokenway.config.settings import Truncation
from tokenway.core.adjustments import Adjustments
from tokenway.core.errors import ContextOverflow, InvalidRequest
from tokenway.engines.base import PoolingInput
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.checks import check_ids
from tokenway.pipeline.task import PoolingTask
from tokenway.tokens.encoder import Ids, to_ids
from tokenway.tokens.marks import GUARD, unguard

_CHARACTERS_PER_TOKEN = 8
_SPARE_TOKENS = 64
"""Where a text is cut, its last tokens may differ from those of the whole."""


class Frame(NamedTuple):
    """The tokens that a tokenizer puts around one text or two, such as [CLS] and [SEP]."""

    before: Ids
    between: Ids
    after: Ids
    last_of_second_type: int | None = None
    """How many tokens of `between` have the token type 1. None if the second text has not."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


_NO_FRAME = Frame(to_ids(), to_ids(), to_ids())


def frame_of(tokenizer: Any, *, is_pair: bool) -> Frame:
    encoding = tokenizer.encode("a", "b" if is_pair else None)
    runs: list[list[int]] = [[], [], []]
    texts_seen = 0
    for text, places in groupby(range(len(encoding)), encoding.sequence_ids.__getitem__):
        if text is None:
            runs[texts_seen if is_pair else 2 * texts_seen] = list(places)
        else:
            texts_seen += 1
    before, between, after = (to_ids(encoding.ids[place] for place in run) for run in runs)
    typed = sum(encoding.type_ids[place] == 1 for place in runs[1])
    return Frame(before, between, after, typed if 1 in encoding.type_ids else None)


class _Text(NamedTuple):
    guarded: str
    ids: Ids
    """Those of a long text go only a little beyond what can be used."""


class _Limit(NamedTuple):
    tokens: int
    may_cut: bool
    reports_cut: bool


class _Place(NamedTuple):
    field: str
    position: int | None = None

    def __str__(self) -> str:
        return f"`{self.field}`" if self.position is None else f"`{self.field}[{self.position}]`"


_QUERY = _Place("query")


class _TooLong(InvalidRequest):
    code = ContextOverflow.code


class InputBuilder:
    """Typed control strings stay text. A caller who wants such tokens sends ids."""

    def __init__(self, model_format: ModelFormat, *, pairs_as_text: bool) -> None:
        self._model_format = model_format
        self._pairs_as_text = pairs_as_text
        self._single = frame_of(model_format.vocabulary.tokenizer, is_pair=False)
        self._pair = frame_of(model_format.vocabulary.tokenizer, is_pair=True)

    def build(
        self,
        task: PoolingTask,
        context_length: int | None,
        adjustments: Adjustments,
        truncation: Truncation,
    ) -> list[PoolingInput]:
        """For a model that embeds, a query is one more input, the last."""
        length = context_length or 2**31
        asked = length if task.most_tokens == -1 else task.most_tokens
        # A request that allows a cut at 8,192 tokens has not allowed one at 256.
        is_asked = task.truncation == "auto" or bool(asked and asked <= length)
        may_cut = is_asked or truncation != "disabled"
        # The operator's cut is news to the caller, but it is no reason for --strict to refuse.
        reports_cut = not (is_asked or adjustments.is_strict)
        length = min(length, asked or length)
        is_pair = self._model_format.purpose == "rank"
        if is_pair and self._pairs_as_text and not task.add_special_tokens:
            raise InvalidRequest(
                "A replica ranks a pair with its special tokens. Leave out `add_special_tokens`.",
                "add_special_tokens",
            )
        frame = (self._pair if is_pair else self._single) if task.add_special_tokens else _NO_FRAME
        if length - frame.size < 1 + is_pair:
            raise InvalidRequest(
                f"{length} tokens leave no room for text.", "truncate_prompt_tokens"
            )
        batch = _Batch(
            self._model_format, task, frame, _Limit(length, may_cut, reports_cut), adjustments
        )
        if is_pair:
            return batch.pairs(as_text=self._pairs_as_text)
        inputs = [
            batch.single(input, task.most_document_tokens, _Place(task.field, index))
            for index, input in enumerate(task.inputs)
        ]
        if task.query is not None:
            inputs.append(batch.single(task.query, task.most_query_tokens, _QUERY))
        return inputs


class _Batch:
    def __init__(
        self,
        model_format: ModelFormat,
        task: PoolingTask,
        frame: Frame,
        limit: _Limit,
        adjustments: Adjustments,
    ) -> None:
        self._model_format = model_format
        self._task = task
        self._frame = frame
        self._limit = limit
        self._room = limit.tokens - frame.size
        self._adjustments = adjustments

    def single(self, input: str | Sequence[int], most: int | None, place: _Place) -> PoolingInput:
        field = place.field
        if isinstance(input, str):
            ids = self._fitted(self._encode(input, most).ids, self._room, place)
            ids = self._frame.before + ids + self._frame.after
        else:
            check_ids(input, self._model_format, field)
            ids = self._fitted(to_ids(input), self._limit.tokens, place)
        if not ids:
            raise InvalidRequest(f"`{field}` holds an empty input.", field)
        return PoolingInput(ids)

    def pairs(self, *, as_text: bool) -> list[PoolingInput]:
        task, frame, inputs = self._task, self._frame, []
        query = self._encode(task.query or "", task.most_query_tokens)
        query_texts: dict[int, str] = {}
        for index, text in enumerate(task.inputs):
            document = self._encode(str(text), task.most_document_tokens)
            query_room, document_room = _share(len(query.ids), len(document.ids), self._room)
            query_ids = self._fitted(query.ids, query_room, _QUERY)
            document_ids = self._fitted(document.ids, document_room, _Place("documents", index))
            head = frame.before + query_ids + frame.between
            if not (ids := head + document_ids + frame.after):
                raise InvalidRequest("The query and a document are both empty.", "documents")
            typed, texts = frame.last_of_second_type, None
            if as_text:
                if len(query_ids) not in query_texts:
                    query_texts[len(query_ids)] = self._spelled(query, query_ids, "query")
                texts = (
                    query_texts[len(query_ids)],
                    self._spelled(document, document_ids, "documents"),
                )
            inputs.append(PoolingInput(ids, None if typed is None else len(head) - typed, texts))
        return inputs

    def _encode(self, text: str, most: int | None) -> _Text:
        """Reads no more of a long text than can be used."""
        model_format, is_left = self._model_format, self._task.cut_side == "left"
        wanted = min(self._room, most or self._room) + _SPARE_TOKENS
        size = wanted * _CHARACTERS_PER_TOKEN
        while True:
            part = text[-size:] if is_left else text[:size]
            if model_format.files.sentence_config.get("do_lower_case"):
                part = part.lower()
            ids = model_format.encoder.encode(guarded := model_format.guard.inside(part))
            if size >= len(text) or len(ids) > wanted:
                return _Text(guarded, self._cut(ids, most) if most else ids)
            size *= 4

    def _cut(self, ids: Ids, room: int) -> Ids:
        return ids[max(0, len(ids) - room) :] if self._task.cut_side == "left" else ids[:room]

    def _fitted(self, ids: Ids, room: int, place: _Place) -> Ids:
        if len(ids) <= room:
            return ids
        is_pair = self._model_format.purpose == "rank"
        # Clients recognise an overflow by these first words.
        cause = (
            f"This model's maximum context length is {self._limit.tokens} tokens"
            f"{' for a query and a document together' * is_pair}, and {place} does not fit."
        )
        if not self._limit.may_cut:
            raise _TooLong(
                f"{cause} Split or shorten it, or send `truncate_prompt_tokens: -1` to have it "
                "cut. A server that runs with --truncation auto cuts for every request.",
                place.field,
            )
        if self._limit.reports_cut:
            self._adjustments.add(place.field, cause)
        return self._cut(ids, room)

    def _spelled(self, text: _Text, ids: Ids, field: str) -> str:
        """Text that a replica encodes to these ids. A space takes a control string apart."""
        encoder, guarded = self._model_format.encoder, text.guarded
        parts = list(encoder.locate(guarded))
        starts = [start for part in parts for start in part.starts.tolist()]
        plain = unguard(guarded)
        if len(ids) < len(starts):
            ends = [end for part in parts for end in part.ends.tolist()]
            is_left = self._task.cut_side == "left"
            plain = plain[starts[-len(ids)] :] if is_left else plain[: ends[len(ids) - 1]]
        spelled = self._model_format.guard.inside(plain).replace(GUARD, " ")
        if spelled != plain and encoder.encode(spelled) != ids:
            self._adjustments.add(field, f"`{field}` holds a control string of this model.")
        return spelled or " "  # A replica would frame a pair with an empty text as a single text.


def _share(first: int, second: int, room: int) -> tuple[int, int]:
    """The room for each text, as `tokenizers` shares it out: the longer one is cut first."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
