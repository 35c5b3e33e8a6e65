"""The app and the name of a worker that a command starts."""

import os
import socket
import sys

from celery.app.utils import find_app

from forebay.errors import ConfigurationError
from forebay.runtime.app import App, create_app


def load_app(name: str | None) -> App:
    """Return the app in the module that `--app` names, or with no name one for the built-in tasks."""
    if not name:
        return create_app()
    # As with Celery's own command, the app is looked for in the working folder.
    sys.path.insert(0, os.getcwd())  # noqa: PTH109
    try:
        found = find_app(name)
    except ModuleNotFoundError as error:
        if not error.name or not name.startswith(error.name):
            raise
        raise ConfigurationError(f"--app {name}: no module named {error.name!r} here or on the import path") from None
    except AttributeError as error:
        if error.name not in ("app", "celery", name.rpartition(":")[2]):
            raise
        found = None
    if not isinstance(found, App):
        raise ConfigurationError(f"--app {name}: found no app there that forebay.create_app() made")
    return found


def worker_name() -> str:
    """Celery's default name is the host's alone, and Flower shows two workers of one name as one."""
    return f"forebay-{os.getpid()}@{socket.gethostname()}"
