"""Programs that only some tests need. `.ci/run` installs them all."""

import os
import shutil

import pytest


def lacking(what):
    """Skip the test for want of a program or a file. In CI that is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def skip_without(path, what):
    """Return a mark that skips a test if the file is missing. In CI the test runs, and fails for want of it."""
    return pytest.mark.skipif(not path.exists() and not os.environ.get("CI"), reason=f"needs {what}")


def program(name):
    return shutil.which(name) or lacking(f"{name} on PATH")
