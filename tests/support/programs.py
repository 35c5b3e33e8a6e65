"""Programs that only some tests need. `.ci/run` installs them all."""

import os
import shutil

import pytest


def lacking(what):
    """Skip the test for want of something that `.ci/run` installs. In CI that is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    return shutil.which(name) or lacking(f"{name} on PATH")
