"""Sends critical jobs at a steady rate, and prints each one's seconds. It takes a Redis URL and a duration.

It uses only documented names, so that it also runs on the code of an earlier commit, whose queue has another format.
"""

import asyncio
import sys
import time
from typing import Any

from forebay import create_app

_EVERY_SECONDS = 0.1
_REQUEST = {"messages": [{"role": "user", "content": " the" * 39}], "max_tokens": 16_000, "min_tokens": 16}


async def _seconds_of_one(chat: Any, delay: float) -> float:
    await asyncio.sleep(delay)
    started = time.monotonic()
    job = await chat.submit(_REQUEST, lane="critical", tenant="web")
    await job.wait(timeout=120)
    return time.monotonic() - started


async def main(redis_url: str, seconds: float) -> None:
    with create_app(redis_url=redis_url) as app:
        delays = (number * _EVERY_SECONDS for number in range(int(seconds / _EVERY_SECONDS)))
        print(*await asyncio.gather(*(_seconds_of_one(app.tasks["forebay.chat"], delay) for delay in delays)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], float(sys.argv[2])))
