"""Serves OpenAI's routes for uploading, reading, listing and deleting files."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from forebay.gateway import models
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import as_model, respond
from forebay.gateway.dependencies import Authorized, check_count, paging, state_of
from forebay.gateway.errors import ApiError, invalid_value, not_found, over_quota
from forebay.gateway.files import records
from forebay.gateway.files.records import FILE_ID, Item, WrittenFile
from forebay.gateway.files.store import StoredFile, StoreFailed, content_of
from forebay.gateway.files.uploads import FORM_BYTES, Form, receive_form
from forebay.gateway.state import GatewayState
from forebay.queue.connection import REDIS_ERRORS

router = APIRouter(prefix="/v1/files", tags=["Files"])

_READ_BYTES = 2 * 2**20
_UPLOAD_BUFFER_BYTES = 4 * 2**20
_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary", "description": "JSON Lines, with one request on each."},
        "purpose": {"type": "string", "enum": ["batch"]},
        "charset": {"type": "string", "description": "The file's encoding, if it is not UTF-8."},
        "expires_after[anchor]": {"type": "string", "enum": ["created_at"]},
        "expires_after[seconds]": {"type": "integer", "minimum": 1},
    },
}


@router.post(
    "",
    response_model=models.File,
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
async def upload_file(request: Request, principal: Authorized) -> Response:
    """Store a file for a batch."""
    state = state_of(request)
    await check_count(state, principal, "batch", "uploads")
    await state.bodies.reserve(request, principal.tenant, _UPLOAD_BUFFER_BYTES)
    file_id, stored = await records.begin_file(principal.tenant, "batch").send(state.client)
    try:
        written = await _write(request, principal, file_id, *room_for_a_file(state, principal, stored))
        file = await records.publish_file(written, principal.limits.max_stored_bytes).send(state.client)
        if file is None:
            raise over_its_quota(principal)
    except Exception:
        with suppress(*REDIS_ERRORS):
            await records.reserve_upload(principal.tenant, file_id, 0, 0).send(state.client)
            await remove_item(state, file_id)
        raise
    return respond(file.as_file())


@router.get("", response_model=models.FileList)
async def list_files(
    request: Request,
    principal: Authorized,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str = "",
) -> Response:
    """List the tenant's files, by the time that they were made."""
    if after and not FILE_ID.fullmatch(after):
        raise invalid_value("after", "'after' has to be the id of a file")
    found = []
    if purpose in ("", "batch", "batch_output"):
        call = records.page(principal.tenant, purpose or "file", after, limit + 1, newest_first=order == "desc")
        found = await call.send(state_of(request).client)
    return respond(models.FileList(data=[item.as_file() for item in found[:limit]], **paging(found, limit)))


@router.get("/{file_id}", response_model=models.File)
async def retrieve_file(request: Request, principal: Authorized, file_id: str) -> Response:
    """Describe a file."""
    return respond((await own_file(state_of(request), principal, file_id)).as_file())


@router.get(
    "/{file_id}/content",
    response_class=StreamingResponse,
    responses={200: {"description": "The file", "content": {"application/octet-stream": {}}}},
)
async def download_file(request: Request, principal: Authorized, file_id: str) -> Response:
    """Get a file's content."""
    state = state_of(request)
    file = (await own_file(state, principal, file_id)).as_file()
    stored = StoredFile(state.store, file.id, file.bytes)
    # Read before the status goes out, which can then say that the store is away.
    first = await asyncio.to_thread(stored.part, 0, _READ_BYTES)

    async def pieces() -> AsyncIterator[bytes]:
        yield first
        for start in range(_READ_BYTES, file.bytes, _READ_BYTES):
            yield await asyncio.to_thread(stored.part, start, _READ_BYTES)

    disposition = f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}"
    headers = {"content-length": str(file.bytes), "content-disposition": disposition}
    return StreamingResponse(pieces(), headers=headers, media_type="application/octet-stream")


@router.delete("/{file_id}", response_model=models.DeletedFile)
async def delete_file(request: Request, principal: Authorized, file_id: str) -> Response:
    """Delete a file. A batch that reads it runs on, and the content goes when that has ended."""
    state = state_of(request)
    await remove_item(state, (await own_file(state, principal, file_id)).id)
    return respond(models.DeletedFile(id=file_id))


async def own_file(state: GatewayState, principal: Principal, file_id: str, param: str | None = None) -> Item:
    file = FILE_ID.fullmatch(file_id) and await records.read(principal.tenant, file_id).send(state.client)
    if not file:
        raise not_found("file", file_id, param)
    return file


def room_for_a_file(state: GatewayState, principal: Principal, stored: int) -> tuple[int, ApiError]:
    """Return the most bytes that this file may have, and the error to raise if it has more."""
    most, quota = state.settings.gateway.max_file_bytes, principal.limits.max_stored_bytes
    if quota is not None and quota - stored < most:
        return quota - stored, over_its_quota(principal)
    return most, ApiError(413, "too_large", f"The file is over the limit of {most:,} bytes", param="file")


def over_its_quota(principal: Principal) -> ApiError:
    advice = "That is with this file, and any others under way. Delete some files or responses."
    return over_quota(principal.limits.max_stored_bytes or 0, advice, "file")


async def _write(
    request: Request, principal: Principal, file_id: str, most_bytes: int, too_large: ApiError
) -> WrittenFile:
    state = state_of(request)
    least_size = int(request.headers.get("content-length", 0)) - FORM_BYTES
    if least_size > most_bytes:
        raise too_large

    async def reserve(size: int) -> None:
        if (quota := principal.limits.max_stored_bytes) is not None:
            call = records.reserve_upload(principal.tenant, file_id, max(size, least_size), quota)
            if not await call.send(state.client):
                raise over_its_quota(principal)

    await reserve(0)
    writer = await asyncio.to_thread(state.store.writer, content_of(file_id))
    try:
        form = await receive_form(request, writer, most_bytes, too_large, reserve)
        keep_seconds = _keep_seconds(form, state.settings.gateway.keep_seconds)
        charset = form.charset()
        if form.fields.get("purpose") != "batch":
            raise invalid_value("purpose", "'purpose' has to be batch")
    except BaseException:
        await asyncio.to_thread(writer.discard)
        raise
    await asyncio.to_thread(writer.close)
    return WrittenFile(file_id, writer.size, form.filename or "", keep_seconds, charset)


def _keep_seconds(form: Form, most: int) -> int:
    seconds = form.fields.get("expires_after[seconds]")
    if seconds is None:
        return most
    asked = {"anchor": form.fields.get("expires_after[anchor]", "created_at")}
    number = int(seconds) if seconds.isdecimal() and len(seconds) < 20 else seconds
    return min(as_model(models.ExpiresAfter, asked | {"seconds": number}).seconds, most)


async def remove_item(state: GatewayState, file_id: str) -> None:
    # What cannot be removed now is swept away later.
    with suppress(StoreFailed):
        if await records.delete_file(file_id).send(state.client):
            await asyncio.to_thread(state.store.remove, content_of(file_id))
            await records.drop(file_id).send(state.client)
