"""Formats on a vocabulary of single bytes. They load at once, as no tokenizer has to be read."""

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from tokenway.config.settings import FormatSettings
from tokenway.formats.model_format import ModelFormat
from tokenway.offline import ChatFormat
from tokenway.tokens.files import ModelFiles
from tokenway.tokens.vocabulary import Vocabulary


def byte_model(controls, template=None, *, bos=None, stops=("</s>",), config=None, **options):
    """`controls` are words, or a mapping of each to whether it is special. Options are flags."""
    flags = dict.fromkeys(controls.split(), True) if isinstance(controls, str) else controls
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    flags = dict.fromkeys(filter(None, (bos, *stops)), True) | flags
    tokenizer.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in flags.items()])
    files = ModelFiles(
        name="bytes",
        vocabulary=Vocabulary(tokenizer),
        config=config or {},
        generation_config={"eos_token_id": list(map(tokenizer.token_to_id, stops))},
        tokenizer_class="",
        special_tokens={"eos_token": stops[0]} | ({"bos_token": bos} if bos else {}),
        asks_for_bos=False,
        templates={"default": template} if template else {},
        response_template=options.pop("response_template", None),
    )
    return ModelFormat(FormatSettings(model=files.name, **options), files)


def render(model, *messages, strict=False, **fields):
    return ChatFormat(model, strict=strict).render({"messages": list(messages), **fields})
