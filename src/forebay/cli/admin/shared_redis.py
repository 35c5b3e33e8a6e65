"""Connects an operator's command to the shared Redis."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from forebay.errors import ConfigurationError, InvalidJob

if TYPE_CHECKING:
    from forebay.queue.connection import Redis


@contextmanager
def shared_redis(redis_url: str | None) -> Iterator["Redis"]:
    from forebay.queue.connection import check_redis, connect, translated_errors
    from forebay.settings import load_settings

    url = load_settings(redis_url=redis_url).shared_redis_url
    check_redis(url)
    with translated_errors(url), connect(url) as client:
        yield client


def checked(what: str, name: str) -> str:
    """Return a name from the command line, or refuse it as bad usage if no job could have it."""
    from forebay.queue.records import check_name

    try:
        return check_name(what, name)
    except InvalidJob as error:
        raise ConfigurationError(str(error)) from None
