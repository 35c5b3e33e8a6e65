"""No queue: a script on OpenAI's SDK with its aiohttp extra, from a file of bodies to a file of replies."""

import asyncio
import json
import sys
from pathlib import Path
from typing import TextIO

import openai

from benchmarks.peers import work


async def _run(rows: TextIO, output: TextIO) -> None:
    http = openai.DefaultAioHttpClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=f"{work.server_url()}/v1", api_key="unused", http_client=http) as client:

        async def work_off() -> None:
            for row in map(json.loads, rows):
                reply = await client.chat.completions.create(**row["body"])
                line = {"custom_id": row["custom_id"], "response": {"body": reply.to_dict()}}
                print(json.dumps(line), file=output)

        await asyncio.gather(*(work_off() for _ in range(work.IN_FLIGHT)))


if __name__ == "__main__":
    with Path(sys.argv[1]).open() as source, Path(sys.argv[2]).open("w") as target:
        asyncio.run(_run(source, target))
