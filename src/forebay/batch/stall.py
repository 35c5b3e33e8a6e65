"""Saying why a batch makes no progress."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

from forebay.queue.admin.explain import explain
from forebay.queue.admin.status import read_status
from forebay.queue.connection import REDIS_ERRORS, Redis, connect

_LOOK_SECONDS = 3
_SLOW_LOOKS = 10
"""A full or busy server is reported only after this many checks, since an answer may well take that long."""
_ORDINARY = ("stock", "slots")


async def watch(
    redis_url: str, progress: Callable[[], int], oldest_job_id: Callable[[], str | None], say: Callable[[str], None]
) -> None:
    """Report each new cause while `progress` stands still. It never returns."""
    told: set[str] = set()
    done, looks = progress(), 0
    with connect(redis_url) as client:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            looks, done = looks + 1 if progress() == done else 0, progress()
            if not looks:
                told &= {"slow"}
            elif job_id := oldest_job_id():
                # The feeder says when Redis is away.
                with suppress(*REDIS_ERRORS):
                    causes = await asyncio.to_thread(_causes, client, job_id, is_long=looks >= _SLOW_LOOKS)
                    if news := [text for cause, text in causes.items() if cause not in told]:
                        say(f"Nothing has ended for {looks * _LOOK_SECONDS} s. {' '.join(news)}")
                    told |= causes.keys()


def _causes(client: Redis, job_id: str, *, is_long: bool) -> dict[str, str]:
    found = explain(client, job_id)
    causes: dict[str, str] = {
        reason.cause: _in_a_batch(reason.text) for reason in found.reasons if reason.cause not in _ORDINARY
    }
    for server in read_status(client).servers:
        if server.problem:
            causes[server.url] = f"{server.url}: {' '.join(server.problem.split()).rstrip('.')}."
    return causes or ({"slow": "The oldest job waits for a server's answer, or for room there."} if is_long else {})


def _in_a_batch(reason: str) -> str:
    """Reword what `forebay why` says of one job. The servers' problems follow here, so it need not point to them."""
    named = re.sub(r"^It(s)? ", lambda found: "The oldest job's " if found[1] else "The oldest job ", reason)
    return named.removesuffix(" `forebay status` shows each.")
