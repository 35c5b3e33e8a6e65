"""Runs all the checks in turn. One that cannot be made does not stop the others."""

from collections.abc import Iterator
from typing import Any

from forebay.doctor.findings import Finding, problem
from forebay.doctor.redis import check_redis_settings
from forebay.doctor.servers import check_servers
from forebay.doctor.workers import check_queues, check_settings, check_workers
from forebay.errors import ConfigurationError, ForebayError, RedisUnreachable
from forebay.queue.admin.status import read_status
from forebay.queue.connection import check_redis, connect, translated_errors
from forebay.settings import load_settings

_REDIS_ADVICE: dict[type[ForebayError], str] = {
    RedisUnreachable: "Start Redis, or correct the address, user and password in redis_url.",
    ConfigurationError: "Point redis_url at one Redis of 6.2 or later, or at Valkey, and check the URL's options.",
}
_ACL_ADVICE = "Use the master of one Redis, as a user with at least: ~* &* +@all -@dangerous"


def examine(**flags: Any) -> Iterator[Finding]:
    try:
        settings = load_settings(**flags)
    except ConfigurationError as error:
        for line in str(error).splitlines():
            yield problem("settings", line, "Correct it. Nothing starts until then.", error.exit_code)
        return
    yield from check_settings(settings)

    url, status = settings.shared_redis_url, None
    try:
        check_redis(url)
        with translated_errors(url), connect(url) as client:
            yield from check_redis_settings(client, url)
            status = read_status(client)
    except ForebayError as error:
        yield problem("redis", str(error), _REDIS_ADVICE.get(type(error), _ACL_ADVICE), error.exit_code)

    yield from check_servers(settings, status)
    if status:
        yield from check_workers(status)
        yield from check_queues(status)
