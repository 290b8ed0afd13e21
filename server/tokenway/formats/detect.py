"""Chooses a model's template, BOS and stop ids from its files and by probes, and says why."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from tokenway.config.text_files import read_text
from tokenway.core.conversation import Conversation, Message, Tool, ToolCall
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.families.registries import TEMPLATES, JinjaWithConventions
from tokenway.parsers.output import Output
from tokenway.parsers.reasoning import ReasoningParser, Start
from tokenway.templates.base import MissingTemplate, Template
from tokenway.templates.mlc import CONFIG_NAME, MlcTemplate
from tokenway.tokens.files import ModelFiles

T = TypeVar("T")

_SYSTEM, _QUESTION = Message("system", ("probe instruction",)), Message("user", ("probe question",))
_PLACE = {"place": {"type": "string", "description": "A town."}}
_TOOL = Tool(
    {
        "name": "probe_tool",
        "description": "The weather.",
        "parameters": {"type": "object", "properties": _PLACE, "required": ["place"]},
    }
)
_ANSWER = Message("assistant", ("probe answer",))
_CALL = ToolCall.of("a1B2c3D4e", _TOOL.name, {"place": "Bern"})
_CALLING = Message("assistant", calls=(_CALL,))
_RESULT = Message("tool", ("Dry.",), call_id=_CALL.id, name=_TOOL.name)
_THINKING = replace(_CALLING, reasoning="I must look.")
_COMPARED = {
    "a question": ((_QUESTION,), ()),
    "system text": ((_SYSTEM, _QUESTION), ()),
    "a past answer": ((_QUESTION, _ANSWER, _QUESTION), ()),
    "tools": ((_SYSTEM, _QUESTION), (_TOOL,)),
    "a call and its result": ((_SYSTEM, _QUESTION, _THINKING, _RESULT), (_TOOL,)),
}
_DATE = datetime(2025, 1, 1)


class Decision(NamedTuple, Generic[T]):
    value: T
    name: str
    reason: str


class Probes:
    """Learns how a template behaves by rendering small conversations with it."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def _render(self, *messages: Message, **fields: Any) -> str:
        with suppress(InvalidRequest):
            return self._template.render(replace(Conversation(messages), **fields))
        return ""

    def two_turns(self) -> str:
        return self._render(_QUESTION, _ANSWER, _QUESTION)

    def writes_nothing(self) -> bool:
        """Whether a conversation comes out as no more than control tokens."""
        try:
            text = self._template.render(Conversation((_QUESTION,)))
        except InvalidRequest:
            return False
        return not self._template.files.vocabulary.control_pattern.sub("", text).strip()

    def with_tools(self) -> str:
        return self._render(_QUESTION, tools=(_TOOL,))

    def shows_tools(self) -> bool:
        return _TOOL.name in self.with_tools()

    def switches_thinking(self) -> bool:
        return self._render(_QUESTION, thinking=True) != self._render(_QUESTION, thinking=False)

    def always_thinks(self, parser: type[ReasoningParser]) -> bool:
        """Whether asking for no thinking fails, or still leaves an open thought or an effort."""
        vocabulary = self._template.files.vocabulary
        if not (text := self._render(_QUESTION, thinking=False)):
            return bool(self._render(_QUESTION))
        if parser.reasons and self._template.thinking.efforts and not self.switches_thinking():
            return True
        return parser(Output(vocabulary), Start(vocabulary.to_symbols(text))).thinking

    def system_problem(self) -> str | None:
        if not (text := self._render(_SYSTEM, _QUESTION)):
            return "The template refuses system messages."
        if _SYSTEM.text() not in text:
            return "The template drops system text."
        after_result = self._render(_SYSTEM, _QUESTION, _CALLING, _RESULT, tools=(_TOOL,))
        if after_result and _SYSTEM.text() not in after_result:
            return "The template drops system text when the last message is not a user's."
        return None


def choose_template(files: ModelFiles, wanted: str | None) -> Decision[Template]:
    ways = f"a .jinja file, an MLC-LLM .json file, or one of: {', '.join(TEMPLATES)}"
    if wanted is None:
        return _own_template(files) or Decision(
            MissingTemplate(files), "none", "the model has none"
        )
    if wanted in TEMPLATES:
        return Decision(TEMPLATES[wanted](files), wanted, "--chat-template names it")
    with suppress(OSError):
        return _from_file(files, Path(wanted), "--chat-template names it")
    if "{{" in wanted or "{%" in wanted:
        return Decision(JinjaWithConventions(files, wanted), "jinja", "--chat-template holds it")
    raise SetupError(f"Cannot read the template {wanted!r}. --chat-template takes {ways}.")


