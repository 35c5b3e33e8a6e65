"""Programs that only some tests need. `.ci/run` installs them all."""

import shutil

import pytest


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")
