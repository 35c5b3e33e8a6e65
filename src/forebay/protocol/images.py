"""An image as a part of a message."""

import base64
import os
from pathlib import Path
from typing import Any

from forebay.errors import InvalidParameters

_KINDS = {
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
    b"GIF8": "gif",
    b"RIFF": "webp",
    b"BM": "bmp",
    b"II*\0": "tiff",
    b"MM\0*": "tiff",
}


def image_part(image: Any) -> dict[str, Any]:
    """A string is only ever a URL, so that text from a job or a row cannot make a worker read its own files."""
    if isinstance(image, str) and image.startswith(("http://", "https://", "data:")):
        url = image
    elif isinstance(image, bytes):
        url = _data_url(image, "An image")
    elif isinstance(image, os.PathLike):
        try:
            url = _data_url(Path(image).read_bytes(), os.fspath(image))
        except OSError as error:
            raise InvalidParameters(f"Cannot read the image {os.fspath(image)}: {error.strerror}") from None
    else:
        raise InvalidParameters("An image is bytes, a pathlib.Path, or a string that is an http or data URL")
    return {"type": "image_url", "image_url": {"url": url}}


def _data_url(content: bytes, name: str) -> str:
    for start, kind in _KINDS.items():
        if content.startswith(start):
            return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    raise InvalidParameters(f"{name} is not PNG, JPEG, GIF, WebP, BMP or TIFF")
