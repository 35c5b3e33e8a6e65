"""Log lines as JSON or as text, each with the job and the trace that it belongs to."""

import json
import logging
import math
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime

from opentelemetry import trace

logger = logging.getLogger(__name__)

_REPEAT_SECONDS = 60
_MOST_REMEMBERED = 1000


class Formatter(logging.Formatter):
    """Formats a log record. `fields` returns what is known of the running job."""

    def __init__(self, fields: Callable[[], dict[str, str]], *, as_json: bool) -> None:
        super().__init__()
        self._fields = fields
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields()
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            fields |= {"trace_id": trace.format_trace_id(span.trace_id), "span_id": trace.format_span_id(span.span_id)}
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        exception = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            line = {"time": time, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
            return json.dumps(line | fields | ({"exception": exception} if exception else {}))
        pairs = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{time} {record.levelname} {record.getMessage()}{pairs}" + (f"\n{exception}" if exception else "")


def set_up_logs(log_format: str, level: str) -> None:
    """Set up logging in a process that is no worker."""
    as_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(dict, as_json=as_json))
    # Libraries stay at WARNING, since below it they log addresses and signed requests.
    logging.basicConfig(level=max(logging.getLevelNamesMapping()[level], logging.WARNING), handlers=[handler])
    logging.getLogger("forebay").setLevel(level)


class ThrottledLog:
    def __init__(self) -> None:
        self._said_at: dict[str, float] = {}

    def warn(self, message: str) -> None:
        now = time.monotonic()
        if now - self._said_at.get(message, -math.inf) >= _REPEAT_SECONDS:
            if len(self._said_at) >= _MOST_REMEMBERED:
                self._said_at.clear()
            self._said_at[message] = now
            logger.warning("%s", message)
