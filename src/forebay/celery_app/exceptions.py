"""Stores a task's exception for its caller and its dead letter, and keeps its text out of logs and events."""

import inspect
import sys
import traceback
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery.exceptions import (
    MaxRetriesExceededError,
    NotRegistered,
    Retry,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
    WorkerLostError,
)
from celery.utils.serialization import UnpickleableExceptionWrapper
from kombu.utils import json as celery_json
from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from forebay import errors
from forebay.errors import InferenceError
from forebay.queue.records import WITHHELD, Cause

_ATTRIBUTES = "exc_attributes"
_LONGEST_MESSAGE = 2000

_CELERYS_OWN = (
    MaxRetriesExceededError,
    NotRegistered,
    SoftTimeLimitExceeded,
    TaskRevokedError,
    TimeLimitExceeded,
    WorkerLostError,
)
_MOST_CAUSES = 20


def cause_of(error: BaseException, *, shows_text: bool) -> Cause:
    kind = type(error).__name__
    if isinstance(error, InferenceError) and error.status is not None:
        said = str(error.message)[:_LONGEST_MESSAGE]
        what = "The server's reply could not be used" if error.status == 200 else f"The server answered {error.status}"
        return Cause(kind, what + f": {said}" * shows_text, said)
    text = ""
    # The exception's own `__str__` may fail.
    with suppress(Exception):
        text = str(error)[:_LONGEST_MESSAGE]
    cause = Cause(kind, text if shows_text or has_own_words(error) or not text else WITHHELD, text=text)
    if error.__traceback__ is None:
        return cause
    whole = _shortened("".join(traceback.format_exception(error)))
    return cause._replace(traceback=whole if shows_text else _shortened(frames_of(error)), whole_traceback=whole)


def _shortened(frames: str) -> str:
    return frames.replace("Traceback (most recent call last):\n", "")[-_LONGEST_MESSAGE:]


def with_attributes(stored: dict[str, Any], error: BaseException) -> dict[str, Any]:
    """Add the exception's attributes to its stored form. Celery stores only `args`, which may not rebuild it."""
    if isinstance(error, ValidationError):
        # It has no `args`, and no constructor that the caller could use.
        return {"exc_type": "ValueError", "exc_message": [str(error)], "exc_module": "builtins"}
    kind = type(error)
    if not inspect.isfunction(kind.__init__) or kind.__module__.startswith(("forebay.", "celery.", "billiard.")):
        return stored
    return stored | {_ATTRIBUTES: json_fields(vars(error))}


def json_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are public and can be written as JSON."""
    kept = {}
    for name, value in fields.items():
        with suppress(TypeError, ValueError, RecursionError):
            if not name.startswith("_") and celery_json.dumps(value):
                kept[name] = value
    return kept


def rebuild_exception(stored: Any, by_celery: Any) -> Any:
    """Rebuild a stored exception without calling its constructor. If that fails, return the one that Celery made."""
    if not isinstance(stored, dict) or _ATTRIBUTES not in stored:
        return by_celery
    try:
        kind: Any = reduce(getattr, stored["exc_type"].split("."), sys.modules[stored["exc_module"]])
    except (KeyError, AttributeError):
        kind = type(by_celery)
    try:
        error = kind.__new__(kind)
        error.args = tuple(stored["exc_message"])
        vars(error).update(stored[_ATTRIBUTES])
        # Fails if it needs an attribute that could not be stored.
        str(error)
    except Exception:
        return by_celery
    return error


def withhold_prompts(error: BaseException, seen: set[int] | None = None) -> BaseException:
    """Return the exception to raise from a task, with prompts hidden. A caller still gets the server's message."""
    seen = set() if seen is None else seen
    if isinstance(error, ValidationError):
        return _without_input(error)
    if id(error) in seen:
        return error
    seen.add(id(error))
    if isinstance(error, InferenceError):
        error.is_withheld = error.status is not None
    elif isinstance(error, MaxRetriesExceededError) and error.args:
        error.args = (str(error.args[0]).partition(" args:")[0],)
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        withhold_prompts(member, seen)
    # Retry and Reject keep their cause in attributes of their own.
    for link in ("__cause__", "__context__", "exc", "reason"):
        inner = getattr(error, link, None)
        if isinstance(inner, BaseException) and (replacement := withhold_prompts(inner, seen)) is not inner:
            setattr(error, link, replacement)
    return error


def _without_input(error: ValidationError) -> ValidationError:
    """Return a copy of the error that does not quote its input, which is a task's argument or a model's answer."""
    problems: list[InitErrorDetails] = [
        {"type": PydanticCustomError(problem["type"], problem["msg"]), "loc": problem["loc"], "input": None}
        for problem in error.errors()
    ]
    return ValidationError.from_exception_data(error.title, problems, hide_input=True).with_traceback(
        error.__traceback__
    )


def has_own_words(error: BaseException) -> bool:
    """Return whether the exception's text is Forebay's or Celery's, and so quotes nothing that a task has handled."""
    if type(error).__module__ != errors.__name__:
        return type(error) in _CELERYS_OWN
    # A task can raise one of Forebay's errors with words of its own, or have Celery raise it for `retry`.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return modules[-1].startswith("forebay.") if modules else not isinstance(error, InferenceError)


def without_text(error: BaseException, seen: frozenset[int] = frozenset()) -> BaseException:
    """Return a stand-in to show, with the class's name, the frames and the causes of the exception but not its text."""
    if isinstance(error, ExceptionWithTraceback):
        error = error.exc
    module, name = type(error).__module__, type(error).__qualname__
    if isinstance(error, UnpickleableExceptionWrapper):
        module, name = error.exc_module, error.exc_cls_name
    seen |= {id(error)}
    shown: BaseException
    if isinstance(error, BaseExceptionGroup):
        members = [without_text(member, seen) for member in error.exceptions]
        shown = _named(module, name, BaseExceptionGroup)(WITHHELD, members)
    else:
        shown = _named(module, name, Exception)(_shown_text(error, seen))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and id(cause) not in seen and len(seen) < _MOST_CAUSES:
        setattr(shown, "__cause__" if error.__cause__ else "__context__", without_text(cause, seen))
    shown.__traceback__ = error.__traceback__
    return shown


def frames_of(error: BaseException) -> str:
    """Return the traceback as Python prints it, without the text of any exception in it."""
    return "".join(traceback.format_exception(without_text(error)))


def _shown_text(error: BaseException, seen: frozenset[int]) -> str:
    if isinstance(error, Retry):
        cause = isinstance(error.exc, BaseException) and id(error.exc) not in seen and without_text(error.exc, seen)
        return f"Retry {error.humanize()}" + (f": {cause!r}" if cause else "")
    if isinstance(error, InferenceError) and error.status is not None:
        return f"HTTP {error.status}; the job's result has the server's message"
    return str(error).partition(" args:")[0] if has_own_words(error) else WITHHELD


@lru_cache(maxsize=1024)
def _named(module: str, name: str, base: type[BaseException]) -> type[BaseException]:
    return type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name})
