"""What a base model, an embedder or a reranker has in place of a chat template."""

from tokenway.core.conversation import Conversation
from tokenway.core.errors import InvalidRequest
from tokenway.templates.base import Template


class MissingTemplate(Template):
    keeps_text = True
    reasoning_parser = "none"
    tool_call_parser = "none"

    def render(self, conversation: Conversation) -> str:
        raise InvalidRequest(
            "This model has no chat template, so it cannot take messages. Use /v1/completions, "
            "or give it a template with --chat-template (`chat_template` in the config file).",
            "model",
        )
