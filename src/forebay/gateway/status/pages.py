"""The status page and the page of the API. They hold no one's data, and load nothing from outside."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from fastapi import APIRouter, Request, Response

from forebay.gateway.errors import not_found

router = APIRouter(include_in_schema=False)

_ASSETS = {"page.css": "text/css", "status.js": "text/javascript"}
_POLICY = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
}


@router.get("/")
@router.get("/status")
async def status_page() -> Response:
    return Response(_text_of("status.html"), headers=_POLICY, media_type="text/html")


@router.get("/docs")
async def api_page(request: Request) -> Response:
    api = request.app.openapi()
    template = jinja2.Environment(autoescape=True).from_string(_text_of("api.html"))
    return Response(template.render(api=api, kind_of=_kind_of), headers=_POLICY, media_type="text/html")


@router.get("/assets/{name}")
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise not_found("asset", name)
    return Response(_text_of(name), media_type=_ASSETS[name])


@cache
def _text_of(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _kind_of(schema: dict[str, Any]) -> str:
    return " | ".join(_kinds(schema)) or "any"


def _kinds(schema: dict[str, Any]) -> Iterator[str]:
    if "$ref" in schema:
        yield schema["$ref"].rpartition("/")[2]
    elif "anyOf" in schema:
        yield from (kind for each in schema["anyOf"] for kind in _kinds(each))
    elif "enum" in schema or "const" in schema:
        yield from (f'"{value}"' for value in schema.get("enum") or [schema["const"]])
    elif "items" in schema:
        yield f"[{_kind_of(schema['items'])}]"
    elif "type" in schema:
        yield schema["type"]
