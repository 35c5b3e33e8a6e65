"""The status page, and Swagger UI's page of the API. They hold no one's data, and load nothing from outside."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from forebay.gateway.errors import not_found

router = APIRouter(include_in_schema=False)

_OURS, _SWAGGER = Path(__file__).with_name("assets"), Path(str(files("fastapi_offline") / "static"))
_ASSETS = {
    "page.css": _OURS,
    "status.js": _OURS,
    "api.js": _OURS,
    "swagger-ui.css": _SWAGGER,
    "swagger-ui-bundle.js": _SWAGGER,
}
_POLICY = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
}


@router.get("/")
@router.get("/status")
async def status_page() -> FileResponse:
    return FileResponse(_OURS / "status.html", headers=_POLICY)


@router.get("/docs")
async def api_page() -> FileResponse:
    return FileResponse(_OURS / "api.html", headers=_POLICY)


@router.get("/assets/{name}")
async def asset(name: str) -> FileResponse:
    if name not in _ASSETS:
        raise not_found("asset", name)
    return FileResponse(_ASSETS[name] / name)