def _own_template(files: ModelFiles) -> Decision[Template] | None:
    if (path := Path(files.name) / CONFIG_NAME).is_file():
        return _from_file(files, path, "the model's folder holds it")
    passed_over = ""
    for name in TEMPLATES:
        if reason := TEMPLATES[name].recognise(files):
            template = TEMPLATES[name](files)
            if not (template.yields_to_jinja and (subject := _first_difference(template))):
                return Decision(template, name, reason + passed_over)
            passed_over = f", and the {name} encoder writes {subject} otherwise"
    return None


def _from_file(files: ModelFiles, path: Path, reason: str) -> Decision[Template]:
    if path.suffix.lower() == ".json":
        return Decision(MlcTemplate.from_file(files, path), f"mlc ({path})", reason)
    return Decision(JinjaWithConventions(files, read_text(path)), f"jinja ({path})", reason)


def _first_difference(encoder: Template) -> str | None:
    """What the model's own Jinja template writes otherwise than a built-in encoder.

    A model can have a family's tokens and architecture, and yet another name, system text or
    markup. What one of the two refuses does not count.
    """
    try:
        own = JinjaWithConventions(encoder.files)
    except SetupError:
        return None
    for (subject, (messages, tools)), thinking in product(_COMPARED.items(), (None, True, False)):
        conversation = Conversation(messages, tools, thinking=thinking, date=_DATE)
        try:
            ours, theirs = encoder.render(conversation), own.render(conversation)
        except InvalidRequest:
            continue
        if _essence(encoder, ours) != _essence(encoder, theirs):
            return subject
    return None


def _essence(encoder: Template, prompt: str) -> str:
    prompt = prompt.removeprefix(encoder.files.special_tokens.get("bos_token") or "")
    return encoder.departures.sub("", prompt) if encoder.departures else prompt


def choose_bos(
    files: ModelFiles, template: Decision[Template], is_own: bool
) -> Decision[int | None]:
    """Defining a BOS token is no sign that prompts use it: gpt-oss's never do."""
    bos, text = files.special_id("bos_token"), files.special_tokens.get("bos_token")
    if bos is None or text is None:
        return Decision(None, "none", "the tokenizer defines none")
    if tokenizer_adds_bos(files) or files.asks_for_bos:
        return Decision(bos, text, "the tokenizer asks for it")
    own: Decision[Template] | None = template if is_own else None
    if not is_own:
        with suppress(SetupError):
            own = _own_template(files)
    # A token that opens every turn, as SmolLM2's does, is not the start of a text.
    if own and template_writes_bos(own.value) and Probes(own.value).two_turns().count(text) <= 1:
        return Decision(bos, text, "the model's own template starts with it")
    return Decision(
        None, "none", f"neither the tokenizer nor the model's template adds {text} once"
    )


def tokenizer_adds_bos(files: ModelFiles) -> bool:
    return bool(files.vocabulary.tokenizer.encode("").ids[:1] == [files.special_id("bos_token")])


def spaces_after_controls(files: ModelFiles) -> bool:
    """Whether the tokenizer starts a text after a control token with a space, as it does the first.

    A model that was trained so writes that space, which is no part of what it says.
    """
    vocabulary, end = files.vocabulary, files.special_tokens.get("eos_token")
    if not (vocabulary.hides_first_space and isinstance(end, str)):
        return False
    ids = vocabulary.tokenizer.encode(f"a{end}b", add_special_tokens=False).ids
    return vocabulary.decode(ids).endswith(f"{end} b")


def template_writes_bos(template: Template) -> bool:
    bos = template.files.special_tokens.get("bos_token")
    in_prefix = template.files.special_id("bos_token") in template.prefix_ids
    return in_prefix or (bos is not None and Probes(template).two_turns().lstrip().startswith(bos))


def _as_ids(value: Any) -> Iterable[int]:
    return [id for id in (value if isinstance(value, list) else [value]) if isinstance(id, int)]


def choose_stop_ids(files: ModelFiles, template: Template) -> dict[int, str]:
    """Each id with where it came from."""
    controls = files.vocabulary.controls
    configured = files.generation_config.get("eos_token_id")
    sources = {
        "tokenizer": _as_ids(files.special_id("eos_token")),
        "generation_config.json": _as_ids(configured),
        # transformers and vLLM read this one when there is no generation_config.json.
        "config.json": _as_ids(None if files.generation_config else files.setting("eos_token_id")),
        "template": [
            *template.stop_ids,
            *(controls[s] for s in template.stop_strings if s in controls),
        ],
    }
    return {
        id: ", ".join(source for source, ids in sources.items() if id in ids)
        for ids in sources.values()
        for id in ids
    }
