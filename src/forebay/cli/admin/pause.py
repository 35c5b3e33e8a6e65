"""`forebay pause` and `forebay resume`."""

from typing import Annotated

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import checked, shared_redis
from forebay.cli.output import say, say_json

Queue = Annotated[str, typer.Argument(metavar="QUEUE", help="A Celery queue.")]


def pause(queue: Queue = "forebay", as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Start no more jobs from a queue. Running jobs go on, and new ones are still accepted."""
    _set(queue, as_json, redis_url, is_paused=True)


def resume(queue: Queue = "forebay", as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """End a pause."""
    _set(queue, as_json, redis_url, is_paused=False)


def _set(queue: str, as_json: bool, redis_url: str | None, *, is_paused: bool) -> None:
    from forebay.queue.admin import controls
    from forebay.queue.admin.status import read_status

    checked("queue", queue)
    with shared_redis(redis_url) as client:
        known = [state.name for state in read_status(client).queues]
        has_changed = controls.pause(queue, is_paused=is_paused).run(client)
    if as_json:
        say_json({"queue": queue, "is_paused": is_paused, "has_changed": has_changed})
        return
    if is_paused:
        say(f"The queue {queue} is paused." if has_changed else f"The queue {queue} was paused already.")
    else:
        say(f"The queue {queue} runs again." if has_changed else f"The queue {queue} was not paused.")
    if queue not in known:
        say(f"It has no job and no worker at the moment. The queues in use: {', '.join(known)}")
