"""Puts the text of each file in its place, or a note if it has none."""

import codecs
import json
import re
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from tokenway.config.limits import Limits
from tokenway.core.adjustments import Adjustments, document_note, left_out_note
from tokenway.core.conversation import Conversation, Document, Gap, Part
from tokenway.core.data_urls import DataUrl, media_type_of, read_data_url
from tokenway.pipeline.fitting import report_gap
from tokenway.tokens.marks import SURROGATE

_PDF_PROGRAM = Path(__file__).with_name("pdf_text.py")
_CACHED_CHARACTERS = 1 << 25
_WAIT_PER_CPU_SECOND = 6
"""The limit is on processor time, so that a busy machine gives the same text as an idle one."""
_SCAN = left_out_note("a page", None, "It is only a picture.")
_CHARSET = re.compile(r"utf-?\d.*|(windows|cp|iso|euc|koi8|gb|big5|shift|latin|mac)[\w-]*")
"""Python also has codecs that are no character sets, and some of those take quadratic time."""


class _PdfText(NamedTuple):
    text: str
    is_whole: bool
    has_scans: bool
    """Whether some pages are only pictures."""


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
        unread, question = self._limits.max_new_pdfs, conversation.question_index

        def read(document: Document) -> str | Gap:
            nonlocal unread
            key = blake2b(document.url.encode(), digest_size=16).digest()
            with self._lock:
                pdf = self._texts.get(key)
            if pdf is None:
                file = read_data_url(document.url)
                if file is None or b"%PDF-" not in file.data[:1024]:
                    return _plain_text(file, document, adjustments)
                if (unread := unread - 1) < 0:
                    return _gap(
                        document,
                        "a PDF beyond those that one request may have read (--max-new-pdfs)",
                        "Send fewer new PDFs at once.",
                        left_out_note(
                            "a PDF", document.name, "There are too many to read at once."
                        ),
                    )
                pdf = _read_pdf(file.data, self._limits)
                with self._lock:
                    self._texts[key] = pdf
            return _pdf_text(pdf, document, adjustments)

        def text_of(part: Part, index: int) -> Part:
            if not isinstance(part, Document):
                return part
            if isinstance(text := read(part), str):
                return text
            report_gap(text, "messages", adjustments, is_asked=index == question)
            return text.note or ""

        messages = list(conversation.messages)
        for index in reversed(range(len(messages))):
            parts = tuple(text_of(part, index) for part in messages[index].parts)
            messages[index] = replace(messages[index], parts=parts)
        return replace(conversation, messages=tuple(messages))


def _gap(document: Document, what: str, advice: str, note: str) -> Gap:
    subject = "PDF" if media_type_of(document.url) == "application/pdf" else "file"
    return Gap(document.place, subject, f"`{document.place}` holds {what}.", advice, note)


def _plain_text(file: DataUrl | None, document: Document, adjustments: Adjustments) -> str | Gap:
    note = left_out_note("a file", document.name, "It is neither text nor a PDF.")
    if file is None:
        advice = "Send its bytes as base64, bare or in a data: URL."
        return _gap(document, "a file that is not valid base64", advice, note)
    encoding = _encoding(file)
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := file.data.decode(encoding)):
            return document_note(SURROGATE.sub("\ufffd", text), document.name)
    text = SURROGATE.sub("\ufffd", file.data.decode(encoding, "replace"))
    if "\0" in text or not file.media_type.startswith("text/"):
        return _gap(document, "a file that is neither text nor a PDF", "Send its text.", note)
    # A lost accent, or a log that was cut inside a character, leaves the words readable.
    advice = "Send it in UTF-8, or name its encoding, as in data:text/plain;charset=cp1251;base64."
    shown = document_note(text, document.name)
    gap = _gap(document, "a text file with bytes that are not UTF-8", advice, shown)
    if "\ufffd\ufffd" in text:
        return gap
    adjustments.add("messages", gap.cause, is_counted=True)
    return shown


def _encoding(file: DataUrl) -> str:
    if file.data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if file.charset and _CHARSET.fullmatch(file.charset) and file.data[:3] != codecs.BOM_UTF8:
        with suppress(LookupError):
            return codecs.lookup(file.charset).name
    return "utf-8-sig"


def _pdf_text(pdf: _PdfText, document: Document, adjustments: Adjustments) -> str | Gap:
    name, as_images = document.name, "Send its text, or its pages as images to a model that sees."
    if not pdf.text:
        note = left_out_note("a PDF", name, "No text could be read from it.")
        return _gap(document, "a PDF from which no text could be read", as_images, note)
    if not pdf.is_whole:
        rest = left_out_note("the rest of the PDF", None, "It is too long, or damaged.")
        what = "a PDF that is damaged, or over --max-pdf-characters or --max-pdf-seconds"
        shown = document_note(f"{pdf.text}\n{rest}", name)
        return _gap(document, what, "Send the pages that matter, or its text.", shown)
    shown = document_note(pdf.text, name)
    if pdf.has_scans:
        return _gap(document, "a PDF with pages that are only pictures", as_images, shown)
    cause = f"`{document.place}` holds a PDF, of which this model can be given only the text."
    adjustments.add("messages", cause, is_counted=True)
    return shown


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
    pages = list(map(json.loads, output.split(b"\n")[:-1]))
    texts = [_SCAN if page is None else page for page in pages] if any(pages) else []
    # A PDF's fonts can map to anything, and the guard's marks are lone surrogates.
    text = SURROGATE.sub("\ufffd", "\n\n".join(filter(None, texts)))
    return _PdfText(text, is_whole, None in pages)
