"""Model folders for every format, which need nothing but SmolLM2's tokenizer from the hub.

Each family is that real tokenizer with the family's control tokens added. The makers' own
tokenizers and templates are used by tests/golden and tests/vllm, from ../shared.
"""

import atexit
import json
import shutil
import tarfile
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, pre_tokenizers, processors

from tests.support.exports import kept_export
from tokenway.config.settings import FormatSettings
from tokenway.formats.model_format import ModelFormat
from tokenway.offline import ChatFormat
from tokenway.tokens.files import read_model_files

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
BASE = "distilbert/distilgpt2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
TEMPLATES = Path(__file__).parent / "templates"


class Family(NamedTuple):
    bos: str | None
    eos: str
    special: str = ""
    plain: str = ""
    template: str | None = None
    model_type: str = "llama"
    tokenizer_adds_bos: bool = False


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


_DEEPSEEK = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>")
_DEEPSEEK_PLAIN = "<think> </think> <｜User｜> <｜Assistant｜>"
_R1_CALLS = " ".join(
    f"<｜tool▁{name}｜>"
    for name in "calls▁begin calls▁end call▁begin call▁end sep output▁begin output▁end".split()
)
_QWEN_PLAIN = "<think> </think> <tool_call> </tool_call>"
FAMILIES = {
    "qwen": Family(None, "<|im_end|>", plain=_QWEN_PLAIN, template=template("chatml")),
    "coder": Family(
        None,
        "<|im_end|>",
        plain=_QWEN_PLAIN,
        template="{%- set xml_calls = true %}" + template("chatml"),
    ),
    "r1": Family(*_DEEPSEEK, plain=f"{_DEEPSEEK_PLAIN} {_R1_CALLS}", template=template("r1")),
    "v32": Family(*_DEEPSEEK, plain=f"{_DEEPSEEK_PLAIN} ｜DSML｜", model_type="deepseek_v32"),
    "v4": Family(*_DEEPSEEK, plain=f"{_DEEPSEEK_PLAIN} ｜DSML｜", model_type="deepseek_v4"),
    "harmony": Family(
        "<|startoftext|>",
        "<|return|>",
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
    ),
    "llama": Family(
        "<|begin_of_text|>",
        "<|eot_id|>",
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        template=template("llama"),
        tokenizer_adds_bos=True,
    ),
    "mistral": Family(
        "<s>",
        "</s>",
        "[INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
        "[TOOL_RESULTS] [/TOOL_RESULTS]",
        template=template("mistral"),
        tokenizer_adds_bos=True,
    ),
}


@cache
def scratch():
    path = Path(tempfile.mkdtemp(prefix="tokenway-tests-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


@cache
def _base_tokenizer():
    source = json.loads(Path(hf_hub_download(SMOL, "tokenizer.json")).read_bytes())
    pieces = source["model"]["vocab"]
    for byte in sorted(pre_tokenizers.ByteLevel.alphabet()):  # SmolLM2 lacks a few.
        pieces.setdefault(byte, len(pieces))
    return json.dumps(source)


def write_family(path, family):
    tokenizer = Tokenizer.from_str(_base_tokenizer())
    tokenizer.add_special_tokens([*filter(None, family[:2]), *family.special.split()])
    tokenizer.add_tokens(family.plain.split())
    if family.tokenizer_adds_bos:
        bos = (family.bos, tokenizer.token_to_id(family.bos))
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", None, [bos])
    path.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(path / "tokenizer.json"), pretty=False)
    files = {
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": family.bos,
            "eos_token": family.eos,
        },
        "config": {"model_type": family.model_type, "max_position_embeddings": 32768},
        "generation_config": {"eos_token_id": [0], "temperature": 0.6, "top_p": 0.95},
    }
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    if family.template:
        (path / "chat_template.jinja").write_text(family.template, encoding="utf-8")
    return path


def write_tokenizer(files):
    path = Path(tempfile.mkdtemp(dir=scratch()))
    files.vocabulary.tokenizer.save(str(path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **files.special_tokens}
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return str(path)


@cache
def folder(name):
    """A family's folder, a maker's from ../shared, or else the name as it is."""
    if isinstance(name, ModelFormat):
        return write_tokenizer(name.files)
    if name in FAMILIES:
        return str(write_family(scratch() / name, FAMILIES[name]))
    if name in (SMOL, SMOL3, SMOL_VLM, GRANITE, BASE, EMBEDDER, RANKER) or Path(name).is_absolute():
        return name
    with tarfile.open(SHARED / "models" / f"{name}.tar.xz") as archive:
        archive.extractall(scratch(), filter="data")
    return str(scratch() / name)


@cache
def files(name):
    if isinstance(name, ModelFormat):
        return name.files
    if not Path(folder(name)).is_relative_to(scratch()):
        return read_model_files(folder(name))
    with patch("tokenway.tokens.files.run_export", kept_export):
        return read_model_files(folder(name))


@cache
def model(name, **options):
    """Here and throughout the tests, a loaded format can stand for its name."""
    if isinstance(name, ModelFormat) and not options:
        return name
    return ModelFormat(FormatSettings(model=folder(name), **options), files(name))


def chat_format(name, strict=False, **options):
    return ChatFormat(model(name, **options), strict=strict)


def encode(name, text):
    """The reference encoding, in which control strings are tokens."""
    return files(name).vocabulary.tokenizer.encode(text, add_special_tokens=False).ids


def spell_out(name, text):
    """The text in ordinary tokens only."""
    return model(name).encoder.plain.encode([text])[0].tolist()
