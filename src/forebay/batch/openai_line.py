"""Reading one line of a batch file in OpenAI's format. `forebay run` and the gateway both use this."""

import sqlite3
from typing import Any

from forebay.protocol.routes import CHAT, ROUTE_OF_URL, ROUTES, TRANSCRIBE, Route


class BadLine(Exception):
    """The line is no valid request. `code` and `field` are as OpenAI's API reports them."""

    def __init__(self, code: str, field: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.field = field


def route_of_line(method: Any, url: Any, body: Any, *, endpoint: Route | None = None) -> Route:
    """Check a line's fields, and return its route. Without an `endpoint` that all lines share, any route will do."""
    if not isinstance(body, dict):
        raise BadLine("invalid_value", "body", "'body' has to be a JSON object")
    if str(method or "POST").upper() != "POST":
        raise BadLine("invalid_method", "method", "'method' has to be POST")
    if not url and not endpoint and str(body.get("file") or body.get("file_url")).startswith("data:"):
        return TRANSCRIBE
    if not url:
        return endpoint or next((each for each in ROUTES.values() if each.request.content_field in body), CHAT)
    route = ROUTE_OF_URL.get("/" + str(url).strip("/"))
    if endpoint and route is not endpoint:
        raise BadLine("url_mismatch", "url", f"'url' is {str(url)[:100]!r}, and the batch is for {endpoint.path}")
    if route is None:
        paths = ", ".join(each.path for each in ROUTES.values())
        raise BadLine("invalid_url", "url", f"'url' has to be one of {paths}")
    return route


def check_id_is_new(seen: sqlite3.Connection, custom_id: str, place: str) -> None:
    """Note where an id is used, in a scratch table. It raises BadLine if an earlier line has the id."""
    key = custom_id.encode(errors="surrogatepass")
    if not seen.execute("INSERT OR IGNORE INTO scratch VALUES (?, ?)", (key, place)).rowcount:
        (first,) = seen.execute("SELECT value FROM scratch WHERE key = ?", (key,)).fetchone()
        raise BadLine("duplicate_custom_id", "custom_id", f"the id {custom_id[:200]!r} is already used on {first}")
