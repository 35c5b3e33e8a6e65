"""Noticing a picture where a text should be. Sent its name or its bytes, a model would make something up."""

import re
from typing import Any

from forebay.files.source import names_a_file
from forebay.tables.cells import Typed

_ENDING = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|heic|heif|avif)([?#]\S*)?$", re.IGNORECASE)
# One word, or from a root, or in a folder and too short for a sentence.
_PLACE = re.compile(r"\S+$|(~|\.\.?|[A-Za-z]:)?[/\\]|[^\s/\\]+[/\\][^\s,:?]*( [^\s,:?]+){0,3}$")
# A data URL, PNG, JPEG, GIF or WebP in base64, or bytes as Python prints them.
_CONTENT = re.compile(
    r"data:image/|(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/]{32}|(\{'bytes': )?b['\"](\\x89PNG|\\xff\\xd8)"
)
_LONGEST_PATH = 2048


def picture_in(value: Any) -> str | None:
    """Say what the value is, if it is a picture or holds one."""
    if isinstance(value, dict) and "bytes" in value and value.keys() <= {"bytes", "path"}:
        return "a dataset's image"
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(picture_in, parts)), None)
    if not isinstance(value, str):
        return None
    if getattr(value, "is_binary", False) or (isinstance(value, Typed) and isinstance(value.value, bytes)):
        return "binary data"
    if _CONTENT.match(value):
        return "the bytes of an image"
    if len(value) > _LONGEST_PATH or "." not in value or not _ENDING.search(path := value.strip()):
        return None
    is_path = "\n" not in path and (_PLACE.match(path) or names_a_file(path))
    return "the path or address of an image" if is_path else None
