"""Logs on standard error: JSON with one object a line, or text for a terminal."""

import json
import logging
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def _details(record: logging.LogRecord) -> dict[str, Any]:
    """Further fields go in `extra={"fields": {...}}`."""
    details = dict(getattr(record, "fields", {}))
    if current := request_id.get():
        details["request_id"] = current
    if record.exc_info and record.exc_info[0]:
        # An exception's own message may quote a prompt, so it is left out.
        details["exception"] = record.exc_info[0].__name__
        details["traceback"] = "".join(traceback.format_tb(record.exc_info[2]))
    return details


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return json.dumps(entry | _details(record))


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        details = _details(record)
        frames = str(details.pop("traceback", "")).rstrip()
        words = [self.formatTime(record, "%H:%M:%S"), f"{record.levelname:<7}", record.getMessage()]
        for name, value in details.items():
            text = str(value)
            words.append(f"{name}={text!r}" if " " in text else f"{name}={text}")
        # A name from a replica or a request must not start a line, or steer the terminal.
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(words))
        return f"{line}\n{frames}" if frames else line


def configure(level: str, style: str = "auto") -> None:
    is_text = style == "text" or (style == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter() if is_text else JsonFormatter())
    # Libraries stay at warning: at lower levels some of them log URLs and bodies.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tokenway").setLevel(level.upper())
