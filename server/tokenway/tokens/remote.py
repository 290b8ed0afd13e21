"""Models that are in object storage, behind another's name, or refused to us."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenway.core.location import is_in_bucket

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.model.v*", "*.py", "*.tiktoken", "*.txt"]


@contextmanager
def within_reach(name: str) -> Iterator[str]:
    """For a model in object storage, a folder with all but its weights. Otherwise the name."""
    if not is_in_bucket(name):
        yield name
        return
    with TemporaryDirectory(prefix="tokenway-model-") as folder:
        try:  # vLLM's own reader, so the same credentials and variables work.
            from runai_model_streamer import pull_files

            pull_files(name.rstrip("/") + "/", folder, _SMALL_FILES)
        except ImportError as error:
            raise OSError(
                f"{error}. Object storage is read as vLLM reads it, so install `vllm[runai]` or "
                "`runai-model-streamer[s3,gcs,azure]`. With --upstream, you can instead name a "
                f"folder or a hub model with the same files, and give --upstream-model {name}."
            ) from None
        except Exception as error:  # Each provider's client has errors of its own.
            raise OSError(f"{name} cannot be read: {error}") from None
        if not any(Path(folder).iterdir()):
            raise OSError(f"{name} holds no model's files.")
        yield folder


def verifier_of(config: dict[str, Any]) -> str | None:
    """The model that a speculator drafts for. vLLM serves that one under the speculator's name."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if (speculator := config.get("speculators_config")) is None:
        return None
    try:
        validate_repo_id(name := speculator["verifier"]["name_or_path"])
        if not Path(name).exists():  # A repository must not point at this host's files.
            return str(name)
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(
        "it is a speculator whose verifier is not a hub model. Name the verifier as MODEL, and "
        "the speculator in --speculative-config."
    )


def is_refusal(error: BaseException | None) -> bool:
    """Whether the hub has denied access, as for a gated model once a token has expired."""
    while error:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            return True
        error = error.__cause__ or error.__context__
    return False


def cached_folder(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if Path(model).is_dir():
        return None
    config = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def has_cached_weights(model: str, revision: str | None) -> bool:
    """Whatever has fetched them has also fetched the configuration that there is."""
    files = folder.iterdir() if (folder := cached_folder(model, revision)) else ()
    return any(file.suffix in (".safetensors", ".bin") for file in files)
