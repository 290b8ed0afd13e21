"""A model's format: what was chosen for it, and the way from a conversation to ids."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, get_args

from tokenway.config.settings import EngineSettings, FormatSettings
from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.formats import detect
from tokenway.formats.detect import Probes
from tokenway.formats.parser_choice import Parsers
from tokenway.formats.repair_plan import Repairs
from tokenway.parsers.declared_calls import call_formats
from tokenway.templates.base import MissingTemplate
from tokenway.tokens.encoder import Encoder, Ids, to_ids
from tokenway.tokens.files import ModelFiles, read_model_files
from tokenway.tokens.guard import Defuser, inline_thought, keep_as_text
from tokenway.tokens.marks import CUT, OWN, unguard, without
from tokenway.tokens.vocabulary import shared

Purpose = Literal["generate", "embed", "rank"]
PURPOSES: tuple[Purpose, ...] = get_args(Purpose)
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "ChatModel", "LMHeadModel")
_ENCODERS = ("ForMaskedLM", "ForTextEncoding", "EmbeddingModel", "BertModel", "RobertaModel")


def purpose_of(files: ModelFiles, settings: FormatSettings) -> Purpose:
    architecture = str(next(iter(files.config.get("architectures") or ()), ""))
    if settings.runner == "generate":
        return "generate"
    if settings.convert == "embed":
        return "embed"
    if settings.convert == "classify" or _is_classifier(architecture, settings):
        return "rank"
    if settings.runner == "pooling" or "Pooling" in files.sentence_modules:
        return "embed"
    # Some chat models with code of their own are called just `...Model`.
    is_bare = architecture.endswith("Model") and not files.templates
    is_encoder = is_bare or architecture.endswith(_ENCODERS)
    return "embed" if is_encoder and not architecture.endswith(_GENERATORS) else "generate"


def _is_classifier(architecture: str, settings: FormatSettings) -> bool:
    """vLLM's `--hf-overrides` is how Qwen's rerankers are made one."""
    overrides: list[str] = settings.engine_args if isinstance(settings, EngineSettings) else []
    return any("ForSequenceClassification" in text for text in (architecture, *overrides))


def prefill_of(conversation: Conversation) -> Literal["reasoning", "content"] | None:
    """Which part of the final message the model is to continue."""
    if not conversation.continue_final_message:
        return None
    last = conversation.messages[-1]
    thought = inline_thought(last)
    in_thought = not thought[3] if thought else last.reasoning and not last.text()
    return "reasoning" if in_thought else "content"


def _context_length(files: ModelFiles, purpose: Purpose) -> int | None:
    positions = files.setting("max_position_embeddings") or files.setting("n_positions")
    if purpose == "generate":
        return positions  # type: ignore[no-any-return]
    # RoBERTa has two positions more than it can use, which only its tokenizer knows.
    trained = files.sentence_config.get("max_seq_length") or files.longest_input
    return int(min(filter(None, (positions, trained, 2**31))))


class ModelFormat:
    def __init__(
        self, settings: FormatSettings, files: ModelFiles | None = None, *, waits: bool = True
    ) -> None:
        """Unless it `waits` for the faster library, prompts take longer to encode at first."""
        self.files = files = files or read_model_files(*settings.location)
        self.purpose = purpose_of(files, settings)
        self.vocabulary = vocabulary = files.vocabulary
        self.guard = files.guard
        self.template = template = detect.choose_template(files, settings.chat_template)
        self.bos = detect.choose_bos(files, template, is_own=settings.chat_template is None)
        self._bos_id = files.special_id("bos_token")
        """Whether or not prompts start with it."""
        self.prefix_ids = template.value.prefix_ids
        self.encoder = shared(Encoder, vocabulary, settings.token_cache_bytes)
        self.vocabulary_size: int = max(vocabulary.size, files.setting("vocab_size") or 0)
        self.stop_sources = detect.choose_stop_ids(files, template.value)
        self.stop_ids = frozenset(id for id in self.stop_sources if id < self.vocabulary_size)
        self.stop_strings = [s for s in template.value.stop_strings if s not in vocabulary]
        self.spaces_after_controls = detect.spaces_after_controls(files)
        self.context_length: int | None = _context_length(files, self.purpose)
        probes = Probes(template.value)
        if probes.writes_nothing():
            raise SetupError(f"The template {template.name} writes no text. Is its file empty?")
        stops = [vocabulary.decode([id]) for id in sorted(self.stop_ids)]
        self.parsers = Parsers(settings, template.value, list(filter(None, stops)))
        self.reasoning, self.calls = self.parsers.reasoning, self.parsers.calls
        self.repairs = Repairs(
            template.value, next(iter(call_formats(self.parsers.call_parser)), None)
        )
        self.switches_thinking = probes.switches_thinking()
        self.always_thinks = probes.always_thinks(self.reasoning.value)
        self.reasons = self.reasoning.value.reasons
        if waits:
            self.encoder.plain.wait_until_loaded()

    @property
    def has_template(self) -> bool:
        return not isinstance(self.template.value, MissingTemplate)

    @property
    def can_think(self) -> bool:
        return self.reasons or self.switches_thinking or bool(self.template.value.thinking.efforts)

    def write(self, conversation: Conversation) -> str:
        """The prompt's text, with the guard's marks in it."""
        return self.write_guarded(self.guard.conversation(conversation))

    def write_guarded(self, conversation: Conversation) -> str:
        if conversation.images and not self.template.value.takes_images:
            raise InvalidRequest("This model takes no images.", "messages")
        conversation = self.repairs.repaired(conversation)
        try:
            return self._render(conversation)
        except InvalidRequest as error:
            if error.param != "messages":
                raise
            at = f"messages[{self._culprit(conversation, error)}]"
            raise InvalidRequest(f"{at}: {error.message}", at) from None

    def _culprit(self, conversation: Conversation, error: InvalidRequest) -> int:
        """The message with which the history starts to fail in this way."""

        def fails(index: int) -> bool:
            messages = conversation.messages[: index + 1]
            try:
                self._render(replace(conversation, messages=messages, continue_final_message=False))
            except InvalidRequest as other:
                return other.message == error.message
            return False

        return bisect_left(range(len(conversation.messages) - 1), True, key=fails)

    def _render(self, conversation: Conversation) -> str:
        if not (prefill := prefill_of(conversation)):
            return self._render_as_text(conversation)
        # The space shows whether the template trims, in which case the prefill is trimmed too.
        *earlier, last = conversation.messages
        if prefill == "reasoning" and last.reasoning:
            last = replace(last, reasoning=f"{last.reasoning}{CUT} ")
        else:
            *parts, text = last.parts or ("",)
            last = replace(last, parts=(*parts, f"{text}{CUT} "))
        whole = replace(conversation, messages=(*earlier, last), add_generation_prompt=False)
        before, found, after = self._render_as_text(whole).rpartition(CUT)
        if not found or CUT in before:
            raise InvalidRequest("The template does not let this message be continued.", "messages")
        return before if after.startswith(" ") else before.rstrip()

    def _render_as_text(self, conversation: Conversation) -> str:
        render = self.template.value.render
        if self.template.value.keeps_text:
            return without(OWN, render(conversation))
        return keep_as_text(
            self.guard,
            render(conversation),
            lambda: render(self._defuser.conversation(conversation)),
        )

    @cached_property
    def _defuser(self) -> Defuser:
        return shared(Defuser, self.vocabulary)

    def encode(self, text: str, conversation: bytes | None = None) -> Ids:
        """The ids of a written prompt. `conversation` is equal for the turns of one."""
        text, encoder = self.trim_before_bos(text), self.encoder
        ids = encoder.encode_turn(text, conversation) if conversation else encoder.encode(text)
        return self.with_one_bos(ids, self.prefix_ids)

    def trim_before_bos(self, text: str) -> str:
        """A stray blank line at the top of a template must not hide its BOS."""
        if text[:1].isspace() and self.bos.value is not None:
            return text.lstrip() if text.lstrip().startswith(self.bos.name) else text
        return text

    def with_one_bos(self, ids: Ids, prefix: Sequence[int] = ()) -> Ids:
        """May change `ids` in place."""
        if prefix:
            is_written = tuple(ids[: len(prefix)]) == tuple(prefix)
            ids = ids if is_written else to_ids(prefix) + ids
        count = 0
        while count < len(ids) and ids[count] == self._bos_id:
            count += 1
        if count > 1:
            del ids[: count - 1]
        elif not count and self.bos.value is not None:
            ids.insert(0, self.bos.value)
        return ids

    def encode_raw(self, text: str, *, add_bos: bool) -> Ids:
        """For text whose markup is the caller's own: control strings in it are tokens."""
        ids = self.encoder.encode(text)
        return self.with_one_bos(ids) if add_bos else ids

    def spell(self, text: str, ids: Ids) -> str:
        """A written prompt as people read it, led by any control tokens that were added as ids."""
        text = unguard(self.trim_before_bos(text))
        bos = self.files.special_tokens.get("bos_token")
        while bos and text.startswith(bos * 2):
            text = text.removeprefix(bos)
        added = [
            id for id in ids[: len(self.prefix_ids) + 1] if id in (self.bos.value, *self.prefix_ids)
        ]
        lead = self.vocabulary.decode(id for id in added if id in self.vocabulary.control_ids)
        return text if text.startswith(lead) else lead + text
