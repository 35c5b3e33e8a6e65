"""Replies recorded from real vLLM, which lie beside the checkout and not in it."""

import json

import pytest

from tests.support.processes import SHARED


def recorded_text(name):
    path = SHARED / "data" / "vllm-replies" / name
    if not path.exists():
        pytest.skip("needs the recorded vLLM replies in ../shared")
    return path.read_text()


def recorded(name):
    return json.loads(recorded_text(f"{name}.json"))
