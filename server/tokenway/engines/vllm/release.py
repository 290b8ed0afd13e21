"""Which release of vLLM is installed, and what to say where it lacks something that we use."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from tokenway.core.errors import SetupError

TESTED_RELEASE = "0.36.0"
IN_PROCESS = ("The engine in this process", "Run `vllm serve`, and give its address to --upstream")
WORKERS = ("--workers", "Leave it out, or run `vllm serve` and give its address to --upstream")
"""For `relying_on_vllm`."""


def installed() -> str:
    return version("vllm").partition("+")[0]


def is_tested() -> bool:
    return installed() == TESTED_RELEASE


@contextmanager
def relying_on_vllm(feature: str, instead: str) -> Iterator[None]:
    """On another release, these errors mean that a name or a signature has changed."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if is_tested():
            raise
        raise SetupError(
            f"{feature} does not work with vLLM {installed()}: {error}. {instead}. "
            f"It works with vLLM {TESTED_RELEASE}."
        ) from None
