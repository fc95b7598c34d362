"""Log records, as text or JSON, that carry the run, task and episode that they come from."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

from ..errors import redact_secrets

_log_fields: ContextVar[tuple[tuple[str, str | int], ...]] = ContextVar("log_fields", default=())


def bind_log_fields(**fields: str | int) -> None:
    """Add `fields` to every later record of this asyncio task, and of the tasks that it creates."""
    _log_fields.set((*_log_fields.get(), *fields.items()))


def configure_logging(log_format: Literal["text", "json"]) -> None:
    """Log to standard error. `json` replaces any handler that the command has installed; `text` keeps it."""
    is_json = log_format == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if is_json else TextFormatter())
    logging.basicConfig(handlers=[handler], force=is_json)
    logging.captureWarnings(is_json)


class TextFormatter(logging.Formatter):
    """Formats a record as its time, level, bound fields and message."""

    def format(self, record: logging.LogRecord) -> str:
        bound = dict(_log_fields.get())
        fields = " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in bound.items())
        prefix = f"{self.formatTime(record)} {record.levelname} {f'[{fields}] ' if fields else ''}"
        # Continuation lines are indented, so that a line of a tool's error cannot be mistaken for a record.
        return "\n    ".join(redact_secrets(prefix + super().format(record)).splitlines())


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            **dict(_log_fields.get()),
            "message": redact_secrets(record.getMessage()),
        }
        if record.exc_info:
            entry["traceback"] = redact_secrets(self.formatException(record.exc_info))
        return json.dumps(entry)
