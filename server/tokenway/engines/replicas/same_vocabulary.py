"""Whether a replica's token ids mean what the gateway's do."""

import logging

from tokenway.engines.replicas.connection import Connection
from tokenway.formats.model_format import ModelFormat
from tokenway.tokens.plain import PROBE

logger = logging.getLogger(__name__)


async def has_vocabulary_of(model: ModelFormat, connection: Connection, name: str) -> bool:
    """True also where it cannot be told, as on a replica without a tokenizer."""

    async def tokenize(text: str) -> list[int] | None:
        body = {"model": name, "prompt": text, "add_special_tokens": False}
        status, reply = await connection.ask("/tokenize", body)
        return reply["tokens"] if status == 200 else None

    # Relatives such as DeepSeek R1 and V3.2 differ only in their added tokens.
    text, controls = "".join(PROBE), "".join(list(model.vocabulary.controls)[:2000])
    if (theirs := await tokenize(text + controls)) is None:
        logger.debug("a replica cannot tokenise, so its vocabulary is unchecked")
        return True
    if theirs == model.encode_raw(text + controls, add_bos=False).tolist():
        return True
    # mistral-common reads control strings as text, even EOS, so there only text can be compared.
    reads_as_text = model.files.special_id("eos_token") not in theirs
    return reads_as_text and await tokenize(text) == model.encode_raw(text, add_bos=False).tolist()
