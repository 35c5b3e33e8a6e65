"""From a record to a request."""

import hashlib
import json
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from forebay.batches.scratch import scratch_table
from forebay.errors import InvalidParameters
from forebay.prompts.recipe import ID_COLUMNS, Recipe
from forebay.prompts.templates import TemplateFailed
from forebay.protocol.requests import Body
from forebay.protocol.routes import CHAT, EMBED, ROUTE_OF_PATH, ROUTES, Route
from forebay.runtime.messages import check_values
from forebay.tables.records import Record, find, value_of

SHORT_FORM_FIELDS = ("system", "model", "max_tokens", "temperature", "top_p", "seed", "stop", "response_format")
_PARSED_FIELDS = {"max_tokens": int, "seed": int, "temperature": float, "top_p": float, "response_format": dict}


@dataclass(slots=True)
class Row:
    line: int
    place: str
    custom_id: str
    digest: str
    route: Route = CHAT
    body: Body | None = None
    problem: tuple[str, str] | None = None
    """Its code and message, if the row cannot be sent."""


class _Bad(Exception):
    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


def read_rows(records: Iterable[Record], recipe: Recipe, done: Container[int] = ()) -> Iterator[Row]:
    """One for each record that is not done. Of those that share an id, the first runs and the others fail."""
    with scratch_table() as ids:
        for record in records:
            row = _named(record, recipe)
            key = row.custom_id.encode(errors="surrogatepass")
            if not ids.execute("INSERT OR IGNORE INTO scratch VALUES (?, ?)", (key, row.place)).rowcount:
                (first,) = ids.execute("SELECT value FROM scratch WHERE key = ?", (key,)).fetchone()
                duplicate = (
                    "duplicate_custom_id",
                    f"{row.place}: the id {row.custom_id[:200]!r} is already used on {first}",
                )
                row.problem = row.problem or duplicate
            if row.line not in done:
                yield row if row.problem else _with_request(row, record.fields, recipe)


def _digest_of(record: Record, recipe: Recipe) -> str:
    return hashlib.sha256(record.content + ascii((record.default_id, recipe.fingerprint)).encode()).hexdigest()[:12]


def _named(record: Record, recipe: Recipe) -> Row:
    row = Row(record.line, record.place, record.default_id, _digest_of(record, recipe))
    for column in [recipe.id_column] if recipe.id_column else ID_COLUMNS:
        value = value_of(record.fields, column)
        if isinstance(value, bool | list | dict):
            row.problem = "invalid_request", f"{row.place}: {column!r} has to be text or a number"
            break
        if value is not None and str(value).strip():
            row.custom_id = str(value)
            break
    if record.problem:
        row.problem = record.code, f"{row.place}: {record.problem}"
    return row


def _with_request(row: Row, fields: dict[str, Any], recipe: Recipe) -> Row:
    try:
        body = None if recipe.template else value_of(fields, "body")
        # A short row may have a column of its own that is called "body".
        is_batch_line = isinstance(body, dict) or (body is not None and find(fields, "prompt") is None)
        row.route, body = _batch_request(fields, body) if is_batch_line else _short_request(fields, recipe)
        check_values(body)
        row.body = row.route.request.body_from(_with_defaults(row.route, body, recipe))
    except _Bad as problem:
        row.problem = problem.code, f"{row.place}: {problem}"
    except TemplateFailed as problem:
        row.problem = "template_failed", f"{row.place}: {problem}"
    except InvalidParameters as problem:
        row.problem = "invalid_request", f"{row.place}: {problem}"
    return row


def _short_request(fields: dict[str, Any], recipe: Recipe) -> tuple[Route, Body]:
    prompt = _rendered(fields, recipe) if recipe.template else _prompt(fields)
    if isinstance(prompt, str) and not prompt.strip():
        raise _Bad("the prompt is empty")
    # With a template the columns are only data: `model` may be a car's, and `temperature` the weather's.
    names = () if recipe.template else ["model"] if recipe.embeds else SHORT_FORM_FIELDS
    own = {name: _typed(name, value) for name in names if (value := value_of(fields, name)) not in (None, "")}
    if recipe.embeds:
        return EMBED, {"input" if isinstance(prompt, str) else "messages": prompt} | own
    return CHAT, CHAT.request.body_from(prompt, own)


def _rendered(fields: dict[str, Any], recipe: Recipe) -> str:
    assert recipe.template is not None
    for column in recipe.template.required:
        if find(fields, column) is None:
            raise _Bad(f"has no {column!r}")
    return recipe.template.render(fields)


def _prompt(fields: dict[str, Any]) -> Any:
    prompt = value_of(fields, "prompt")
    if prompt is None:
        prompt = value_of(fields, "messages")
    if prompt is None:
        raise _Bad("has neither 'prompt' nor 'body'" if find(fields, "prompt") is None else "'prompt' is null")
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and all(isinstance(m, dict) for m in prompt)):
        raise _Bad("'prompt' has to be text or a list of messages")
    return prompt


def _typed(name: str, value: Any) -> Any:
    """Every cell of a CSV file is text, and pandas makes floats of a column of whole numbers with gaps."""
    kind = _PARSED_FIELDS.get(name)
    if kind and isinstance(value, str):
        try:
            value = json.loads(value.replace(",", ".") if kind is float else value)
        except (ValueError, RecursionError):
            raise _Bad(f"{name!r} has to be {'JSON' if kind is dict else 'a number'}") from None
    return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value


def _batch_request(fields: dict[str, Any], body: Any) -> tuple[Route, Body]:
    method, url = value_of(fields, "method") or "POST", value_of(fields, "url")
    if not isinstance(body, dict):
        raise _Bad("'body' has to be a JSON object")
    if not isinstance(method, str) or method.upper() != "POST":
        raise _Bad("'method' has to be POST")
    if not url:
        return next((route for route in ROUTES.values() if route.request.content_field in body), CHAT), body
    route = ROUTE_OF_PATH.get("/" + url.strip("/")) if isinstance(url, str) else None
    if route is None:
        raise _Bad(f"'url' has to be one of {', '.join(ROUTE_OF_PATH)}", "invalid_url")
    return route, body


def _with_defaults(route: Route, body: Body, recipe: Recipe) -> Body:
    """What a row says itself wins over the flags."""
    defaults = {"model": recipe.model} if recipe.model else {}
    if route is not EMBED:
        defaults |= recipe.sampling
        if body.get("max_completion_tokens"):
            defaults.pop("max_tokens", None)
        if recipe.schema:
            body = body | {"response_format": recipe.schema.response_format}
    messages = body.get("messages")
    if recipe.system and route is CHAT and isinstance(messages, list) and messages:
        roles = [message.get("role") for message in messages if isinstance(message, dict)]
        if "system" not in roles and "developer" not in roles:
            body = body | {"messages": [{"role": "system", "content": recipe.system}, *messages]}
    return body | {name: value for name, value in defaults.items() if body.get(name) in (None, "")}
