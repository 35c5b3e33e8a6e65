"""Keeping prompts out of what Celery logs, sends as events and gives to spans."""

from celery.exceptions import MaxRetriesExceededError
from pydantic_core import InitErrorDetails, PydanticCustomError, ValidationError

from forebay.errors import InferenceError


def withhold_prompts(error: BaseException, seen: set[int] | None = None) -> BaseException:
    """What to raise in place of an exception that leaves a task. A caller still gets the server's message."""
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
    """Pydantic quotes the input, which is a task's argument or a model's answer, and its errors cannot be changed."""
    problems: list[InitErrorDetails] = [
        {"type": PydanticCustomError(problem["type"], problem["msg"]), "loc": problem["loc"], "input": None}
        for problem in error.errors()
    ]
    return ValidationError.from_exception_data(error.title, problems, hide_input=True).with_traceback(
        error.__traceback__
    )
