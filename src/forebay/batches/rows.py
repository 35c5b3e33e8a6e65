"""From a line of JSON to a request."""

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from forebay.errors import InvalidParameters
from forebay.protocol.requests import Body
from forebay.protocol.routes import CHAT, ROUTE_OF_PATH, ROUTES, Route
from forebay.text_file import has_undecoded_bytes

DEEPEST_NESTING = 100

_SHORT_FORM_FIELDS = ("system", "model", "max_tokens", "temperature", "top_p", "seed", "stop", "response_format")


@dataclass(slots=True)
class Row:
    line: int
    custom_id: str
    route: Route
    body: Body


@dataclass(slots=True)
class BadRow:
    line: int
    custom_id: str
    code: str
    message: str


class _Bad(Exception):
    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


def read_rows(lines: Iterable[tuple[int, str]], default_model: str | None = None) -> Iterator[Row | BadRow]:
    """One row for each line. Of rows that share an id, the first runs and the others fail."""
    # A temporary table on disk, so that memory does not grow with the file.
    with closing(sqlite3.connect("")) as ids:
        ids.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for number, text in lines:
            row = parse_row(number, text, default_model)
            key = row.custom_id.encode(errors="surrogatepass")
            if not ids.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, number)).rowcount:
                (first,) = ids.execute("SELECT line FROM seen WHERE id = ?", (key,)).fetchone()
                message = f"line {number}: the id {row.custom_id!r} is already used on line {first}"
                row = BadRow(number, row.custom_id, "duplicate_custom_id", message)
            yield row


def parse_row(number: int, text: str, default_model: str | None = None) -> Row | BadRow:
    custom_id = f"line-{number}"
    try:
        record = _record(text)
        custom_id = _custom_id(record, text) or custom_id
        # A short row may have a column of its own that is called "body".
        is_batch_line = isinstance(record.get("body"), dict) or ("body" in record and "prompt" not in record)
        route, body = _batch_request(record) if is_batch_line else _short_request(record)
        if default_model and not body.get("model"):
            body["model"] = default_model
        return Row(number, custom_id, route, route.request.body_from(body))
    except _Bad as problem:
        return BadRow(number, custom_id, problem.code, f"line {number}: {problem}")
    except InvalidParameters as problem:
        return BadRow(number, custom_id, "invalid_request", f"line {number}: {problem}")


def _record(text: str, **parsers: Any) -> dict[str, Any]:
    if has_undecoded_bytes(text):
        raise _Bad("holds bytes that are not UTF-8", "invalid_json_line")
    try:
        record = json.loads(text, **parsers)
    except json.JSONDecodeError as error:
        raise _Bad(f"not valid JSON: {error.msg} (column {error.colno})", "invalid_json_line") from None
    except ValueError:
        raise _Bad("holds a number with too many digits", "invalid_json_line") from None
    except RecursionError:
        raise _Bad(f"nested more than {DEEPEST_NESTING} levels deep", "invalid_json_line") from None
    if not isinstance(record, dict):
        raise _Bad("not a JSON object", "invalid_json_line")
    # Exports from spreadsheets capitalise their headers. An exact name wins.
    return {key.strip().lower(): value for key, value in record.items()} | record


def _custom_id(record: dict[str, Any], text: str) -> str | None:
    field = "custom_id" if record.get("custom_id") is not None else "id"
    value = record.get(field)
    if isinstance(value, float):
        # As it was written: 1.10 is not 1.1, and a long number keeps its digits.
        value = _record(text, parse_float=str, parse_constant=lambda _: None)[field]
    if isinstance(value, bool | list | dict):
        raise _Bad(f"{field!r} has to be text or a number")
    return None if value is None else str(value)


def _short_request(record: dict[str, Any]) -> tuple[Route, Body]:
    prompt = record.get("prompt")
    if prompt is None:
        prompt = record.get("messages")
    if prompt is None:
        raise _Bad("'prompt' is null" if "prompt" in record else "has neither 'prompt' nor 'body'")
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(isinstance(m, dict) for m in prompt)):
        raise _Bad("'prompt' has to be text or a list of messages")
    if isinstance(prompt, str) and not prompt.strip():
        raise _Bad("'prompt' is empty")
    fields = {field: record[field] for field in _SHORT_FORM_FIELDS if record.get(field) is not None}
    body = CHAT.request.body_from(prompt, fields)
    _check_values(body)
    return CHAT, body


def _batch_request(record: dict[str, Any]) -> tuple[Route, Body]:
    body, method, url = record["body"], record.get("method") or "POST", record.get("url")
    if not isinstance(body, dict):
        raise _Bad("'body' has to be a JSON object")
    if not isinstance(method, str) or method.upper() != "POST":
        raise _Bad("'method' has to be POST")
    _check_values(body)
    if not url:
        return next((route for route in ROUTES.values() if route.request.content_field in body), CHAT), body
    route = ROUTE_OF_PATH.get("/" + url.strip("/")) if isinstance(url, str) else None
    if route is None:
        raise _Bad(f"'url' has to be one of {', '.join(ROUTE_OF_PATH)}", "invalid_url")
    return route, body


def _check_values(value: Any, depth: int = 1) -> None:
    """Refuse here, with the line's number, what would break on the way to the server."""
    if isinstance(value, float) and not math.isfinite(value):
        raise _Bad("holds NaN or an infinite number, which JSON cannot carry")
    if isinstance(value, dict) and value.keys() == {"__type__", "__value__"}:
        raise _Bad("holds an object of just __type__ and __value__, which Celery reserves")
    if isinstance(value, dict | list):
        if depth > DEEPEST_NESTING:
            raise _Bad(f"nested more than {DEEPEST_NESTING} levels deep", "invalid_json_line")
        for item in value.values() if isinstance(value, dict) else value:
            _check_values(item, depth + 1)
