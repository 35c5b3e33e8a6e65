from functools import partial

import pytest

import forebay
from forebay.local.kept_stacks import close_all
from forebay.simulator.mock import Mock


@pytest.fixture(scope="module")
def _one_mock():
    """One server for a module, so that its calls share a private worker as those of a notebook do."""
    with Mock() as mock:
        yield mock
        close_all()


@pytest.fixture
def mock(_one_mock, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    _one_mock._script.scripted_replies.clear()
    before = len(_one_mock.requests)
    _one_mock.sent = lambda: _one_mock.requests[before:]
    return _one_mock


@pytest.fixture
def run(mock):
    return partial(forebay.run, server=mock.url, model="mock")
