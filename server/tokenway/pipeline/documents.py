"""Puts the text of each file in its place, or a note if it has none."""

import base64
import json
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from cachetools import LRUCache

from tokenway.config.limits import Limits
from tokenway.core import notes
from tokenway.core.adjustments import Adjustments
from tokenway.core.conversation import Conversation, Document, Part
from tokenway.tokens.marks import SURROGATE

_PDF_PROGRAM = Path(__file__).with_name("pdf_text.py")
_CACHED_CHARACTERS = 1 << 25
_WAIT_PER_CPU_SECOND = 6
"""The limit is on processor time, so that a busy machine gives the same text as an idle one."""


class _PdfText(NamedTuple):
    text: str
    is_whole: bool


class DocumentReader:
    """Remembers each PDF's text, as a conversation sends its files again at every turn."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._texts: LRUCache[bytes, _PdfText] = LRUCache(
            _CACHED_CHARACTERS + limits.max_pdf_characters, lambda pdf: 200 + len(pdf.text)
        )
        self._lock = threading.Lock()

    def inline(self, conversation: Conversation, adjustments: Adjustments) -> Conversation:
        """Waits for another process if a PDF is new. Newer ones are read first."""
        unread = self._limits.max_new_pdfs

        def text_of(part: Part) -> Part:
            nonlocal unread
            if not isinstance(part, Document):
                return part
            key = blake2b(part.url.encode(), digest_size=16).digest()
            with self._lock:
                pdf = self._texts.get(key)
            if pdf is None:
                data = decode_data_url(part.url)
                if data is None or b"%PDF-" not in data[:1024]:
                    return _plain_text(data, part, adjustments)
            adjustments.add("messages", "This model can be given only the text of a PDF.")
            if pdf is None:
                if (unread := unread - 1) < 0:
                    return notes.left_out("a PDF", part.name, "There are too many to read at once.")
                pdf = _read_pdf(data or b"", self._limits)
                with self._lock:
                    self._texts[key] = pdf
            return _pdf_text(pdf, part.name)

        messages = [
            replace(message, parts=tuple(map(text_of, message.parts)))
            for message in reversed(conversation.messages)
        ]
        return replace(conversation, messages=tuple(reversed(messages)))


def decode_data_url(url: str) -> bytes | None:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(payload)
    with suppress(ValueError):
        return base64.b64decode(payload.encode().translate(None, b" \t\r\n"), validate=True)
    return None


def _plain_text(data: bytes | None, document: Document, adjustments: Adjustments) -> str:
    if data is not None:
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return notes.document(text, document.name)
        # Such as a spreadsheet's export in a code page, or a log that was cut inside a character.
        is_text = document.url[:10].lower() == "data:text/"
        if is_text and "\0" not in (text := data.decode(encoding, "replace")):
            adjustments.add("messages", "A text file has bytes that are not UTF-8.")
            return notes.document(text, document.name)
    adjustments.add("messages", "A file is neither text nor a PDF, or is not valid base64.")
    return notes.left_out("a file", document.name, "It is neither text nor a PDF.")


def _pdf_text(pdf: _PdfText, name: str | None) -> str:
    if not pdf.text:
        return notes.left_out("a PDF", name, "No text could be read from it.")
    rest = notes.left_out("the rest of the PDF", None, "It is too long, or damaged.")
    return notes.document(pdf.text if pdf.is_whole else f"{pdf.text}\n{rest}", name)


def _read_pdf(data: bytes, limits: Limits) -> _PdfText:
    arguments = map(str, (limits.max_pdf_characters, limits.max_pdf_seconds))
    try:
        ended = subprocess.run(
            [sys.executable, "-P", _PDF_PROGRAM, *arguments],
            input=data,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=_WAIT_PER_CPU_SECOND * limits.max_pdf_seconds,
            start_new_session=True,  # Ctrl-C drains the server, and must not cut a text short.
            check=False,
        )
        output, is_whole = ended.stdout, not ended.returncode
    except subprocess.TimeoutExpired as late:
        output, is_whole = late.stdout or b"", False
    pages = (json.loads(line).strip() for line in output.split(b"\n")[:-1])
    # A PDF's fonts can map to anything, and the guard's marks are lone surrogates.
    return _PdfText(SURROGATE.sub("\ufffd", "\n\n".join(filter(None, pages))), is_whole)
