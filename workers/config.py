"""Points the deployment at `forebay.toml`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from forebay.errors import ConfigurationError

T = TypeVar("T")


def or_exit(create: Callable[[], T]) -> T:
    """Make an app from the deployment's settings. Celery's command would wrap a bad one in a traceback."""
    os.environ.setdefault("FOREBAY_CONFIG", str(Path(__file__).with_name("forebay.toml")))
    try:
        return create()
    except ConfigurationError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
