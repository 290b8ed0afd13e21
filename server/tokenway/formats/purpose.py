"""What a model is for, by the rules with which vLLM tells."""

from typing import Literal, get_args

from tokenway.config.settings import EngineSettings, FormatSettings
from tokenway.tokens.files import ModelFiles

Purpose = Literal["generate", "embed", "rank"]
PURPOSES: tuple[Purpose, ...] = get_args(Purpose)
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "ChatModel", "LMHeadModel")
_ENCODERS = ("ForMaskedLM", "ForTextEncoding", "EmbeddingModel", "BertModel", "RobertaModel")


def purpose_of(files: ModelFiles, settings: FormatSettings) -> Purpose:
    architecture = str(next(iter(files.config.get("architectures") or ()), ""))
    if settings.runner == "generate":
        return "generate"
    if settings.convert == "embed":
        return "embed"
    if settings.convert == "classify" or _is_classifier(architecture, settings):
        return "rank"
    if settings.runner == "pooling" or "Pooling" in files.sentence_modules:
        return "embed"
    # Some chat models with code of their own are called just `...Model`.
    is_bare = architecture.endswith("Model") and not files.templates
    is_encoder = is_bare or architecture.endswith(_ENCODERS)
    return "embed" if is_encoder and not architecture.endswith(_GENERATORS) else "generate"


def _is_classifier(architecture: str, settings: FormatSettings) -> bool:
    """vLLM's `--hf-overrides` is how Qwen's rerankers are made one."""
    overrides: list[str] = settings.engine_args if isinstance(settings, EngineSettings) else []
    return any("ForSequenceClassification" in text for text in (architecture, *overrides))
