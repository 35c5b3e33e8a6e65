"""Whether this Redis can keep the promise."""

from collections.abc import Iterator, Mapping
from typing import Any

import redis

from forebay.doctor.findings import Finding, ok, problem, warning
from forebay.queue.connection import Redis, server_info
from forebay.redis_url import RedisUrl, parse_redis_url, public_url

_NEARLY_FULL = 0.75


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
    if info.get("cluster_enabled"):
        yield problem("redis", "This is Redis Cluster, which Forebay cannot use", "Use one Redis, or Sentinel.")
    yield _persistence(info, _config(client, "appendfsync"), _config(client, "no-appendfsync-on-rewrite"))
    yield _eviction(info)
    yield _memory(info)
    yield from _replication(info, parse_redis_url(url))


def _config(client: Redis, name: str) -> str | None:
    """Hosted services forbid or rename CONFIG."""
    try:
        return client.config_get(name).get(name)
    except redis.ResponseError:
        return None


def _persistence(info: Mapping[str, Any], fsync: str | None, skips_fsync_in_rewrite: str | None) -> Finding:
    check = "persistence"
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        return problem(check, "Redis's last write to disk failed", "Free its disk, and read Redis's log.")
    if not info.get("aof_enabled"):
        return problem(
            check,
            "appendonly is off, so a restart of Redis loses the jobs accepted since its last snapshot, or all of them",
            "Run CONFIG SET appendonly yes, and put `appendonly yes` in redis.conf.",
        )
    if fsync == "always" and skips_fsync_in_rewrite != "yes":
        return ok(check, "appendonly is on, and every write is synced")
    window = {"everysec": "the last 2 s", None: "the last seconds"}.get(fsync, "about the last 30 s")
    return warning(
        check,
        f"appendonly is on, with appendfsync {fsync or 'hidden'}: a power cut can lose {window} of jobs and outcomes",
        "To close that window set `appendfsync always` and `no-appendfsync-on-rewrite no`.",
    )


def _eviction(info: Mapping[str, Any]) -> Finding:
    policy = info.get("maxmemory_policy", "unknown")
    if policy == "noeviction":
        return ok("eviction", "maxmemory-policy is noeviction")
    return (problem if info.get("maxmemory") else warning)(
        "eviction",
        f"maxmemory-policy is {policy}, so at its maxmemory Redis deletes jobs or results",
        "Run CONFIG SET maxmemory-policy noeviction, and put it in redis.conf.",
    )


def _memory(info: Mapping[str, Any]) -> Finding:
    used, limit = info["used_memory"], info.get("maxmemory")
    if not limit:
        return warning(
            "memory",
            "maxmemory is not set, so a deep backlog can get Redis killed",
            "Set maxmemory to about half of the memory that Redis may have. Then it refuses new jobs instead.",
        )
    found = f"Redis uses {used / 2**20:,.0f} of {limit / 2**20:,.0f} MiB"
    advice = "Raise maxmemory, shorten result_expires, call forget() on results that are read, or purge dead letters."
    if used >= limit:
        return problem("memory", f"{found}, and refuses new jobs", advice)
    if used >= _NEARLY_FULL * limit:
        return warning("memory", f"{found}, and takes new jobs only in the critical lane", advice)
    return ok("memory", found)


def _replication(info: Mapping[str, Any], url: RedisUrl) -> Iterator[Finding]:
    check, replicas, wait_replicas = "replication", info.get("connected_slaves", 0), url.wait_replicas
    if info.get("role") != "master":
        yield problem(check, "This Redis is a replica", "Point redis_url at the master, or at its Sentinels.")
    elif replicas < wait_replicas:
        found = f"wait_replicas is {wait_replicas} and {replicas} are connected, so no job is accepted or started"
        yield problem(check, found, "Bring a replica back, or lower wait_replicas in redis_url.")
    elif wait_replicas:
        yield ok(check, f"Jobs and outcomes wait for {wait_replicas} of {replicas} replicas")
    elif replicas:
        found = "A failover loses what the replica had not yet received"
        yield warning(check, found, "Add ?wait_replicas=1 to redis_url, for producers and workers.")
    elif url.master_name:
        yield warning(check, "The master has no replica, so nothing can take over from it", "Bring a replica back.")
