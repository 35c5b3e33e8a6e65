"""A server that sends exactly the bytes that a test gives it. Discovery and canaries get honest answers."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

from forebay.protocol.routes import CHAT, RESPOND

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def reply(status, body, kind="application/json", **headers):
    content = (body if isinstance(body, str) else json.dumps(body)).encode()
    lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | {"content-type": kind}).items())
    return (
        f"HTTP/1.1 {status} X\r\n{lines}content-length: {len(content)}\r\nconnection: close\r\n\r\n".encode() + content
    )


def event(text, finish_reason=None, index=0):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n".encode()


FINE = reply(200, {"choices": [{"message": {"content": "fine"}}]})


@asynccontextmanager
async def raw_server(*answers, tls=None):
    """Each answer is bytes, or a coroutine function of the writer. The last is given again and again."""
    seen = SimpleNamespace(url="", bodies=[], heads=[])
    handlers = set()

    async def answer(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        seen.heads.append(head)
        if head.startswith("get"):
            return reply(200, {"data": [{"id": "m"}]}) if "/v1/models" in head else reply(405, {})
        body = json.loads(await reader.readexactly(int(head.split("content-length: ")[1].split()[0])))
        if body == {"model": "m", **CHAT.canary}:
            return FINE
        if body == {"model": "m", **RESPOND.canary}:
            return reply(200, {"output": []})
        seen.bodies.append(body)
        given = answers[min(len(seen.bodies), len(answers)) - 1]
        return given if isinstance(given, bytes) else await given(writer)

    async def serve(reader, writer):
        handlers.add(asyncio.current_task())
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                writer.write(await answer(reader, writer) or b"")
                await writer.drain()
        finally:
            writer.transport.abort() if tls else writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    seen.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield seen
    finally:
        server.close()
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers)


async def until(simulator, condition):
    await asyncio.to_thread(simulator.wait_until, condition)
