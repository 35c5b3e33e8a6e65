"""Sending one request to vLLM and through a gateway, and holding the simulator to vLLM's shapes."""

import json

import pytest

from forebay.protocol.routes import ROUTE_OF_PATH
from forebay.simulator.recorded import RECORDING
from tests.real.record_replies import RECORDERS, send
from tests.support.processes import eventually
from tests.support.samples import REQUESTS, STREAMED, shape_of, tokens_in, tokens_in_stream, total

_OF_THE_MOMENT = ("id", "item_id", "created", "created_at", "metrics")


def lasting(value):
    """A reply without what differs between two calls."""
    if isinstance(value, dict):
        return {name: lasting(each) for name, each in value.items() if name not in _OF_THE_MOMENT}
    return list(map(lasting, value)) if isinstance(value, list) else value


def near(value):
    if isinstance(value, dict):
        return {name: near(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(near, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def check_same_replies(me, server, model, paths):
    """Each route takes its canary, gives through the gateway what it gives directly, and is charged as it says."""
    counts, key = [], {"authorization": f"Bearer {me.key}"}
    for path in paths:
        route = ROUTE_OF_PATH[path]
        assert route.recognizes(send(server, path, route.canary | {"model": model})), path
        for stream in [{}] + [{"stream": True, "stream_include_usage": True}] * (path in STREAMED):
            body = REQUESTS[path] | {"model": model} | stream
            direct, through = send(server, path, body), send(str(me.http.base_url), path, body, key)
            counts.append(tokens_in_stream(through) if stream else tokens_in(through))
            if path.endswith("translations") and not stream:
                assert through.pop("usage") == {"type": "duration", "seconds": 2, "estimated": True}
            assert lasting(through) == near(lasting(direct)), path
    assert all(read for read, _ in counts)
    eventually(lambda: me.used() == total(counts))


def check_recording(kind, server):
    """What the simulator fills in has the shape that this vLLM sends."""
    fresh, kept = lasting(RECORDERS[kind](server)), lasting(json.loads(RECORDING.read_bytes()))

    assert shape_of(fresh) == shape_of({name: kept[name] for name in fresh})
