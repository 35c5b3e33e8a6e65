"""Reading the file of a batch that was begun under format 1, which guessed encodings.

Its rows are known by their numbers, and some have been answered, so the rest have to be read as those were.
"""

import re
from collections.abc import Iterator

from forebay.files.text import TextFile
from forebay.gateway.files.store import StoredFile

_SURELY_UTF_8 = re.compile("[\xa0-\u017f\u1e00-\u2bff\ufeff\U00010000-\U0001ffff]|[^\x00-\x7f\udc80-\udcff]{2}")


def text_of(file: StoredFile, *, is_windows_1252: bool) -> TextFile:
    if is_windows_1252:
        return _Windows1252(file)
    # The file has passed for JSON, so a zero byte near its start is half of a character.
    zero = file.start(4).find(0)
    return TextFile(file, None if zero < 0 else "utf-16-le" if zero % 2 else "utf-16-be")


class _Windows1252(TextFile):
    """Reads a file that format 1 took for Windows-1252, in which a line with clear signs of UTF-8 was read as that."""

    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self._encoding = "latin-1"

    def whole_lines(self, *, keeps_endings: bool = False) -> Iterator[tuple[int, str]]:
        for number, line in super().whole_lines(keeps_endings=keeps_endings):
            content = line.encode("latin-1")
            text = content.decode(errors="surrogateescape")
            yield number, text if _SURELY_UTF_8.search(text) else content.decode("cp1252")
