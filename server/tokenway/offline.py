"""Exact prompt ids and parsed replies, with no server, no weights and no torch."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any, cast

from tokenway.config.settings import FormatSettings, PipelineSettings
from tokenway.core.errors import SetupError
from tokenway.core.events import Call, FinishReason, fold
from tokenway.formats.model_format import ModelFormat
from tokenway.gateway.catalogue import Catalogue
from tokenway.gateway.prepare import Prepared, prepare_now
from tokenway.pipeline.checks import check_ids
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import Task
from tokenway.protocols.decoding import decode_json
from tokenway.protocols.endpoints import CHAT
from tokenway.protocols.tokenizer import rendered


@dataclass(frozen=True)
class Rendered:
    token_ids: list[int]
    prompt: str
    adjusted: list[str] = field(default_factory=list)
    """The fields that the server would name in `x-tokenway-adjusted`."""


@dataclass(frozen=True)
class Reply:
    reasoning: str | None
    content: str | None
    tool_calls: list[Call]
    finish_reason: FinishReason
    malformed: list[str]
    adjusted: list[str] = field(default_factory=list)


class ChatFormat:
    """A model's template and parsers. Requests are chat-completions bodies."""

    def __init__(self, model_format: ModelFormat, *, strict: bool = False) -> None:
        self._model_format = model_format
        settings = PipelineSettings(model=model_format.files.name, strict=strict)
        self._catalogue = Catalogue.without_engine(settings, model_format)

    @property
    def stop_token_ids(self) -> list[int]:
        return sorted(self._model_format.stop_ids)

    def render(self, request: Mapping[str, Any]) -> Rendered:
        prepared, _, prompt = self._prepare(request)
        result = rendered(self._model_format, prompt)
        return Rendered(list(result["token_ids"]), result["prompt"], prepared.adjustments.fields)

    def parse(self, request: Mapping[str, Any], token_ids: Iterable[int]) -> Reply:
        """Reads the ids sampled for a request. Without a stop token, they count as cut off."""
        prepared, task, prompt = self._prepare(request)
        ids = [int(id) for id in token_ids]
        check_ids(ids, self._model_format, "token_ids")
        reader = prepared.served.pipeline.readers(task, prepared.adjustments)(prompt)
        finish = reader.finish(cut_off=not any(map(reader.feed, ids)))
        answer = fold(task.shown(reader.out.take()))
        return Reply(
            answer.reasoning,
            answer.content,
            answer.tool_calls,
            finish.reason,
            list(finish.malformed),
            prepared.adjustments.fields,
        )

    def _prepare(self, request: Mapping[str, Any]) -> tuple[Prepared, Task, Prompt]:
        # By way of JSON, so that the request is checked exactly as one from the network is.
        raw = decode_json(json.dumps(dict(request)).encode(), self._catalogue.limits)
        prepared = prepare_now(self._catalogue, CHAT, raw)
        task = cast(Task, prepared.task)
        # The caller's own engine may have a longer context than the model's files say.
        return prepared, task, prepared.prompt(must_fit=task.truncation in ("auto", "middle"))


def load(
    model: str | PathLike[str],
    *,
    chat_template: str | PathLike[str] | None = None,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
    format_file: str | PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    strict: bool = False,
) -> ChatFormat:
    """Loads a hub model or a folder. The options mean what the flags of the same names do."""
    settings = FormatSettings(
        model=fspath(model),
        chat_template=None if chat_template is None else fspath(chat_template),
        reasoning_parser=reasoning_parser,
        tool_call_parser=tool_call_parser,
        format_file=None if format_file is None else fspath(format_file),
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    loaded = ModelFormat(settings)
    if not loaded.has_template:
        raise SetupError(f"{settings.model} has no chat template. Give one as `chat_template`.")
    return ChatFormat(loaded, strict=strict)
