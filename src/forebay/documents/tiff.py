"""Opening one page of a TIFF file at once. Pillow reaches a page only through all that are before it."""

import io
import warnings
from typing import IO, Any, Literal, cast

from PIL import ExifTags, Image

_THUMBNAIL_BIT = 1


def is_tiff(start: bytes) -> bool:
    return start.startswith((b"II", b"MM"))


def page_offsets(file: IO[bytes], most: int) -> list[int]:
    """Return where each page is, or more than `most` if there are."""
    offsets = []
    image: Any = Image.open(file, formats=["TIFF"])
    first = image.tag_v2.offset
    for frame in range(2 * most + 2):
        try:
            with warnings.catch_warnings():
                # All that Pillow says of a file that ends in the middle of its list of pages.
                warnings.filterwarnings("error", "Corrupt EXIF data")
                image.seek(frame)
        except EOFError:
            break
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_BIT:
            offsets.append(image.tag_v2.offset)
    return offsets or [first]


def starting_at(file: IO[bytes], offset: int) -> IO[bytes]:
    """Return the file as it would read if the page at that offset were its first."""
    file.seek(0)
    start = file.read(8)
    order: Literal["little", "big"] = "little" if start.startswith(b"II") else "big"
    size = 8 if b"+" in start[2:4] else 4
    file.seek(0)
    return cast(IO[bytes], _WithHeader(file, start[:size] + offset.to_bytes(size, order)))


class _WithHeader(io.BufferedIOBase):
    def __init__(self, file: IO[bytes], header: bytes) -> None:
        self._file, self._header = file, header

    def read(self, size: int | None = -1) -> bytes:
        start = self._file.tell()
        content = self._file.read(-1 if size is None else size)
        own = self._header[start : start + len(content)]
        return own + content[len(own) :] if own else content

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        """Let libtiff read the file itself. Pillow tells it the page's offset."""
        return self._file.fileno()
