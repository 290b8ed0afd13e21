"""Files that people write by hand."""

from pathlib import Path

from tokenway.core.errors import SetupError


def read_text(path: Path) -> str:
    """Raises `OSError` too. UTF-16 without its mark decodes as UTF-8, but is full of NULs."""
    try:
        if "\0" not in (text := path.read_text(encoding="utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise SetupError(f"{path} is not UTF-8 text. Save it as UTF-8.")
