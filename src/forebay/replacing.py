"""Writing a file so that a crash or a full disk leaves either the old one or the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from forebay.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    with writing_errors(path):
        target = path.resolve()
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it has to be a file")
        # One name, so that what a crash leaves is cleared away the next time.
        draft = target.with_name(f".{target.name}.partial")
        draft.unlink(missing_ok=True)
        try:
            with draft.open("xb") as file:
                with suppress(OSError):
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}") from None
