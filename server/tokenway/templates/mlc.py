"""MLC-LLM's `conv_template`, which is also the way to write a FastChat-style template.

{"system_message": "A chat.", "roles": {"user": "USER", "assistant": "ASSISTANT"},
 "seps": [" ", "</s>"], "role_content_sep": ": ", "role_empty_sep": ":"}
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from tokenway.core.conversation import Conversation, Message
from tokenway.core.errors import InvalidRequest, SetupError
from tokenway.templates.base import Template
from tokenway.templates.history import fold_late_instructions, sort_results
from tokenway.templates.sandbox import escape_non_ascii
from tokenway.tokens.files import ModelFiles
from tokenway.tokens.marks import GUARD

CONFIG_NAME = "mlc-chat-config.json"
_FUNCTIONS = "{function_string}"
_THROUGH_THOUGHT = re.compile(f".*<{GUARD}?/think>\n*", re.DOTALL)


class ConvTemplate(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    name: str | None = None
    system_template: str = "{system_message}"
    system_message: str = ""
    system_prefix_token_ids: list[NonNegativeInt] | None = None
    add_role_after_system_message: bool = True
    roles: dict[str, str]
    role_templates: dict[str, str] = {}
    messages: list[tuple[str, str | None]] = []
    seps: list[str] = Field(min_length=1, max_length=2)
    role_content_sep: str = ""
    role_empty_sep: str = ""
    stop_str: list[str] = []
    stop_token_ids: list[NonNegativeInt] = []
    strip_reasoning_in_history: bool = False
    function_string: str = ""
    use_function_calling: bool = False

    @field_validator("roles")
    @classmethod
    def _both_speak(cls, roles: dict[str, str]) -> dict[str, str]:
        if not {"user", "assistant"} <= roles.keys():
            raise ValueError("it needs a prefix for both `user` and `assistant`")
        return roles


class MlcTemplate(Template):
    keeps_text = True

    def __init__(self, files: ModelFiles, config: ConvTemplate) -> None:
        super().__init__(files)
        self._config = config
        self.prefix_ids = config.system_prefix_token_ids or ()
        self.stop_ids = config.stop_token_ids
        self.stop_strings = [stop for stop in config.stop_str if stop]
        self.source = config.model_dump_json()

    @classmethod
    def from_file(cls, files: ModelFiles, path: Path) -> Self:
        """Takes a whole mlc-chat-config.json, or the bare object."""
        try:
            data: Any = json.loads(path.read_bytes())
        except ValueError as error:
            raise SetupError(f"{path} is not valid JSON: {error}") from None
        if isinstance(data, dict):
            data = data.get("conv_template", data)
        if not isinstance(data, dict):
            raise SetupError(f"{path}: conv_template must be an object, not a name or a list.")
        try:
            config = ConvTemplate.model_validate_json(json.dumps(data))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise SetupError(f"{path}: {'; '.join(faults)}") from None
        if unknown := {role for role, _ in config.messages} - config.roles.keys():
            raise SetupError(f"{path}: messages: {min(unknown)!r} is not among the roles")
        return cls(files, config)

    def moves_instructions(self, conversation: Conversation) -> bool:
        return any(message.is_instruction for message in conversation.messages[1:])

    def render(self, conversation: Conversation) -> str:
        if conversation.is_verbatim and self.moves_instructions(conversation):
            raise InvalidRequest("This template takes a system message only first.", "messages")
        config = self._config
        messages = fold_late_instructions(sort_results(conversation.messages))
        system = messages.pop(0).text("") if messages[0].is_instruction else config.system_message
        opening = config.system_template.replace("{system_message}", _literal(system))
        turns = [(role, None if text is None else [text]) for role, text in config.messages]
        turns += self._turns(messages)
        if conversation.add_generation_prompt:
            turns.append(("assistant", None))

        pieces = [opening]
        for index, (role, parts) in enumerate(turns):
            if parts is None:
                pieces.append(config.roles[role] + config.role_empty_sep)
                continue
            if index or config.add_role_after_system_message or not opening:
                pieces.append(config.roles[role] + config.role_content_sep)
            placeholder = f"{{{role}_message}}"
            wrapper = config.role_templates.get(role, placeholder)
            pieces += [wrapper.replace(placeholder, _literal(part)) for part in parts]
            pieces.append(config.seps[-1 if role == "assistant" else 0])
        before, found, after = "".join(pieces).rpartition(_FUNCTIONS)
        functions = self._function_string(conversation) if found else ""
        return before.replace(_FUNCTIONS, "") + functions + after

    def _turns(self, messages: Sequence[Message]) -> list[tuple[str, list[str] | None]]:
        last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=-1)
        turns: list[tuple[str, list[str] | None]] = []
        for index, message in enumerate(messages):
            if message.role not in self._config.roles:
                raise InvalidRequest(f"The template has no role {message.role!r}.", "messages")
            if message.calls:
                raise InvalidRequest("An MLC template cannot show past tool calls.", "messages")
            parts = [part for part in message.parts if isinstance(part, str)]
            is_past_answer = message.role == "assistant" and index < last_user
            if is_past_answer and self._config.strip_reasoning_in_history:
                parts = [_after_thought(part) for part in parts]
            turns.append((message.role, parts or [""]))
        return turns

    def _function_string(self, conversation: Conversation) -> str:
        functions = [
            {
                "description": tool.definition.get("description"),
                "name": tool.name,
                "parameters": tool.parameters or {},
            }
            for tool in conversation.callable_tools
        ]
        if not functions:
            return "" if conversation.tools else self._config.function_string
        if conversation.forced_tool:
            return json.dumps(functions[0], ensure_ascii=False, separators=(",", ":"))
        return escape_non_ascii(json.dumps(functions, ensure_ascii=False))


def _after_thought(text: str) -> str:
    thought = _THROUGH_THOUGHT.match(text)
    return text[thought.end() :] if thought else text


def _literal(text: str) -> str:
    """A placeholder that a user typed is not the template's."""
    return text.replace(_FUNCTIONS, f"{{{GUARD}{_FUNCTIONS[1:]}")
