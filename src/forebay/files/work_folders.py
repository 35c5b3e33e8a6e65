"""Folders in which one process at a time keeps a user's work, and which go once nobody has used them for long."""

import fcntl
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forebay.files.atomic import writing_errors

KEPT_SECONDS = 30 * 86_400
_LOCK = ".lock"


def make_folder(folder: Path) -> None:
    """Make a folder and those above it, which no other user can read, since they hold prompts and answers."""
    if not folder.parent.is_dir():
        make_folder(folder.parent)
    with writing_errors(folder):
        folder.mkdir(0o700, exist_ok=True)


@contextmanager
def held(folder: Path) -> Iterator[bool]:
    """Lock the folder for the block, and yield whether that worked. It does not if it is in use or gone."""
    try:
        lock = (folder / _LOCK).open("a")
    except OSError:
        yield False
        return
    with lock:
        is_ours = False
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have moved it since it was opened.
            is_ours = folder.is_dir()
        yield is_ours


def remove_unused(parent: Path) -> None:
    for folder in parent.iterdir():
        with suppress(OSError, ValueError):
            if max(path.stat().st_mtime for path in folder.iterdir()) < time.time() - KEPT_SECONDS:
                with held(folder) as is_ours:
                    if is_ours:
                        shutil.rmtree(folder)
