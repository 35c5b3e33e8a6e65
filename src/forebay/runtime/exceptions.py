"""A task's exception on its way to the caller and to its dead letter."""

import inspect
import sys
import traceback
from contextlib import suppress
from functools import reduce
from typing import Any

from kombu.utils import json as celery_json
from pydantic import ValidationError

from forebay.errors import InferenceError
from forebay.queue.records import WITHHELD, Cause
from forebay.runtime.privacy import frames_of, has_own_words

_ATTRIBUTES = "exc_attributes"
_LONGEST_MESSAGE = 2000


def cause_of(error: BaseException, *, shows_text: bool) -> Cause:
    kind = type(error).__name__
    if isinstance(error, InferenceError) and error.status is not None:
        said = str(error.message)[:_LONGEST_MESSAGE]
        return Cause(kind, f"The server answered {error.status}" + f": {said}" * shows_text, said)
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
    """Celery stores only `args`, from which an exception with its own constructor cannot be made again."""
    if isinstance(error, ValidationError):
        # It has no `args`, and no constructor that the caller could use.
        return {"exc_type": "ValueError", "exc_message": [str(error)], "exc_module": "builtins"}
    kind = type(error)
    if not inspect.isfunction(kind.__init__) or kind.__module__.startswith(("forebay.", "celery.", "billiard.")):
        return stored
    return stored | {_ATTRIBUTES: json_fields(vars(error))}


def json_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Those that are public and can be stored."""
    kept = {}
    for name, value in fields.items():
        with suppress(TypeError, ValueError, RecursionError):
            if not name.startswith("_") and celery_json.dumps(value):
                kept[name] = value
    return kept


def rebuild_exception(stored: Any, by_celery: Any) -> Any:
    """The exception as it was raised, made without calling its constructor. Failing that, what Celery made of it."""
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
