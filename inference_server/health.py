"""/health, which is 200 only if both the engine and the GPUs answer. While the model loads the port is closed."""

import asyncio
import json

from inference_server.asgi import App, Message, Scope, Send
from inference_server.gpu_memory import GpuLost, Gpus, Memory

_ENGINE_PATIENCE_SECONDS = 3


def model_name(scope: Scope) -> str:
    arguments = scope["app"].state.args
    return str((arguments.served_model_name or [arguments.model])[0])


async def answer_health(app: App, gpus: Gpus, scope: Scope, send: Send) -> None:
    engine_problem, (gpu_problem, memory) = await asyncio.gather(_engine_problem(app, scope), _read_gpus(gpus))
    problem = gpu_problem or engine_problem
    body = {
        "status": "unhealthy" if problem else "healthy",
        "model": model_name(scope),
        "gpu_memory_used_gb": round(sum(gpu.used for gpu in memory) / 2**30, 2) if memory else None,
        "gpu_memory_total_gb": round(sum(gpu.total for gpu in memory) / 2**30, 2) if memory else None,
    }
    content = json.dumps(body | ({"reason": problem} if problem else {})).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
    await send({"type": "http.response.start", "status": 503 if problem else 200, "headers": headers})
    await send({"type": "http.response.body", "body": content})


async def _read_gpus(gpus: Gpus) -> tuple[str | None, list[Memory]]:
    try:
        return None, await gpus.memory()
    except GpuLost as error:
        return str(error), []


async def _engine_problem(app: App, scope: Scope) -> str | None:
    """Ask vLLM's own /health, which knows whether the engine's process lives."""
    replies: list[Message] = []

    async def receive() -> Message:
        # The request has no body, and its caller does not hang up.
        return await asyncio.Future()

    async def send(message: Message) -> None:
        replies.append(message)

    try:
        await asyncio.wait_for(app({**scope, "method": "GET"}, receive, send), _ENGINE_PATIENCE_SECONDS)
    except Exception as error:
        return f"the engine does not answer ({type(error).__name__})"
    return None if replies and replies[0]["status"] == 200 else "the engine is dead"
