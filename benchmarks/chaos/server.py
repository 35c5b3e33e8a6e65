"""Replicas of a chat server that writes down each answer before it gives it. No two answers are the same.

It imports no Forebay, since it is a witness. Arguments: the log's path, and a port for each replica.
`POST /mode` with one of `MODES` as its body makes a replica ill, and with `well` ends that.
"""

import asyncio
import random
import sys
import time
import uuid
from pathlib import Path
from typing import TextIO

from aiohttp import web

from benchmarks.chaos.traffic import LARGE_REPLY, LONG_SECONDS, TIMEOUT_SECONDS, kind_of

MODES = ("refuse", "lie", "hang", "crawl")
_STEP_SECONDS = 0.25


class Replica:
    def __init__(self, log: TextIO) -> None:
        self._log = log
        self._mode = "well"
        self._is_moving = asyncio.Event()
        self._is_moving.set()
        self._running = self._tokens = 0

    def app(self) -> web.Application:
        app = web.Application(client_max_size=2**26)
        app.add_routes([web.get("/v1/models", self._models), web.get("/metrics", self._metrics)])
        app.add_routes([web.post("/v1/chat/completions", self._chat), web.post("/mode", self._set_mode)])
        return app

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": "witness"}]})

    async def _metrics(self, _: web.Request) -> web.Response:
        values = {
            "num_requests_running": self._running,
            "num_requests_waiting": 0,
            "generation_tokens_total": self._tokens,
        }
        return web.Response(text="".join(f"vllm:{name} {value}\n" for name, value in values.items()))

    async def _set_mode(self, request: web.Request) -> web.Response:
        self._mode = await request.text()
        self._is_moving.clear() if self._mode == "hang" else self._is_moving.set()
        return web.Response()

    async def _chat(self, request: web.Request) -> web.Response:
        prompt = (await request.json())["messages"][-1]["content"]
        if self._mode == "refuse" or (self._mode == "lie" and prompt != "ping"):
            return web.json_response({"error": {"message": self._mode}}, status=400 if self._mode == "refuse" else 500)
        kind, seconds = kind_of(prompt), random.uniform(0.005, 0.05)
        if kind == "long":
            self._log.write(f"- started {prompt}\n")
        await self._generate(
            LONG_SECONDS if kind == "long" else 2 * TIMEOUT_SECONDS if self._mode == "crawl" else seconds
        )
        answer = uuid.uuid4().hex
        self._log.write(f"{answer} {prompt}\n")
        content = LARGE_REPLY if kind == "large reply" else answer
        choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
        return web.json_response({"id": answer, "model": "witness", "choices": [choice]})

    async def _generate(self, seconds: float) -> None:
        self._running += 1
        try:
            end = time.monotonic() + seconds
            while (left := end - time.monotonic()) > 0:
                await asyncio.sleep(min(left, _STEP_SECONDS))
                await self._is_moving.wait()
                self._tokens += 1
        finally:
            self._running -= 1


async def _serve(log: TextIO, ports: list[str]) -> None:
    for port in ports:
        runner = web.AppRunner(Replica(log).app(), access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", int(port), backlog=4096).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a", buffering=1) as opened:
        asyncio.run(_serve(opened, sys.argv[2:]))
