"""`forebay why`."""

from typing import Annotated

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import checked, shared_redis
from forebay.cli.output import say, say_json


def why(
    job_id: Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")],
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Say why a job is waiting, what is ahead of it, and about when it will start."""
    from forebay.queue.admin.explain import explain

    checked("id", job_id)
    with shared_redis(redis_url) as client:
        found = explain(client, job_id)
    if as_json:
        say_json(found.model_dump())
    else:
        say("\n".join(found.in_words()))
    raise typer.Exit(found.stage == "unknown")
