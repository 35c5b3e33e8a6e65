"""The locks by which one process at a time has a data folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from forebay.errors import ConfigurationError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with lock_file(folder) as file:
        if not take(file):
            holder = Path(file.name).read_text().strip()
            raise ConfigurationError(
                f"Another `forebay serve` (process {holder}) is using {folder}. Stop it, or pass --data FOLDER."
            )
        file.truncate(0)
        print(os.getpid(), file=file, flush=True)
        yield


def lock_file(folder: Path) -> IO[str]:
    try:
        # The folder holds every prompt and answer.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return (folder / "forebay.lock").open("a")
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigurationError(f"Cannot keep data in {folder}: {reason}") from None


def take(lock: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
