"""Which files are documents."""

import re

SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".tif", ".tiff", ".pdf")
START_BYTES = 1024

_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|II[*+]\0|MM\0[*+]", re.DOTALL)


def is_image(start: bytes) -> bool:
    return _IMAGE.match(start) is not None


def is_pdf(start: bytes) -> bool:
    """Some programs write a few lines before the mark, and readers allow it."""
    return not is_image(start) and b"%PDF-" in start[:START_BYTES]
