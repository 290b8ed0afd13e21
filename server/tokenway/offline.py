"""Exact prompt ids and parsed replies, with no server, no weights and no torch."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any

from tokenway.config.settings import FormatSettings, Limits
from tokenway.core.events import Call, FinishReason, fold
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.reader import Reader
from tokenway.pipeline.checks import check_ids, check_task
from tokenway.pipeline.prompts import Prompt, PromptBuilder, Window
from tokenway.pipeline.task import Task
from tokenway.protocols.decoding import decode_json, validate
from tokenway.protocols.endpoints import CHAT
from tokenway.protocols.tokenizer import rendered


@dataclass(frozen=True)
class Rendered:
    token_ids: list[int]
    prompt: str


@dataclass(frozen=True)
class Reply:
    reasoning: str | None
    content: str | None
    tool_calls: list[Call]
    finish_reason: FinishReason
    malformed: list[str]


class ChatFormat:
    """A model's template and parsers. Requests are chat-completions bodies."""

    def __init__(self, model: ModelFormat) -> None:
        self._model = model

    @property
    def stop_token_ids(self) -> list[int]:
        return sorted(self._model.stop_ids)

    def render(self, request: Mapping[str, Any]) -> Rendered:
        result = rendered(self._model, self._build(request)[1])
        return Rendered(list(result["token_ids"]), result["prompt"])

    def parse(self, request: Mapping[str, Any], token_ids: Iterable[int]) -> Reply:
        """Reads the ids sampled for a request. Without a stop token, they count as cut off."""
        task, prompt = self._build(request)
        ids = [int(id) for id in token_ids]
        check_ids(ids, self._model, "token_ids")
        stop_ids = self._model.stop_ids.union(task.sampling.get("stop_token_ids", ()))
        reader = Reader(self._model, prompt.conversation, prompt.ids, task.rules, stop_ids)
        finish = reader.finish(cut_off=not any(map(reader.feed, ids)))
        answer = fold(reader.out.take())
        return Reply(
            answer.reasoning,
            answer.content,
            answer.tool_calls,
            finish.reason,
            list(finish.malformed),
        )

    def _build(self, request: Mapping[str, Any]) -> tuple[Task, Prompt]:
        limits = Limits()
        # By way of JSON, so that the request is checked exactly as one from the network is.
        raw = decode_json(json.dumps(dict(request)).encode(), limits)
        task = CHAT.to_task(validate(CHAT.schema, raw, limits), self._model)
        check_task(task, self._model, limits)
        length = None if task.truncation in (None, "disabled") else self._model.context_length
        window = Window(length, task.sampling.get("max_tokens"), task.truncation or "disabled")
        return task, PromptBuilder(self._model).build(task, window)[0]


def load(
    model: str | PathLike[str],
    *,
    chat_template: str | PathLike[str] | None = None,
    reasoning_parser: str | None = None,
    tool_call_parser: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> ChatFormat:
    """Loads a hub model or a folder. The options mean what the flags of the same names do."""
    settings = FormatSettings(
        model=fspath(model),
        chat_template=None if chat_template is None else fspath(chat_template),
        reasoning_parser=reasoning_parser,
        tool_call_parser=tool_call_parser,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    return ChatFormat(ModelFormat(settings))
