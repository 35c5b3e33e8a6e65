"""A folder of recordings as the input of `forebay run`, with one row for each."""

import os
from collections.abc import Iterator
from pathlib import Path

from forebay.errors import InputError
from forebay.files.folder import Folder, Wanted
from forebay.tables.records import Record

_SUFFIXES = "3gp aac aif aifc aiff amr au avi caf flac m4a m4b mka mkv mov mp2 mp3 mp4 mpeg mpga oga ogg opus wav wave"
_SUFFIXES += " weba webm wma"


def is_recording(path: Path) -> bool:
    return path.suffix.lower()[1:] in _SUFFIXES.split()


class AudioFolder:
    """Has the interface of a table. Its one column is `file`, the path from the folder, which is also a row's id."""

    has_types = True
    delimiter = None

    def __init__(self, path: Path, output: Path | None) -> None:
        self.name = str(path)
        self.folder = Folder(path, output, lambda file: Wanted.YES if is_recording(file) else Wanted.NO)
        if not self.folder.files:
            others = self.folder.others_in_words and f" It has: {self.folder.others_in_words}."
            raise InputError(
                f"{path} is a folder with no recording, such as a .wav or an .mp3.{others} "
                "For prompts name one file, and for documents use `forebay extract`."
            )
        # A name in another encoding, as from an old archive, is shown with escapes.
        self._files = {os.fsencode(file.name).decode(errors="backslashreplace"): file for file in self.folder.files}

    def path_of(self, name: str) -> Path:
        return self.folder.root / self._files[name].name

    def records(self) -> Iterator[Record]:
        for number, (name, file) in enumerate(self._files.items(), 1):
            record = Record(number, f"item {number}", name, {"file": name}, text=ascii((name, file.stamp)))
            yield record if file.stamp else record.revised(problem="it cannot be opened")

    records_for_parquet = records
