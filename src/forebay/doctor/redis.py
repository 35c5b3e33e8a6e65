"""Checks whether this Redis is set up so that it loses no accepted job."""

from collections.abc import Iterator, Mapping
from typing import Any

import redis

from forebay.doctor.findings import Finding, ok, problem, warning
from forebay.queue.admin.durability import evicts, keeps_nothing
from forebay.queue.connection import Redis, server_info
from forebay.settings.redis_url import RedisUrl, parse_redis_url, public_url

_NEARLY_FULL = 0.75
_NO_CONFIG = "This Redis does not take CONFIG from this user."


def check_redis_settings(client: Redis, url: str) -> Iterator[Finding]:
    info = server_info(client, "default")
    if not info:
        yield warning(
            "redis",
            f"Redis at {public_url(url)} answers, but this user may not run INFO",
            "Run the doctor as a user with +info and +config|get, to check persistence, eviction and the version.",
        )
        return
    version = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {info['redis_version']}"
    yield ok("redis", f"{version} at {public_url(url)}")
    fsync = _config(client, "appendfsync")
    yield _persistence(info, fsync, _config(client, "no-appendfsync-on-rewrite"))
    yield _eviction(info, is_managed=fsync is None)
    yield _memory(info, is_managed=fsync is None)
    yield from _replication(info, parse_redis_url(url))


def _config(client: Redis, name: str) -> str | None:
    """Read a setting of Redis, if it allows that. Hosted services forbid or rename CONFIG."""
    try:
        return client.config_get(name).get(name)
    except redis.ResponseError:
        return None


def _how_to_set(name: str, value: str, is_managed: bool) -> str:
    if is_managed:
        return f"{_NO_CONFIG} Set {name} to {value} in your provider's settings, or in redis.conf if it is your own."
    return f"Run CONFIG SET {name} {value}, and put `{name} {value}` in redis.conf."


def _persistence(info: Mapping[str, Any], fsync: str | None, skips_fsync_in_rewrite: str | None) -> Finding:
    check, is_managed = "persistence", fsync is None
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        return problem(check, "Redis's last write to disk failed", "Free its disk, and read Redis's log.")
    if not info.get("aof_enabled"):
        return _without_log(info, is_managed)
    if fsync == "always" and skips_fsync_in_rewrite != "yes":
        return ok(check, "appendonly is on, and every write is synced")
    window = {"everysec": "the last 2 s", None: "the last seconds"}.get(fsync, "about the last 30 s")
    return warning(
        check,
        f"appendonly is on, with appendfsync {fsync or 'hidden'}: a power cut can lose {window} of jobs and outcomes",
        f"{_NO_CONFIG} If your provider offers a sync at every write, choose that."
        if is_managed
        else "To close that window set `appendfsync always` and `no-appendfsync-on-rewrite no`.",
    )


def _without_log(info: Mapping[str, Any], is_managed: bool) -> Finding:
    check = "persistence"
    advice = (
        f"{_NO_CONFIG} Turn on the append-only file (AOF) in your provider's settings, or in redis.conf if it is your "
        "own. Where a provider has none, keep a replica in another zone, with automatic failover."
        if is_managed
        else _how_to_set("appendonly", "yes", is_managed)
    )
    loss = "loses the jobs accepted since its last snapshot, or all of them"
    if "aof_enabled" not in info:
        return warning(check, "Redis does not say whether it keeps its data on disk", advice)
    # A provider fails over before it restarts a master. Elsewhere a master that comes back empty empties its replicas.
    if is_managed and not keeps_nothing(info):
        return warning(check, f"appendonly is off, so a restart of Redis together with its replicas {loss}", advice)
    return problem(check, f"appendonly is off, so a restart of Redis {loss}", advice)


def _eviction(info: Mapping[str, Any], *, is_managed: bool) -> Finding:
    policy, advice = info.get("maxmemory_policy"), _how_to_set("maxmemory-policy", "noeviction", is_managed)
    if policy == "noeviction":
        return ok("eviction", "maxmemory-policy is noeviction")
    if policy is None:
        return warning("eviction", "Redis does not say whether it deletes keys when it is full", advice)
    found = f"maxmemory-policy is {policy}, so at its maxmemory Redis deletes jobs or results"
    return (problem if evicts(info) else warning)("eviction", found, advice)


def _memory(info: Mapping[str, Any], *, is_managed: bool) -> Finding:
    used, limit = info["used_memory"], info.get("maxmemory")
    if not limit and is_managed:
        return warning(
            "memory",
            "Redis shows no maxmemory, so Forebay cannot tell when it is nearly full",
            "Set capacity.bytes to about a quarter of its memory, or maxmemory to half if you can set that.",
        )
    if not limit:
        return warning(
            "memory",
            "maxmemory is not set, so a deep backlog can get Redis killed",
            "Set maxmemory to about half of the memory that Redis may have. Then it refuses new jobs instead.",
        )
    found = f"Redis uses {used / 2**20:,.0f} of {limit / 2**20:,.0f} MiB"
    more = "Move to a larger instance" if is_managed else "Raise maxmemory"
    advice = f"{more}, shorten result_expires, call forget() on results that are read, or purge dead letters."
    if used >= limit:
        return problem("memory", f"{found}, and refuses new jobs", advice)
    if used >= _NEARLY_FULL * limit:
        return warning("memory", f"{found}, and takes new jobs only in the critical lane", advice)
    return ok("memory", found)


def _replication(info: Mapping[str, Any], url: RedisUrl) -> Iterator[Finding]:
    check, replicas, wait_replicas = "replication", info.get("connected_slaves", 0), url.wait_replicas
    if info.get("role", "master") != "master":
        yield problem(check, "This Redis is a replica", "Point redis_url at the master, or at its Sentinels.")
    elif replicas < wait_replicas:
        found = f"wait_replicas is {wait_replicas} and {replicas} are connected, so no job is accepted or started"
        yield problem(check, found, "Bring a replica back, or lower wait_replicas in redis_url.")
    elif wait_replicas:
        yield ok(check, f"Jobs and outcomes wait for {wait_replicas} of {replicas} replicas")
    elif replicas:
        found = "A failover loses what the replica had not yet received"
        yield warning(check, found, "If this Redis takes WAIT, add ?wait_replicas=1 to redis_url everywhere.")
    elif url.master_name:
        yield warning(check, "The master has no replica, so nothing can take over from it", "Bring a replica back.")
