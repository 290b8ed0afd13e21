"""Expands a prompt's image placeholders, with the model's own processor.

A processor takes text, and would make tokens of the control strings that a user typed. So where
ids cannot be had back from their text, a stand-in token goes through the processor in their place.
"""

from collections.abc import Generator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from transformers import AddedToken, AutoProcessor

from tokenway.config.settings import PipelineSettings
from tokenway.core.conversation import Json
from tokenway.core.errors import ContextOverflow, InvalidRequest
from tokenway.engines.base import EngineRequest
from tokenway.engines.pictures import open_picture
from tokenway.tokens.encoder import Ids, to_ids
from tokenway.tokens.vocabulary import Vocabulary

_STAND_IN = "<|tokenway-text|>"


class Expanded(NamedTuple):
    ids: Ids
    inputs: Json
    """The network's further arguments for these ids: pixels, masks and token types."""


class Processor:
    def __init__(self, settings: PipelineSettings, vocabulary: Vocabulary, options: Json) -> None:
        self._vocabulary = vocabulary
        self._options = options
        self._processor = AutoProcessor.from_pretrained(
            settings.model, revision=settings.revision, trust_remote_code=settings.trust_remote_code
        )
        if not hasattr(self._processor, "image_processor"):
            raise ValueError("the model has no image processor")
        self._tokenizer = self._processor.tokenizer
        self._tokenizer.add_tokens([AddedToken(_STAND_IN, special=True, normalized=False)])
        self._stand_in: int = self._tokenizer.convert_tokens_to_ids(_STAND_IN)

    def expand(
        self, request: EngineRequest, context: int | None
    ) -> Generator[None, None, Expanded]:
        """Yields between images, so that other requests get their turn."""
        if context and len(request.images) > 1:
            yield from self._refuse_overflow(request, context)
        text, set_aside = self._as_text(request.prompt)
        inputs = self._process(text, [open_picture(image) for image in request.images])
        processed: list[int] = inputs.pop("input_ids")[0].tolist()
        runs = iter(set_aside)
        ids, places = to_ids(), []
        for place, id in enumerate(processed):
            run = next(runs) if id == self._stand_in else [id]
            ids.extend(run)
            places += [place] * len(run)
        if context and len(ids) >= context:
            raise ContextOverflow(context, len(ids))
        for name, value in inputs.items():
            is_per_token = getattr(value, "shape", ())[:2] == (1, len(processed))
            if is_per_token and "pixel" not in name:
                inputs[name] = value[:, places]
        return Expanded(ids, inputs)

    def _refuse_overflow(self, request: EngineRequest, context: int) -> Generator[None, None, None]:
        """One image at a time: small files can become gigabytes of tiles that could never fit."""
        if not (placeholder := getattr(self._processor, "image_token", None)):
            return
        tokens = 0
        for image in request.images:
            tokens += self._process(str(placeholder), [open_picture(image)])["input_ids"].shape[1]
            if tokens >= context:
                raise ContextOverflow(context, tokens, exact=False)
            yield

    def _as_text(self, ids: Sequence[int]) -> tuple[str, list[list[int]]]:
        """The text, and the ids for which each stand-in in it stands."""
        pieces, set_aside = [], []
        for is_control, group in groupby(ids, self._vocabulary.control_ids.__contains__):
            run = list(group)
            text = self._vocabulary.decode(run)
            if not is_control and self._tokenizer.encode(text, add_special_tokens=False) != run:
                text = _STAND_IN
                set_aside.append(run)
            pieces.append(text)
        return "".join(pieces), set_aside

    def _process(self, text: str, pictures: list[Any]) -> Json:
        options = {**self._options, "add_special_tokens": False, "return_tensors": "pt"}
        try:
            return dict(self._processor(text=[text], images=[pictures], **options))
        except ValueError as error:
            raise InvalidRequest(f"The image processor refused: {error}", "messages") from None
