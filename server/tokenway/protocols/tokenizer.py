"""Replies that need no engine: rendered prompts and the tokenizer, in vLLM's shapes."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Json
from tokenway.formats.model_format import ModelFormat
from tokenway.pipeline.checks import check_ids, check_limit
from tokenway.pipeline.pooling_inputs import frame_of
from tokenway.pipeline.prompts import Prompt
from tokenway.pipeline.task import RawPrompts, Task
from tokenway.protocols.chat.request import ChatBody
from tokenway.protocols.fields import Body, Items, TokenId
from tokenway.protocols.long_json import LargeItems, as_array
from tokenway.tokens.encoder import Ids
from tokenway.tokens.vocabulary import Vocabulary

_NOT_TEXT = b"\xff"


class TokenizeBody(Body):
    """Takes `prompt`, or else the fields of a chat request."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody):
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Items[TokenId]
    return_pieces: bool = False
    """Adds what each distinct id stands for, and where ordinary tokens spell a control token."""


def to_task(body: TokenizeBody, model_format: ModelFormat, adjustments: Adjustments) -> Task:
    return Task(RawPrompts([body.prompt], body.add_special_tokens))


def encoded(model_format: ModelFormat, body: TokenizeBody) -> Ids:
    if model_format.purpose == "generate" or not body.add_special_tokens:
        return model_format.encode_raw(body.prompt, add_bos=body.add_special_tokens)
    frame = frame_of(model_format.vocabulary.tokenizer, is_pair=False)
    return frame.before + model_format.encoder.encode(body.prompt) + frame.after


def encoding_of(model_format: ModelFormat, *, add_special_tokens: bool) -> object:
    """Equal for models for which `encoded` gives the same ids."""
    if not add_special_tokens:
        return model_format.vocabulary
    return (
        model_format.vocabulary,
        model_format.bos.value if model_format.purpose == "generate" else "framed",
    )


def rendered(model_format: ModelFormat, prompt: Prompt) -> Json:
    text = (
        model_format.vocabulary.decode_text(prompt.ids)
        if prompt.text is None
        else model_format.spell(prompt.text, prompt.ids)
    )
    reply = {
        "token_ids": as_array(prompt.ids),
        "prompt": text,
        "truncated_tokens": prompt.truncated_tokens,
    }
    if prompt.origin:
        reply |= {
            "replayed_tokens": prompt.replayed_tokens,
            "replayed_spans": prompt.replayed_spans,
            "replay_diverged_at": prompt.diverged_at,
        }
    return reply


def all_rendered(model_format: ModelFormat, prompts: Sequence[Prompt], limits: Limits) -> Json:
    size = sum(
        model_format.vocabulary.decoded_size(p.ids) for p in prompts if p.conversation is None
    )
    check_limit(size, limits, "max_reply_bytes", "prompt")
    if len(prompts) == 1:
        return rendered(model_format, prompts[0])
    return {
        "object": "list",
        "data": LargeItems(rendered(model_format, prompt) for prompt in prompts),
    }


def tokenized(
    model_format: ModelFormat, ids: Ids, context_length: int | None, with_strings: bool
) -> Json:
    strings = as_array(ids, model_format.vocabulary.tokenizer.id_to_token) if with_strings else None
    return {
        "count": len(ids),
        "max_model_len": context_length,
        "tokens": as_array(ids),
        "token_strs": strings,
    }


def detokenized(model_format: ModelFormat, body: DetokenizeBody, limits: Limits) -> Json:
    check_ids(body.tokens, model_format, "tokens")
    check_limit(
        model_format.vocabulary.decoded_size(body.tokens), limits, "max_body_bytes", "tokens"
    )
    reply: Json = {"prompt": model_format.vocabulary.decode_text(body.tokens)}
    return reply | _described(model_format.vocabulary, body.tokens) if body.return_pieces else reply


def tokenizer_info(model_format: ModelFormat, context_length: int | None) -> Json:
    files, template = model_format.files, model_format.template.value
    return {
        "tokenizer_class": files.tokenizer_class,
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **files.special_tokens,
        "add_bos_token": model_format.bos.value is not None,
        "model_max_length": context_length,
        "chat_template": template.source
        if model_format.template.name.startswith("jinja")
        else files.templates.get("default"),
    }


def _described(vocabulary: Vocabulary, ids: Sequence[int]) -> Json:
    """What the ids stand for, for a client that shows them one by one."""
    data = {id: vocabulary.bytes_of(id) for id in sorted({*ids})}

    def piece(id: int) -> Json:
        fields: Json = {"id": id, "control": id in vocabulary.control_ids}
        try:
            return fields | {"text": data[id].decode()}
        except UnicodeDecodeError:
            return fields | {"bytes": list(data[id])}

    return {
        "pieces": as_array(list(data), piece),
        "typed_markers": _typed_markers(vocabulary, ids, data),
    }


def _typed_markers(
    vocabulary: Vocabulary, ids: Sequence[int], data: Mapping[int, bytes]
) -> Iterator[tuple[int, int]]:
    """Each run of ordinary tokens that spells a control token, as a start and an end."""
    plain = {id: _NOT_TEXT if id in vocabulary.control_ids else own for id, own in data.items()}
    joined = bytearray()
    for id in ids:
        joined += plain[id]
    ends = array("Q", accumulate(len(plain[id]) for id in ids))
    text, characters, offset = joined.decode(errors="surrogateescape"), 0, 0
    for found in vocabulary.control_pattern.finditer(text) if vocabulary.controls else ():
        start = offset + len(text[characters : found.start()].encode(errors="surrogateescape"))
        characters, offset = found.end(), start + len(found[0].encode())
        yield bisect_right(ends, start), bisect_left(ends, offset) + 1
