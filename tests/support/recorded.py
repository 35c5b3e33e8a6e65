"""Replies recorded from real vLLM, which lie beside the checkout and not in it."""

import json

from tests.support.processes import SHARED
from tests.support.programs import lacking


def recorded_text(name):
    path = SHARED / "data" / "vllm-replies" / name
    if not path.exists():
        lacking("the recorded vLLM replies in ../shared")
    return path.read_text()


def recorded(name):
    return json.loads(recorded_text(f"{name}.json"))
