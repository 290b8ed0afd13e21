"""What would become of a request, and why, without running it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from tokenway.config.limits import Limits
from tokenway.core.conversation import Json
from tokenway.core.errors import ContextOverflow, Unavailable
from tokenway.gateway.prepare import Prepared
from tokenway.grammars.schema import KEYWORDS
from tokenway.pipeline.checks import check_limit
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import Task
from tokenway.protocols.tokenizer import all_rendered


def adjustments_of(request: Prepared) -> Json:
    """Some adjustments, such as a grammar's, are found only as the job is made. It is not run."""
    with suppress(Unavailable):
        request.writer()
    return _adjustments_so_far(request)


def explanation_of(request: Prepared, limits: Limits) -> Json:
    """The rendering, and all that its reader should know. A prompt that is too long stays whole."""
    pipeline, overflow = request.served.pipeline, None
    try:
        prompts = request.prompts()
    except ContextOverflow as error:
        prompts, overflow = request.prompts(must_fit=False), error.message
        check_limit(8 * sum(len(p.ids) for p in prompts), limits, "max_reply_bytes", "prompt")
    return {
        **all_rendered(pipeline.model_format, prompts, limits),
        "images": len(prompts[0].images),
        "overflow": overflow,
        "warnings": list(_warnings(request, prompts)),
        "max_model_len": pipeline.context_length,
        "max_logprobs": pipeline.settings.most_logprobs,
        **(_adjustments_so_far(request) if overflow else adjustments_of(request)),
    }


def _adjustments_so_far(request: Prepared) -> Json:
    causes = request.adjustments.explained()
    return {
        "model": request.served.name,
        "adjustments": [{"field": request.body.own_name(f), "cause": cause} for f, cause in causes],
    }


def _warnings(request: Prepared, prompts: list[Prompt]) -> Iterator[str]:
    """What is no adjustment, since the request or the server asks for it, and may yet surprise."""
    if cut := sum(prompt.truncated_tokens for prompt in prompts):
        amount = "1 token is" if cut == 1 else f"{cut:,} tokens are"
        yield f"{amount} cut from the prompt, {_cause_of_cut(request)}."
    wanted = request.conversation and request.conversation.response_format
    if wanted and KEYWORDS.isdisjoint(wanted.schema or ()):
        yield "No keyword of JSON Schema binds the answer, so it only has to be JSON."


def _cause_of_cut(request: Prepared) -> str:
    task, pipeline = cast(Task, request.task), request.served.pipeline
    if task.most_prompt_tokens is not None and not (
        request.conversation and request.conversation.images
    ):
        return "as `truncate_prompt_tokens` asks"
    is_asked = task.truncation or task.most_prompt_tokens is not None
    return (
        f"so that it and the reply fit the context of {pipeline.context_length:,} tokens. "
        + ("The request" if is_asked else "The server's --truncation")
        + " allows that"
    )
