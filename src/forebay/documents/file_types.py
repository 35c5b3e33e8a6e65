"""Decides which files are documents, and of which kind."""

import re
from pathlib import Path, PurePath

from forebay.files.folder import Wanted

NAMES = "PDF, PNG, JPEG, HEIC, AVIF, WebP, GIF, BMP, JPEG 2000 or TIFF"
SUFFIXES = tuple(
    f".{each}"
    for each in [
        "png",
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "heic",
        "heif",
        "hif",
        "avif",
        "webp",
        "gif",
        "bmp",
        "jp2",
        "tif",
        "tiff",
        "pdf",
    ]
)
UNSUPPORTED = tuple(
    f".{each}"
    for each in [
        "doc",
        "docx",
        "docm",
        "odt",
        "rtf",
        "pages",
        "wpd",
        "xls",
        "xlsx",
        "xlsm",
        "xlsb",
        "ods",
        "numbers",
        "ppt",
        "pptx",
        "odp",
        "eml",
        "msg",
        "mht",
        "mhtml",
        "html",
        "htm",
        "xps",
        "oxps",
        "djvu",
        "epub",
        "ps",
        "eps",
        "svg",
        "psd",
        "jxl",
        "tga",
        "pcx",
        "pbm",
        "pgm",
        "ppm",
        "pnm",
        "cr3",
        "raf",
        "orf",
        "rw2",
        "zip",
        "7z",
        "rar",
        "p7m",
    ]
)
"""The extensions of documents that cannot be read, and of archives that may hold some."""
START_BYTES = 1024

_IMAGE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|II[*+]\0|MM\0[*+]|GIF8[79]a|BM....\0\0\0\0|\0\0\0\x0cjP  "
    rb"|....ftyp(hei[cxms]|hev[cx]|mif1|msf1|avi[fs])",
    re.DOTALL,
)


def is_image(start: bytes) -> bool:
    return _IMAGE.match(start) is not None


def is_pdf(start: bytes) -> bool:
    """Return whether the content is a PDF. Some programs write a few lines before its mark, and readers allow it."""
    return not is_image(start) and b"%PDF-" in start[:START_BYTES]


def is_document(path: PurePath) -> Wanted:
    if path.suffix.lower() in SUFFIXES or (isinstance(path, Path) and _starts_like_one(path)):
        return Wanted.YES
    return Wanted.UNSUPPORTED if path.suffix.lower() in UNSUPPORTED else Wanted.NO


def _starts_like_one(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(16)
    except OSError:
        return False
    return is_image(start) or start.startswith(b"%PDF-")
