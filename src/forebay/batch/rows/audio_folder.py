"""A folder of recordings as the input of `forebay run`, with one row for each."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath

from forebay.errors import InvalidParameters
from forebay.files.folder import Folder, Wanted
from forebay.files.remote import shown
from forebay.protocol.audio import LARGEST_AUDIO, audio_url
from forebay.tables.records import Input, Record

_SUFFIXES = "3gp aac aif aifc aiff amr au avi caf flac m4a m4b mka mkv mov mp2 mp3 mp4 mpeg mpga oga ogg opus wav wave"
_SUFFIXES += " weba webm wma"


def is_recording(path: PurePath) -> bool:
    return path.suffix.lower()[1:] in _SUFFIXES.split()


class AudioFolder(Input):
    """Its one column is `file`, the path from the folder, which is also a row's id. It may have no recording."""

    def __init__(self, location: str, output: str | None) -> None:
        self.name = shown(location)
        self.folder = Folder.at(location, output, lambda file: Wanted.YES if is_recording(file) else Wanted.NO)
        # A name in another encoding, as from an old archive, is shown with escapes.
        self._files = {os.fsencode(file.name).decode(errors="backslashreplace"): file for file in self.folder.files}

    def recording(self, name: str) -> Path | str:
        """Return a recording as a request takes it: its path, or from a store its content."""
        file = self._files[name]
        if path := self.folder.path_of(file.name):
            return path
        if file.stamp and file.stamp[0] > LARGEST_AUDIO:
            raise InvalidParameters(
                f"The recording is over {LARGEST_AUDIO // 2**20} MiB. Compress it, or cut it in parts."
            )
        try:
            return audio_url(self.folder.read(file.name), PurePosixPath(file.name).name)
        except OSError as error:
            raise InvalidParameters(f"Cannot read {name!r}: {error.strerror}") from None

    def records(self) -> Iterator[Record]:
        for number, (name, file) in enumerate(self._files.items(), 1):
            record = Record(number, f"item {number}", name, {"file": name}, text=ascii((name, file.stamp)))
            yield record if file.stamp else record.revised(problem="it cannot be opened")
