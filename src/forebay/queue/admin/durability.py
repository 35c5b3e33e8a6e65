"""What a Redis's own settings mean for the jobs that it accepts. The figures are those of its INFO."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from forebay.queue.connection import REDIS_ERRORS, connect, server_info
from forebay.settings.redis_url import public_url

logger = logging.getLogger(__name__)


def keeps_nothing(info: Mapping[str, Any]) -> bool:
    """Return whether it says that it has neither an append-only file nor a replica."""
    return info.get("aof_enabled") == 0 and not info.get("connected_slaves")


def evicts(info: Mapping[str, Any]) -> bool:
    """Return whether it deletes keys when it is full. A managed one has a limit even where it shows none."""
    return info.get("maxmemory_policy", "noeviction") != "noeviction" and info.get("maxmemory") != 0


def warn_unless_durable(url: str) -> None:
    with suppress(*REDIS_ERRORS), connect(url) as client:
        info, advice = server_info(client, "default"), "`forebay doctor` says what to change."
        if keeps_nothing(info):
            cause = "has appendonly off and no replica, so a restart of it loses accepted jobs"
            logger.warning("Redis at %s %s. %s", public_url(url), cause, advice)
        if evicts(info):
            cause = f"has maxmemory-policy {info['maxmemory_policy']}, so when it is full it deletes jobs or results"
            logger.warning("Redis at %s %s. %s", public_url(url), cause, advice)
