"""The faults that real vLLM cannot be made to show at will. tests/real has the middleware inside vLLM."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import REGISTRY

from inference_server.middleware import Middleware

VLLM = SimpleNamespace(state=SimpleNamespace(args=SimpleNamespace(model="/mnt/models", served_model_name=["m"])))


@pytest.fixture
def ask():
    made = []

    def ask(inner, method, path):
        middleware = Middleware(inner)
        made.append(middleware)

        async def main():
            transport = httpx.ASGITransport(lambda scope, *io: middleware({**scope, "app": VLLM}, *io), False)
            async with httpx.AsyncClient(transport=transport, base_url="http://vllm") as client, asyncio.timeout(5):
                return await client.request(method, path)

        return asyncio.run(main())

    yield ask
    for middleware in made:
        REGISTRY.unregister(middleware._failures)
        REGISTRY.unregister(middleware._memory)


def answering(status, *chunks):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": status})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return app


async def hanging(*_):
    await asyncio.Future()


async def crashing(*_):
    raise RuntimeError


@pytest.mark.parametrize("engine", [answering(503), hanging, crashing], ids=["dead", "hangs", "crashes"])
def test_health_is_503_within_five_seconds_when_the_engine_is_not_well(ask, engine):
    reply = ask(engine, "GET", "/health")

    assert (reply.status_code, reply.json()["status"], reply.json()["model"]) == (503, "unhealthy", "m")


def test_with_no_gpu_to_watch_the_memory_is_null(ask):
    assert ask(answering(200), "GET", "/health").json() == {
        "status": "healthy",
        "model": "m",
        "gpu_memory_used_gb": None,
        "gpu_memory_total_gb": None,
    }


@pytest.mark.parametrize(
    ("engine", "status", "count"),
    [
        (answering(200, b'data: {"id": 1}\n\n', b'data: {"error": {}}\n\n', b"data: [DONE]\n\n"), "stream", 1),
        (answering(200, b'data: {"text": "data: {\\"error\\""}\n\n'), "stream", None),
        (crashing, "500", 1),
    ],
)
def test_a_failure_that_no_status_shows_is_counted(ask, engine, status, count):
    ask(engine, "POST", "/v1/completions")

    assert REGISTRY.get_sample_value("vllm:request_failure_total", {"model_name": "m", "status": status}) == count
