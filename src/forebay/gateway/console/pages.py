"""Serves the console, and Swagger UI's page of the API. They hold no one's data, and load nothing from outside."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from forebay.gateway.errors import not_found

router = APIRouter(include_in_schema=False)

_OURS, _SWAGGER = Path(__file__).with_name("assets"), Path(str(files("fastapi_offline") / "static"))
_TYPES = {".js": "text/javascript", ".css": "text/css"}
_ASSETS = {path.relative_to(_OURS).as_posix(): path for path in _OURS.rglob("*") if path.suffix in _TYPES}
_ASSETS |= {name: _SWAGGER / name for name in ("swagger-ui.css", "swagger-ui-bundle.js")}
_POLICY = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
}


@router.get("/")
@router.get("/status")
async def console_page() -> FileResponse:
    return FileResponse(_OURS / "console.html", headers=_POLICY)


@router.get("/docs")
async def api_page() -> FileResponse:
    return FileResponse(_OURS / "api.html", headers=_POLICY)


@router.get("/assets/{name:path}")
async def asset(name: str) -> FileResponse:
    if name not in _ASSETS:
        raise not_found("asset", name)
    return FileResponse(_ASSETS[name], media_type=_TYPES[_ASSETS[name].suffix])
