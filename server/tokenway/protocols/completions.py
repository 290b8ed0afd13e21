"""OpenAI text completions: the request, its task, and the reply."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, count

from pydantic import AliasChoices, Field

from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json
from tokenway.core.sampling import Logprob
from tokenway.formats.model_format import ModelFormat
from tokenway.parsers.constraint import AnswerFormat
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.choice import Delta
from tokenway.pipeline.job import TOKEN_BYTES, Job
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import RawPrompts, Task
from tokenway.protocols.choices_writer import SLOT, ChoicesWriter, content_of, finish_fields
from tokenway.protocols.field_groups import ChoicesBody, PlainFormat, SchemaFormat
from tokenway.protocols.fields import (
    Alternatives,
    GenerationBody,
    ReplyLimit,
    Texts,
    as_list,
)
from tokenway.protocols.long_json import LargeItems, as_array
from tokenway.protocols.writer import FEW_ALTERNATIVES, ReplyContext, TextWriter
from tokenway.tokens.vocabulary import Decoder, Vocabulary

_OF_CHAT = ("tools", "system", "instructions")


class CompletionBody(ChoicesBody):
    unsupported = {**GenerationBody.unsupported, **dict.fromkeys(_OF_CHAT, ("", []))}
    advice = {
        **GenerationBody.advice,
        **dict.fromkeys(_OF_CHAT, "Write it into `prompt`, or use /v1/chat/completions."),
    }
    left_out = {**GenerationBody.left_out, "thinking_token_budget": (-1,)}

    prompt: Texts
    """Control strings in a text are control tokens. Ids pass untouched."""
    max_tokens: ReplyLimit = Field(
        default=16, validation_alias=AliasChoices("max_tokens", "max_output_tokens")
    )
    max_completion_tokens: ReplyLimit | None = None
    response_format: PlainFormat | SchemaFormat | None = Field(default=None, discriminator="type")
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True
    """Whether a text gets BOS, if the model uses one and the text has none."""

    def answer_formats(self, adjustments: Adjustments) -> list[AnswerFormat]:
        wanted = self.response_format.response_format() if self.response_format else None
        own = [AnswerFormat.of(wanted)] if wanted else []
        return super().answer_formats(adjustments) + own


def to_task(body: CompletionBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    scores_prompt = body.echo and body.logprobs is not None
    fields = body.task_fields(
        max_tokens=body.max_tokens
        if body.max_completion_tokens is None
        else body.max_completion_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if scores_prompt else None,
    )
    fields = body.with_vllm_fields(fields, adjustments)
    prompts = RawPrompts(as_list(body.prompt, "prompt"), body.add_special_tokens)
    return Task(prompts, n=body.n, rules=body.text_rules(), **fields)


class CompletionWriter(ChoicesWriter[CompletionBody]):
    def __init__(self, body: CompletionBody, job: Job, context: ReplyContext) -> None:
        super().__init__(body, job, context)
        self.head = self.openai_head("cmpl", "text_completion")
        self._is_plain = body.logprobs is None and not (body.echo or body.return_token_ids)
        self._started: dict[int, _Logprobs] = {}
        self._fillers: dict[int, TextWriter] = {}
        self._echoed: tuple[Prompt, str, list[int]] | None = None
        self.may_write_much = body.echo or body.return_token_ids or body.prompt_logprobs is not None
        if self.may_write_much:
            self._check_size(context.limits)
        self.may_write_much |= (body.logprobs or 0) > FEW_ALTERNATIVES

    def _check_size(self, limits: Limits) -> None:
        """Every choice repeats its prompt."""
        prompts, size = self.job.prompts, 0
        if self.body.echo:
            size = sum(self.vocabulary.decoded_size(prompt.ids) for prompt in prompts)
            check_limit(size, limits, "max_body_bytes", "echo")
        if self.body.return_token_ids:
            size += 8 * sum(len(prompt.ids) for prompt in prompts)
        if not self.body.stream:
            check_limit(size * self.job.n, limits, "max_reply_bytes", "n")

    def size_of(self, delta: Delta) -> int:
        repeats_prompt = self.may_write_much and delta.index not in self._started
        ids = self.job.prompts[delta.index // self.job.n].ids if repeats_prompt else ()
        return super().size_of(delta) + TOKEN_BYTES * len(ids)

    def opening(self) -> bytes:
        return b""

    def write(self, delta: Delta) -> bytes:
        is_first = delta.index not in self._started
        if delta.prompt_logprobs or (self.body.prompt_logprobs is not None and is_first):
            return self.long_chunk(self._entry(delta))
        if not self._is_plain or delta.finish or delta.sampling_masks:
            return self.chunk(self._entry(delta))
        if not delta.events:
            return b""
        if (fill := self._fillers.get(delta.index)) is None:
            fill = self._fillers[delta.index] = self.slot_filler(_bare(delta.index, SLOT))
        return fill(content_of(delta))

    def heartbeat(self) -> bytes:
        return self.chunk(_bare(0, ""))

    def reply(self, deltas: list[Delta]) -> Json:
        entries = LargeItems(map(self._entry, deltas))
        return {**self.head, "choices": entries, "usage": self.usage()}

    def _entry(self, delta: Delta) -> Json:
        body, prompt = self.body, self.job.prompts[delta.index // self.job.n]
        entry = _bare(delta.index, content_of(delta)) | finish_fields(delta.finish)
        entry |= self.weight_versions(delta) | self.policy_fields(delta)
        is_first = delta.index not in self._started
        echo, offsets = self._echo(prompt) if is_first and body.echo else ("", [])
        if is_first:
            self._started[delta.index] = _Logprobs(self, len(echo))
            entry |= self.prompt_scores(delta)
            entry["text"] = echo + entry["text"]
            if body.return_token_ids:
                entry["prompt_token_ids"] = as_array(prompt.ids)
        if body.logprobs is not None:
            echoed = prompt.ids if offsets else ()
            entry["logprobs"] = self._started[delta.index].columns(delta, echoed, offsets)
        if body.return_token_ids:
            entry["token_ids"] = as_array(delta.token_ids)
        return entry

    def _echo(self, prompt: Prompt) -> tuple[str, list[int]]:
        """The prompt's text and its tokens' places in it, found once for a run of its choices."""
        if self._echoed is None or self._echoed[0] is not prompt:
            text = self.vocabulary.decode_text(prompt.ids) if prompt.text is None else prompt.text
            is_scored = self.body.logprobs is not None
            offsets = _prompt_offsets(self.vocabulary, prompt.ids, text) if is_scored else []
            self._echoed = (prompt, text, offsets)
        return self._echoed[1:]


def _bare(index: int, text: str) -> Json:
    return {"index": index, "text": text, "logprobs": None, "finish_reason": None}


def _prompt_offsets(vocabulary: Vocabulary, ids: Sequence[int], text: str) -> list[int]:
    """Each token's place in the prompt's text."""
    decoder, shown, first = Decoder(vocabulary, at_start=True), ids, 0
    if ids[0] in vocabulary.control_ids:
        # The ids have one BOS, where the text may have none or several.
        bos = vocabulary.decode(ids[:1])
        written = next(n for n in count() if not text.startswith(bos, n * len(bos)))
        sent = next((n for n, id in enumerate(ids) if id != ids[0]), len(ids))
        first = max(0, written - sent) * len(bos)
        shown = ids[max(0, sent - written) :]
    lengths = [len(vocabulary.from_symbols(decoder.step(id))) for id in shown]
    lengths[:0] = [0] * (len(ids) - len(shown))
    # A normaliser can make the tokens longer or shorter than the text that they came from.
    return [min(offset, len(text)) for offset in accumulate(lengths[:-1], initial=first)]


class _Logprobs:
    """One choice's logprobs, with each token's place in the text."""

    def __init__(self, writer: CompletionWriter, offset: int) -> None:
        self._vocabulary = writer.vocabulary
        self._label = writer.label
        self._count = writer.body.logprobs
        self._keep_special = not writer.body.skip_special_tokens
        self._decoder = Decoder(writer.vocabulary)
        self._offset = offset

    def columns(self, delta: Delta, prompt_ids: Sequence[int], offsets: list[int]) -> Json:
        """The prompt's come first, if it is echoed here. Its first token has no logprob."""

        def scores() -> Iterator[Logprob | None]:
            echoed = chain([None], delta.prompt_logprobs or ()) if prompt_ids else ()
            return chain(echoed, delta.logprobs)

        ids = chain(prompt_ids, (score.token_id for score in delta.logprobs))
        return {
            "tokens": map(self._label, ids),
            "text_offset": chain(offsets, list(map(self._advance, delta.logprobs))),
            "token_logprobs": (score and score.logprob for score in scores()),
            "top_logprobs": map(self._alternatives, scores()),
        }

    def _advance(self, score: Logprob) -> int:
        offset, text = self._offset, self._decoder.step(score.token_id)
        self._offset += len(self._vocabulary.from_symbols(text, keep_special=self._keep_special))
        return offset

    def _alternatives(self, score: Logprob | None) -> dict[str, float] | None:
        """As with OpenAI, the token itself is always among them."""
        top: dict[str, float] = {}
        for id, logprob in (*score.top[: self._count], score[:2]) if score else ():
            top.setdefault(self._label(id), logprob)
        return top or None
