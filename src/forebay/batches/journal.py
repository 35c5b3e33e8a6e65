"""The output file, which is also the record of how far a batch has come.

Each line starts with `{"id": "fb1-INPUT-LINE"`: the format version, a digest of the input, and the row's line
number. So the output needs no second file beside it, and can be moved or copied.
"""

import fcntl
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from forebay.batches.results import Result
from forebay.errors import InputError

FORMAT_VERSION = 1

_LINE_START = b'{"id": "fb'
_ID = re.compile(r"fb(\d{1,9})-([0-9a-f]{20})-(\d{1,10})")


class Journal:
    """Has one owner from entering the `with` block to leaving it."""

    def __init__(self, path: Path, input_digest: str) -> None:
        self.path = path
        self.answered = 0
        self.failed = 0
        self._digest = input_digest[:20]
        self._recorded = bytearray()
        """One bit for each line of the input."""

    def __enter__(self) -> Self:
        with self._explained():
            self._is_new = not self.path.exists()
            if not self._is_new and not stat.S_ISREG(self.path.stat().st_mode):
                raise InputError(f"Cannot write {self.path}: a run resumes from its output, so it has to be a file")
            self._file = self.path.open("a+b", buffering=0)
            try:
                self._lock()
                self._load()
            except BaseException:
                self._file.close()
                raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        # A run that could not start leaves no empty file behind.
        if self._is_new and not os.fstat(self._file.fileno()).st_size:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def __contains__(self, line: int) -> bool:
        return line >> 3 < len(self._recorded) and bool(self._recorded[line >> 3] & 1 << (line & 7))

    @property
    def done(self) -> int:
        return self.answered + self.failed

    @property
    def run_id(self) -> str:
        """The same at each resume, so that the jobs of an earlier start are found in a shared Redis."""
        return hashlib.sha256(self._digest.encode() + bytes(self.path.resolve())).hexdigest()[:20]

    def append(self, results: Sequence[Result]) -> None:
        """On disk when it returns. ASCII escapes keep each result on one line for any reader."""
        lines = [json.dumps({"id": f"fb{FORMAT_VERSION}-{self._digest}-{r['line']}", **r}) + "\n" for r in results]
        unwritten = memoryview("".join(lines).encode())
        with self._explained():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            os.fsync(self._file.fileno())
        for result in results:
            self._count(result["line"], failed=result["error"] is not None)

    def _lock(self) -> None:
        try:
            # The kernel lets go when the process dies, however it dies.
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another forebay run is writing {self.path}. Wait for it, or stop it first.") from None

    def _load(self) -> None:
        whole = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    self._load_line(number, line)
                    whole += len(line)
                    continue
                # A power cut can leave zeros where the end of the file should be.
                torn = line.rstrip(b"\0")
                if not (torn.startswith(_LINE_START) or _LINE_START.startswith(torn)) or not (whole or torn):
                    raise self._foreign(number)
                self._mend(number, torn, whole)

    def _mend(self, number: int, torn: bytes, start: int) -> None:
        """Keep the last line if only its line break is missing, and otherwise drop it."""
        try:
            json.loads(torn)
        except (ValueError, RecursionError):
            self._file.truncate(start)
        else:
            self._load_line(number, torn)
            self._file.truncate(start + len(torn))
            self._file.write(b"\n")

    def _load_line(self, number: int, line: bytes) -> None:
        if not line.strip():
            return
        try:
            result = json.loads(line)
            version, digest, row = _ID.fullmatch(result["id"]).groups()  # type: ignore[union-attr]
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise self._foreign(number) from None
        if int(version) != FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a later Forebay (format {version}). Upgrade to resume it.")
        if digest != self._digest:
            raise InputError(
                f"{self.path} holds the results of a different input or model. "
                "Choose another output, or delete it. To run mended rows alone, put them in a file of their own."
            )
        if int(row) not in self:
            self._count(int(row), failed=result.get("error") is not None)

    def _count(self, line: int, *, failed: bool) -> None:
        self._recorded.extend(bytes(max((line >> 3) + 1 - len(self._recorded), 0)))
        self._recorded[line >> 3] |= 1 << (line & 7)
        self.failed += failed
        self.answered += not failed

    def _foreign(self, number: int) -> InputError:
        advice = "Remove that line to resume." if self._recorded else "Choose another output, or delete it."
        return InputError(f"{self.path}, line {number}: not a result of forebay run. {advice}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}") from None
