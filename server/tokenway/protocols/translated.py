"""What Messages and Responses share: they also take the fields of chat completions."""

from collections.abc import Mapping
from typing import Any

from pydantic import PrivateAttr

from tokenway.core.adjustments import Adjustments
from tokenway.protocols.thinking import ThinkingBody
from tokenway.protocols.token_fields import TokenFields
from tokenway.protocols.vllm_fields import VllmFields


class TranslatedBody(TokenFields, VllmFields, ThinkingBody):
    unsupported = {**ThinkingBody.unsupported, "n": (0, 1), "prompt_logprobs": (), "echo": (False,)}
    advice = {
        **ThinkingBody.advice,
        "n": "A reply here has one choice. Repeat the request, or use /v1/chat/completions.",
        "prompt_logprobs": "A reply here has no place for them. Use /v1/chat/completions.",
        "echo": "A reply here has only the new text. Use /v1/chat/completions.",
    }

    _overruled: list[str] = PrivateAttr()
    """Other protocols' fields that differ from this one's own."""

    def note_left_out(self, raw: Mapping[str, Any], adjustments: Adjustments) -> None:
        super().note_left_out(raw, adjustments)
        for field in self._overruled:
            adjustments.add(field, f"`{field}` differs from this protocol's own field for it.")

    def generation_fields(self, max_tokens: int | None, adjustments: Adjustments) -> dict[str, Any]:
        """The arguments for `Task` that say how to sample."""
        fields = self.task_fields(max_tokens=max_tokens, **self.logprob_sampling(adjustments))
        return self.with_vllm_fields(fields, adjustments)
