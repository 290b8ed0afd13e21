"""The ids that the engine gets: rendered, replayed or truncated, and known to fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from typing import Self

from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Image
from tokenway.core.errors import ContextOverflow, InvalidRequest
from tokenway.core.sampling import Span
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline import truncation
from tokenway.pipeline.checks import check_ids
from tokenway.pipeline.fitting import plainer_forms, with_repairs
from tokenway.pipeline.replay import Replay
from tokenway.pipeline.samples import History, Origin
from tokenway.pipeline.task import RawPrompts, Scope, Task
from tokenway.pipeline.truncation import Window
from tokenway.tokens.encoder import Ids, to_ids

_HUGE_TEXT = 1 << 20


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: Ids
    conversation: Conversation | None = None
    """As it was rendered; None for a raw prompt."""
    text: str | None = None
    """With the guard's marks; None where the ids are not simply this text's."""
    truncated_tokens: int = 0
    origin: Origin | None = None
    replayed_spans: Sequence[Span] = ()
    """Where `ids` holds the output of earlier turns, one span for each."""
    diverged_at: int | None = None

    @property
    def replayed_tokens(self) -> int:
        return sum(end - start for start, end in self.replayed_spans)

    @property
    def images(self) -> list[Image]:
        return self.conversation.images if self.conversation else []

    def without_history(self) -> Self:
        """What a reply needs. A history takes several times the memory of its ids."""
        if self.conversation is None:
            return self
        return replace(self, conversation=replace(self.conversation, messages=()), text=None)


def opening(conversation: Conversation) -> bytes:
    """What stays the same as a conversation grows, yet differs between most conversations."""
    digest = blake2b(digest_size=16)
    for message in conversation.messages:
        digest.update(message.text().encode())
        if not message.is_instruction:
            break
    return digest.digest()


def _is_the_templates(error: InvalidRequest) -> bool:
    return (error.param or "").startswith("messages") and not isinstance(error, ContextOverflow)


def _owner(task: Task, scope: Scope) -> str:
    return repr((scope.replay_owner, scope.adapter, task.cache_salt))


class PromptBuilder:
    def __init__(self, model_format: ModelFormat) -> None:
        self._model_format = model_format

    @cached_property
    def replay(self) -> Replay:
        return Replay(self._model_format)

    def history(self, task: Task, conversation: Conversation, scope: Scope) -> History:
        """The turns for which `build` will ask the scope's memory."""
        return self.replay.history(conversation, _owner(task, scope))

    def build(
        self, task: Task, window: Window, scope: Scope, adjustments: Adjustments
    ) -> list[Prompt]:
        source = task.source
        if isinstance(source, RawPrompts):
            prompts = (self._raw(task, prompt, source.add_bos, window) for prompt in source.prompts)
            return [self._fitted(task, prompt, window, "prompt") for prompt in prompts]
        whole = self._repaired(task, source, window, scope, adjustments)
        return [self._fitted(task, whole, window, "messages")]

    def _repaired(
        self,
        task: Task,
        source: Conversation,
        window: Window,
        scope: Scope,
        adjustments: Adjustments,
    ) -> Prompt:
        try:
            return self._chat(
                task, with_repairs(source, self._model_format, adjustments), window, scope
            )
        except InvalidRequest as refusal:
            if adjustments.is_strict or not _is_the_templates(refusal):
                raise
            for plainer in plainer_forms(source):
                try:
                    prompt = self._chat(task, plainer, window, scope)
                except InvalidRequest as error:
                    if not _is_the_templates(error):
                        raise
                else:
                    adjustments.add("messages", refusal.message.removeprefix(f"{refusal.param}: "))
                    return prompt
            raise

    def _chat(self, task: Task, conversation: Conversation, window: Window, scope: Scope) -> Prompt:
        if scope.memory:
            self._refuse_hopeless(task, sum(len(m.text()) for m in conversation.messages), window)
            ids, origin, spans, diverged_at = self.replay.build(
                conversation, _owner(task, scope), scope.memory, append_only=task.append_only
            )
            return Prompt(
                ids, conversation, origin=origin, replayed_spans=spans, diverged_at=diverged_at
            )
        text = self._model_format.write(conversation)
        self._refuse_hopeless(task, len(text), window)
        return Prompt(self._model_format.encode(text, opening(conversation)), conversation, text)

    def _raw(
        self, task: Task, prompt: str | Sequence[int], add_bos: bool, window: Window
    ) -> Prompt:
        if isinstance(prompt, str):
            self._refuse_hopeless(task, len(prompt), window)
            return Prompt(self._model_format.encode_raw(prompt, add_bos=add_bos), text=prompt)
        check_ids(prompt, self._model_format, "prompt")
        return Prompt(to_ids(prompt))

    def _fitted(self, task: Task, whole: Prompt, window: Window, param: str) -> Prompt:
        asked = task.most_prompt_tokens
        most = None if asked is None else window.longest_prompt(asked)
        if not whole.ids or most == 0:
            raise InvalidRequest("The prompt is empty.", param)
        if most is not None and len(whole.ids) > most:
            kept = truncation.cut(self._model_format, whole.ids, most, task.cut_side)
            whole = Prompt(kept, whole.conversation, truncated_tokens=len(whole.ids) - most)
        for attempt in window.attempts():
            if attempt.fits(len(whole.ids)):
                return whole
            if most is None and attempt.room > 0 and (shorter := self._shorten(whole, attempt)):
                return shorter
        error = window.overflow(len(whole.ids))
        error.param = param
        raise error

    def _shorten(self, whole: Prompt, window: Window) -> Prompt | None:
        conversation, middle = whole.conversation, window.truncation == "middle"
        if window.truncation == "disabled":
            return None
        if conversation is None:
            ids = truncation.drop_raw(self._model_format, whole.ids, window.room, middle=middle)
        elif middle:
            ids = truncation.drop_middle_of_content(self._model_format, conversation, window.room)
        else:
            shorter = truncation.drop_oldest_turns(self._model_format, conversation, window.room)
            conversation, ids = shorter or (conversation, None)
        if ids is None:
            return None
        return Prompt(ids, conversation, truncated_tokens=len(whole.ids) - len(ids))

    def _refuse_hopeless(self, task: Task, characters: int, window: Window) -> None:
        """Tokenising megabytes takes seconds and gigabytes with some tokenizers."""
        may_shrink = window.truncation != "disabled" or task.most_prompt_tokens is not None
        if characters > _HUGE_TEXT and not may_shrink:
            at_least = characters // self._longest_token
            if not window.attempts()[-1].fits(at_least):
                raise window.overflow(at_least, exact=False)

    @cached_property
    def _longest_token(self) -> int:
        tokenizer = self._model_format.vocabulary.tokenizer
        return max(
            len(tokenizer.id_to_token(id) or "") for id in range(self._model_format.vocabulary.size)
        )
