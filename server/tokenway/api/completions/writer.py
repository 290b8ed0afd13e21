"""Events to chunks, or to one reply."""

from collections.abc import Sequence
from itertools import count

import orjson

from tokenway.api.completions.schema import CompletionBody
from tokenway.api.openai_writer import SLOT, ChoicesWriter, finish_fields, token_label
from tokenway.conversation import Json
from tokenway.events import Content
from tokenway.pipeline.core import Pipeline
from tokenway.pipeline.generation import Delta
from tokenway.pipeline.job import Job
from tokenway.pipeline.prompts import Prompt
from tokenway.sampling import Logprob
from tokenway.tokens.decoder import Decoder
from tokenway.tokens.vocabulary import Vocabulary


class _Logprobs:
    """One choice's logprobs, with each token's place in the text."""

    def __init__(self, vocabulary: Vocabulary, *, keep_special: bool) -> None:
        self._vocabulary = vocabulary
        self._keep_special = keep_special
        self._decoder = Decoder(vocabulary)
        self._offset = 0
        self._new: Json = {}
        self.take()

    def add_prompt(self, ids: Sequence[int], scores: Sequence[Logprob], text: str) -> None:
        vocabulary = self._vocabulary
        decoder, shown = Decoder(vocabulary, at_start=True), ids
        if ids[0] in vocabulary.control_ids:
            # The ids have one BOS, where the text may have none or several.
            bos = vocabulary.decode(ids[:1])
            written = next(n for n in count() if not text.startswith(bos, n * len(bos)))
            sent = next((n for n, id in enumerate(ids) if id != ids[0]), len(ids))
            self._offset = max(0, written - sent) * len(bos)
            shown = ids[max(0, sent - written) :]
        lengths = [len(vocabulary.from_symbols(decoder.step(id))) for id in shown]
        lengths[:0] = [0] * (len(ids) - len(shown))
        # A normaliser can make the tokens longer or shorter than the text that they came from.
        for token_id, entry, length in zip(ids, (None, *scores), lengths, strict=True):
            self._note(token_id, entry)
            self._offset = min(self._offset + length, len(text))
        self._offset = len(text)

    def add_output(self, entry: Logprob) -> None:
        self._note(entry.token_id, entry)
        text = self._decoder.step(entry.token_id)
        self._offset += len(self._vocabulary.from_symbols(text, keep_special=self._keep_special))

    def _note(self, token_id: int, entry: Logprob | None) -> None:
        vocabulary, new = self._vocabulary, self._new
        new["tokens"].append(token_label(vocabulary, token_id))
        new["text_offset"].append(self._offset)
        new["token_logprobs"].append(entry and entry.logprob)
        # As with OpenAI, the token itself is always among the alternatives.
        ranked = entry and (*entry.top, (token_id, entry.logprob))
        top: dict[str, float] = {}
        for id, logprob in ranked or ():
            top.setdefault(token_label(vocabulary, id), logprob)
        new["top_logprobs"].append(top or None)

    def take(self) -> Json:
        names = ("tokens", "text_offset", "token_logprobs", "top_logprobs")
        new, self._new = self._new, {name: [] for name in names}
        return new


class CompletionWriter(ChoicesWriter[CompletionBody]):
    id_prefix, chunk_object = "cmpl", "text_completion"

    def __init__(self, body: CompletionBody, job: Job, pipeline: Pipeline) -> None:
        super().__init__(body, job, pipeline)
        self._is_plain = body.logprobs is None and not (body.echo or body.return_token_ids)
        self._started: dict[int, _Logprobs] = {}
        self._pieces: dict[int, list[bytes]] = {}

    def opening(self) -> bytes:
        return b""

    def write(self, delta: Delta) -> bytes:
        if not self._is_plain or delta.finish:
            return self.chunk(self._choice(delta))
        if not delta.events:
            return b""
        if (pieces := self._pieces.get(delta.index)) is None:
            pieces = self._pieces[delta.index] = self.frame_pieces(_bare(delta.index, SLOT))
        return orjson.dumps(_text(delta)).join(pieces)

    def heartbeat(self) -> bytes:
        return self.chunk(_bare(0, ""))

    def reply(self, choices: list[Delta]) -> Json:
        return {**self.head, "choices": list(map(self._choice, choices)), "usage": self.usage()}

    def _choice(self, delta: Delta) -> Json:
        body, prompt = self.body, self.job.prompts[delta.index // self.job.n]
        choice = _bare(delta.index, _text(delta)) | finish_fields(delta.finish)
        if (logprobs := self._started.get(delta.index)) is None:
            logprobs = self._started[delta.index] = _Logprobs(
                self.vocabulary, keep_special=not body.skip_special_tokens
            )
            if body.echo:
                choice["text"] = (
                    self._echo(prompt, delta.prompt_logprobs, logprobs) + choice["text"]
                )
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompt.ids.tolist()
        if body.logprobs is not None:
            for entry in delta.logprobs:
                logprobs.add_output(entry)
            choice["logprobs"] = logprobs.take()
        if body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _echo(self, prompt: Prompt, scores: Sequence[Logprob] | None, logprobs: _Logprobs) -> str:
        text = prompt.text
        if text is None:
            text = self.vocabulary.decode_text(prompt.ids)
        if self.body.logprobs is not None:
            logprobs.add_prompt(prompt.ids, scores or (), text)
        return text


def _text(delta: Delta) -> str:
    return "".join([event.text for event in delta.events if isinstance(event, Content)])


def _bare(index: int, text: str) -> Json:
    return {"index": index, "text": text, "logprobs": None, "finish_reason": None}
