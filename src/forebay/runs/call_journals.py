"""Where the journal of a call of `forebay.run` is kept if it names no output, and which earlier one it takes up.

A call that has not finished leaves its folder, and the same call resumes there. A call that has finished is not
replayed, with one exception. If a process ends inside a later step of a pipeline, the next one gets the answers of the
finished steps once more, since new samples would give that later step another input.
"""

import atexit
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from forebay.files.atomic import writing_errors
from forebay.files.work_folders import held, make_folder, remove_unused
from forebay.settings.loading import default_data_folder

_KEPT_STEPS = 16
_JOURNAL, _UNFINISHED = "journal.jsonl", ".unfinished"

_lock = threading.Lock()
_own_steps: dict[tuple[int, Path], "_Steps"] = {}


class _Steps:
    """The folder with the finished calls of one process, which holds its lock for as long as it lives."""

    def __init__(self, root: Path) -> None:
        self._hold, self._process = ExitStack(), os.getpid()
        self.folder = self._hold.enter_context(_new_folder(root, "steps"))
        atexit.register(self._close)

    def begin(self, call: Path) -> None:
        # It may have been deleted, with the rest of the user's data.
        make_folder(self.folder)
        (self.folder / _UNFINISHED).write_text(call.name)

    def finish(self, call: Path, key: str) -> None:
        shutil.rmtree(self.folder / key, ignore_errors=True)
        os.utime(call.rename(self.folder / key))
        steps = sorted(filter(Path.is_dir, self.folder.iterdir()), key=lambda step: step.stat().st_mtime_ns)
        for step in steps[:-_KEPT_STEPS]:
            shutil.rmtree(step)

    def _close(self) -> None:
        with self._hold:
            if os.getpid() == self._process and not _has_broken_off(self.folder):
                shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def journal_of_a_call(key: str, *, retries_failed: bool, say: Callable[[str], None]) -> Iterator[Path]:
    """Yield the journal's path for the call that has this key. The call has finished if the block raises nothing."""
    root = default_data_folder() / "calls"
    with ExitStack() as stack:
        with _lock, writing_errors(root):
            make_folder(root)
            remove_unused(root)
            own = _own_steps.get((os.getpid(), root)) or _own_steps.setdefault((os.getpid(), root), _Steps(root))
            finished = _finished_elsewhere(root, key)
            folder = next((each for each in sorted(root.glob(f"{key}-*")) if _take(each, stack)), None)
            if folder is None:
                # Its path makes its jobs' ids, so with a new one it finds no outcome of an earlier call in Redis.
                folder = stack.enter_context(_new_folder(root, key))
                if retries_failed and (own.folder / key).is_dir():
                    finished = own.folder / key
                elif finished:
                    say(
                        "These answers are those of a process that stopped in a later call, which can so resume. "
                        "The same call once more gives new ones."
                    )
                elif retries_failed:
                    say("No results of this call are kept in this process, so every row is run.")
                with suppress(FileNotFoundError):
                    if finished:
                        (finished / _JOURNAL).rename(folder / _JOURNAL)
                        shutil.rmtree(finished)
            own.begin(folder)
        yield folder / _JOURNAL
        with _lock, suppress(OSError):
            own.finish(folder, key)


@contextmanager
def _new_folder(root: Path, start: str) -> Iterator[Path]:
    while True:
        make_folder(folder := root / f"{start}-{secrets.token_hex(8)}")
        with held(folder) as is_ours:
            # Another process may have found it in between.
            if is_ours:
                yield folder
                return


def _take(folder: Path, stack: ExitStack) -> bool:
    """Lock a folder until the stack closes, if nobody has it."""
    with ExitStack() as trial:
        if is_ours := trial.enter_context(held(folder)):
            stack.enter_context(trial.pop_all())
    return is_ours


def _finished_elsewhere(root: Path, key: str) -> Path | None:
    """Return this step of a process that has broken off. What other ended processes have left is removed."""
    for folder in root.glob("steps-*"):
        with held(folder) as has_ended:
            if has_ended and not _has_broken_off(folder):
                shutil.rmtree(folder, ignore_errors=True)
            elif has_ended and (folder / key).is_dir():
                return folder / key
    return None


def _has_broken_off(steps: Path) -> bool:
    """Return whether the last call of that process is still to be finished."""
    with suppress(OSError):
        name = (steps / _UNFINISHED).read_text()
        return bool(name) and (steps.parent / name).is_dir()
    return False
