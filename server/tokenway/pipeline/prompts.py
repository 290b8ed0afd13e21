"""The ids that the engine gets: rendered, replayed or truncated, and known to fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from typing import Self

from tokenway.config.settings import Truncation
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Image
from tokenway.core.errors import ContextOverflow, InvalidRequest
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline import truncation
from tokenway.pipeline.checks import check_ids
from tokenway.pipeline.fitting import plainer_forms, with_repairs
from tokenway.pipeline.replay import Origin, Replay
from tokenway.pipeline.task import RawPrompts, Scope, Task
from tokenway.tokens.encoder import Ids, to_ids

_DEFAULT_REPLY_ROOM = 4096
_HUGE_TEXT = 1 << 20
_RAW_AFFINITY_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: Ids
    conversation: Conversation | None = None
    """As it was rendered; None for a raw prompt."""
    text: str | None = None
    """With the guard's marks; None where the ids are not simply this text's."""
    truncated_tokens: int = 0
    origin: Origin | None = None
    diverged_at: int | None = None

    @property
    def replayed_tokens(self) -> int:
        return self.origin.replayed_tokens if self.origin else 0

    @property
    def images(self) -> list[Image]:
        return self.conversation.images if self.conversation else []

    def without_history(self) -> Self:
        """What a reply needs. A history takes several times the memory of its ids."""
        if self.conversation is None:
            return self
        return replace(self, conversation=replace(self.conversation, messages=()), text=None)

    def affinity(self) -> bytes:
        """What stays the same as a conversation grows, yet differs between conversations."""
        if self.conversation is None:
            return blake2b(self.ids[:_RAW_AFFINITY_TOKENS].tobytes(), digest_size=16).digest()
        digest = blake2b(digest_size=16)
        for message in self.conversation.messages:
            digest.update(message.text().encode())
            if not message.is_instruction:
                break
        return digest.digest()


@dataclass(frozen=True)
class Window:
    """The context, and how much of it the reply is to have."""

    length: int | None
    max_tokens: int | None = None
    truncation: Truncation = "disabled"

    def fits(self, prompt_tokens: int) -> bool:
        return self.length is None or prompt_tokens + (self.max_tokens or 1) <= self.length

    @property
    def room(self) -> int:
        """For a truncated prompt."""
        length = self.length or 0
        if self.max_tokens is None:
            return length - max(1, min(_DEFAULT_REPLY_ROOM, length // 4))
        return length - max(1, self.max_tokens)

    def with_flexible_reply(self) -> Self:
        """For a `max_tokens` that may shrink: it claims at most a quarter of the context."""
        if self.truncation == "disabled" or not self.length or not self.max_tokens:
            return replace(self, max_tokens=None)
        return replace(self, max_tokens=min(self.max_tokens, self.length // 4))

    def overflow(self, prompt_tokens: int, *, exact: bool = True) -> ContextOverflow:
        return ContextOverflow(self.length or 0, prompt_tokens, self.max_tokens or 0, exact=exact)


def _is_the_templates(error: InvalidRequest) -> bool:
    return (error.param or "").startswith("messages") and not isinstance(error, ContextOverflow)


class PromptBuilder:
    def __init__(self, model: ModelFormat, replay: Replay | None = None) -> None:
        self._model = model
        self._replay = replay

    def build(
        self, task: Task, window: Window, scope: Scope, adjustments: Adjustments
    ) -> list[Prompt]:
        source = task.source
        if isinstance(source, RawPrompts):
            return [self._raw(prompt, source.add_bos, window) for prompt in source.prompts]
        if task.append_only and not self._replay:
            adjustments.add("replay", "This server does not run with --replay.")
        prompt = self._fitted(task, source, window, scope, adjustments)
        if not prompt.ids:
            raise InvalidRequest("The prompt is empty.", "messages")
        if window.fits(len(prompt.ids)):
            return [prompt]
        return [self._shorten(prompt, prompt.conversation or source, window)]

    def _fitted(
        self,
        task: Task,
        source: Conversation,
        window: Window,
        scope: Scope,
        adjustments: Adjustments,
    ) -> Prompt:
        try:
            return self._chat(task, with_repairs(source, self._model, adjustments), window, scope)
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
                    adjustments.add("messages", refusal.message)
                    return prompt
            raise

    def _chat(self, task: Task, conversation: Conversation, window: Window, scope: Scope) -> Prompt:
        if self._replay:
            self._refuse_hopeless(sum(len(m.text()) for m in conversation.messages), window)
            owner = repr((scope.owner, scope.adapter, task.cache_salt))
            ids, origin, diverged_at = self._replay.build(
                conversation, owner, append_only=task.append_only
            )
            return Prompt(ids, conversation, origin=origin, diverged_at=diverged_at)
        text = self._model.write(conversation)
        self._refuse_hopeless(len(text), window)
        return Prompt(self._model.encode(text), conversation, text)

    def _shorten(self, whole: Prompt, conversation: Conversation, window: Window) -> Prompt:
        ids = None
        if window.truncation == "middle":
            ids = truncation.drop_middle_of_content(self._model, conversation, window.room)
        elif window.truncation == "auto":
            shorter = truncation.drop_oldest_turns(self._model, conversation, window.room)
            conversation, ids = shorter or (conversation, None)
        if ids is None:
            raise window.overflow(len(whole.ids))
        return Prompt(ids, conversation, truncated_tokens=len(whole.ids) - len(ids))

    def _raw(self, prompt: str | Sequence[int], add_bos: bool, window: Window) -> Prompt:
        if isinstance(prompt, str):
            self._refuse_hopeless(len(prompt), window)
            ids = self._model.encode_raw(prompt, add_bos=add_bos)
        else:
            check_ids(prompt, self._model, "prompt")
            ids = to_ids(prompt)
        if not ids:
            raise InvalidRequest("The prompt is empty.", "prompt")
        if window.fits(len(ids)):
            return Prompt(ids, text=prompt if isinstance(prompt, str) else None)
        shorter = None
        if window.truncation != "disabled":
            middle = window.truncation == "middle"
            shorter = truncation.drop_raw(self._model, ids, window.room, middle=middle)
        if shorter is None:
            error = window.overflow(len(ids))
            error.param = "prompt"
            raise error
        return Prompt(shorter, truncated_tokens=len(ids) - len(shorter))

    def _refuse_hopeless(self, characters: int, window: Window) -> None:
        """Tokenising megabytes takes seconds and gigabytes with some tokenizers."""
        if characters > _HUGE_TEXT and window.truncation == "disabled":
            at_least = characters // self._longest_token
            if not window.fits(at_least):
                raise window.overflow(at_least, exact=False)

    @cached_property
    def _longest_token(self) -> int:
        tokenizer = self._model.vocabulary.tokenizer
        return max(
            len(tokenizer.id_to_token(id) or "") for id in range(self._model.vocabulary.size)
        )
