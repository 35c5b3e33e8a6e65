"""A recording is JSON Lines. Each line stands alone, so that processes can share a file and files can be joined."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from forebay.errors import InputError
from forebay.files.text import TextFile
from forebay.protocol.routes import ROUTES

logger = logging.getLogger(__name__)

FORMAT_FIELD = "forebay_recording"
VERSION = 1
_START = f'{{"{FORMAT_FIELD}"'

if TYPE_CHECKING:
    Kind = str
else:
    Kind = Literal[*ROUTES]
Count = Annotated[int, Field(ge=0, le=10**7)]
Seconds = Annotated[float, Field(ge=0, lt=10**11, allow_inf_nan=False)]


class RecordedCall(BaseModel):
    """One call, however many attempts it took."""

    forebay_recording: int = VERSION
    at: Seconds
    """When it was made, or for a job when it was first due, in seconds since 1970."""
    kind: Kind
    model: str | None = None
    stream: bool = False
    inputs: Annotated[Count, Field(ge=1)] = 1
    prompt_tokens: Count
    """The server's count, or a quarter of the characters if it gave none."""
    output_tokens: Count | None = None
    seconds: Seconds | None = None
    first_token_seconds: Seconds | None = None
    error: str | None = None
    request: dict[str, Any] | None = None
    reply: dict[str, Any] | None = None


def read_recording(path: Path) -> Iterator[RecordedCall]:
    """Yield the calls of a recording, in the order in which they ended."""
    for number, text in TextFile(path).lines():
        place = f"{path}, line {number}"
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            if not _START.startswith(text[: len(_START)]):
                raise InputError(f"{place}: not JSON") from None
            logger.warning("%s was cut off while it was written, and is left out", place)
        else:
            yield _read(fields, place)


def _read(fields: Any, place: str) -> RecordedCall:
    version = fields.get(FORMAT_FIELD) if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{place}: not a line of a recording")
    if version > VERSION:
        raise InputError(f"{place}: recorded in format {version} by a later Forebay. This one reads format {VERSION}.")
    try:
        return RecordedCall.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{place}: bad field {first['loc'][0]!r}: {first['msg']}") from None
