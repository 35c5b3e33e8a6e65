"""A chat server that writes down each answer before it gives it. No two answers are the same.

It imports no Forebay, since it is a witness. Arguments: the port, and the log's path.
"""

import asyncio
import random
import sys
import uuid
from pathlib import Path
from typing import TextIO

from aiohttp import web


def make_app(log: TextIO) -> web.Application:
    async def models(_: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": "witness"}]})

    async def chat(request: web.Request) -> web.Response:
        prompt = (await request.json())["messages"][-1]["content"]
        await asyncio.sleep(random.uniform(0.005, 0.05))
        answer = uuid.uuid4().hex
        log.write(f"{answer} {prompt}\n")
        choice = {"index": 0, "message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
        return web.json_response({"id": answer, "model": "witness", "choices": [choice]})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    return app


if __name__ == "__main__":
    with Path(sys.argv[2]).open("a", buffering=1) as opened:
        web.run_app(make_app(opened), host="127.0.0.1", port=int(sys.argv[1]), access_log=None, backlog=4096)
