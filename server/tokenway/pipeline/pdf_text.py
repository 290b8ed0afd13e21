"""A program that prints the text of the PDF on its input, as JSON.

A PDF is a program of sorts, and a few kilobytes can take any amount of time and memory to read. So
this runs in a process of its own, under limits. It imports nothing of tokenway, to start quickly.
"""

import io
import json
import logging
import resource
import sys
from contextlib import suppress

_MOST_MEMORY = 1 << 30


def main(most_characters: int, seconds: int) -> None:
    """Prints a line for each page, so that what was read survives the end of the process.

    It is null for a page that has pictures and no text.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    logging.disable()
    import pypdf

    for page in pypdf.PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages:
        text = page.extract_text().strip()
        is_scan = not text and len(page.images) > 0
        print(json.dumps(None if is_scan else text[: max(0, most_characters)]), flush=True)
        if (most_characters := most_characters - len(text) - 1) < -1:
            sys.exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
