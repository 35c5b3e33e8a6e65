"""Where the journal of a call of `forebay.run` is kept if it names no output, and which earlier one it takes up.

A call that has not finished leaves its folder, and the same call resumes there. A call that has finished is not
replayed, with one exception. If a process ends inside a later step of a pipeline, the next one gets the answers of the
finished steps once more, since new samples would give that later step another input.
"""

import atexit
import hashlib
import os
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from forebay.files.atomic import writing_errors
from forebay.files.work_folders import held, make_folder, remove_unused
from forebay.settings.loading import default_data_folder

_FEWEST_STEPS, _MOST_STEPS, _MOST_BYTES = 16, 1000, 2**30
_JOURNAL, _MARK, _READING = "journal.jsonl", ".unfinished-", "reading"

_lock = threading.Lock()
_own_steps: dict[tuple[int, Path], "_Steps"] = {}


class _Steps:
    """The folder of one process, which holds its lock for as long as it lives.

    It has the journal of each finished call as TIME-KEY, and for each unfinished one a mark with the time of its start.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._hold, self._process = root, ExitStack(), os.getpid()
        self._folder = self._hold.enter_context(_new_folder(root, "steps"))
        self._sizes: dict[str, int] = {}
        self._replayed: set[str] = set()
        atexit.register(self._close)

    def begin(self, call: str) -> None:
        # It may have been deleted, with the rest of the user's data.
        make_folder(self._folder)
        (self._folder / f"{_MARK}{call}").write_text(str(time.time_ns()))
        if call != _READING:
            self.has_read()

    def has_read(self) -> None:
        (self._folder / f"{_MARK}{_READING}").unlink(missing_ok=True)

    def finish(self, call: str, *, has_got_further: bool = True) -> None:
        (self._folder / f"{_MARK}{call}").unlink(missing_ok=True)
        if has_got_further:
            for folder in _of_ended_processes(self._root):
                (folder / f"{_MARK}{call}").unlink(missing_ok=True)
            self._release()

    def keep(self, journal: Path, name: str) -> None:
        self._sizes[name] = journal.rename(self._folder / name).stat().st_size
        while len(self._sizes) > (_MOST_STEPS if sum(self._sizes.values()) <= _MOST_BYTES else _FEWEST_STEPS):
            del self._sizes[oldest := next(iter(self._sizes))]
            (self._folder / oldest).unlink(missing_ok=True)

    def take_back(self, key: str, journal: Path) -> bool:
        """Move the last journal of such a call there, and return whether there was one."""
        with suppress(FileNotFoundError, StopIteration):
            del self._sizes[name := next(each for each in reversed(self._sizes) if each.endswith(key))]
            (self._folder / name).rename(journal)
        return journal.exists()

    def replay(self, key: str, journal: Path) -> str | None:
        """Copy the next such step of a process that has broken off there, and return its name."""
        steps = [step for folder in _of_ended_processes(self._root) for step in _needed_in(folder, key)]
        for step in sorted(steps, key=lambda step: step.name):
            if step.name not in self._replayed:
                with suppress(FileNotFoundError):
                    # It stays where it is, since this process may end too before it gets to the unfinished call.
                    shutil.copyfile(step, part := journal.with_suffix(".part"))
                    part.rename(journal)
                    self._replayed.add(step.name)
                    return step.name
        return None

    def _release(self) -> None:
        """Take the steps that this process has replayed from those that had them, now that it has got further."""
        for folder in _of_ended_processes(self._root):
            for name in self._replayed:
                (folder / name).unlink(missing_ok=True)
            if not _needed_in(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def _close(self) -> None:
        with self._hold, suppress(OSError):
            if os.getpid() == self._process:
                # A script that has run to its end wants no more. An error or a kernel's restart says nothing of that.
                if not (hasattr(sys, "last_value") or hasattr(sys, "ps1")):
                    self._release()
                if not _needed_in(self._folder):
                    shutil.rmtree(self._folder, ignore_errors=True)


def begin_reading() -> None:
    """Note that a call has begun, which is not known by its requests until it has read its input."""
    with _existing_steps() as own:
        if own:
            own.begin(_READING)


def end_with_no_rows() -> None:
    with _existing_steps() as own:
        if own:
            own.has_read()


@contextmanager
def call_with_an_output(output: str) -> Iterator[None]:
    """Keep the finished steps for a call that has a journal of its own. It has finished if the block raises nothing."""
    call = hashlib.sha256(os.fsencode(output)).hexdigest()[:24]
    with _existing_steps() as own:
        if own:
            own.begin(call)
    yield
    with _existing_steps() as own:
        if own:
            own.finish(call)


@contextmanager
def journal_of_a_call(key: str, *, retries_failed: bool, say: Callable[[str], None]) -> Iterator[Path]:
    """Yield the journal's path for the call that has this key. The call has finished if the block raises nothing."""
    root = default_data_folder() / "calls"
    with ExitStack() as stack:
        with _lock, writing_errors(root):
            make_folder(root)
            remove_unused(root)
            own = _own_steps.get((os.getpid(), root)) or _own_steps.setdefault((os.getpid(), root), _Steps(root))
            # Its path makes its jobs' ids, so with a new one it finds no outcome of an earlier call in Redis.
            folder = stack.enter_context(_new_folder(root, key))
            is_retry = retries_failed and own.take_back(key, folder / _JOURNAL)
            if replayed := None if is_retry else own.replay(key, folder / _JOURNAL):
                say(
                    "These answers are those of a process that stopped in a later call, which can so resume. "
                    "The same call once more gives new ones."
                )
            elif not is_retry and (left := next((x for x in sorted(root.glob(f"{key}-*")) if _take(x, stack)), None)):
                shutil.rmtree(folder)
                folder = left
            elif retries_failed and not is_retry:
                say("No results of this call are kept in this process, so every row is run.")
            own.begin(key)
        yield folder / _JOURNAL
        with _lock, suppress(OSError):
            own.keep(folder / _JOURNAL, replayed or f"{time.time_ns()}-{key}")
            shutil.rmtree(folder)
            own.finish(key, has_got_further=not replayed)


@contextmanager
def _existing_steps() -> Iterator[_Steps | None]:
    """Yield the steps of this process, if it has any to lose."""
    with _lock, suppress(OSError):
        yield _own_steps.get((os.getpid(), default_data_folder() / "calls"))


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


def _of_ended_processes(root: Path) -> Iterator[Path]:
    for folder in root.glob("steps-*"):
        with held(folder) as has_ended:
            if has_ended:
                yield folder


def _needed_in(folder: Path, key: str = "*") -> list[Path]:
    """Return the steps that had finished when a call began that has not."""
    latest = max((mark.read_text() for mark in folder.glob(f"{_MARK}*")), default="")
    return [step for step in folder.glob(f"[0-9]*-{key}") if step.name < latest]
