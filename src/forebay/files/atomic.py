"""Writing a file so that a crash or a full disk leaves either the old one or the new."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from forebay.errors import InputError

_START_BYTES = 2**20


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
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
            sync_folder(target.parent)
        finally:
            draft.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make the folder's new names outlast a power cut, which syncing a file does not."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A folder may be writable and not readable, and some network file systems sync no folder.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def check_own(path: Path, kind: str, is_own: Callable[[bytes], bool]) -> None:
    """Raise InputError if writing there would destroy a file. `is_own` tells earlier output by its first bytes."""
    with writing_errors(path):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if not is_own(file.read(_START_BYTES)):
                    raise InputError(f"{path} exists, and is no earlier {kind}. Choose another name, or delete it.")


@contextmanager
def writing_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}") from None
