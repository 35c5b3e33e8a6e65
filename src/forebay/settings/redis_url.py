"""The `redis_url` setting, taken apart. It names one Redis, or the Sentinels that know which Redis is the master."""

from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

_SENTINEL = "+sentinel"
_EXPECTED = (
    "expected a URL such as redis://localhost:6379/0, rediss://:password@host:6380/0 "
    "or redis+sentinel://host-1:26379,host-2:26379/mymaster/0"
)


@dataclass(frozen=True)
class RedisUrl:
    is_tls: bool
    hosts: tuple[tuple[str, int], ...]
    master_name: str | None
    """This is set if the hosts are Sentinels."""
    db: int
    wait_replicas: int
    login: str = field(repr=False)
    """The user and password as they stand in the URL, with the @."""
    options: dict[str, str] = field(repr=False)
    """The options that are passed to redis-py."""
    sentinel_login: dict[str, str] = field(repr=False)

    def of_each_host(self, scheme: str) -> list[str]:
        """Return a URL for each host, without the options."""
        return [
            f"{scheme}://{self.login}{f'[{host}]' if ':' in host else host}:{port}/{self.db}"
            for host, port in self.hosts
        ]

    @property
    def for_redis_py(self) -> str:
        return f"{self.of_each_host('rediss' if self.is_tls else 'redis')[0]}?{urlencode(self.options)}"


@lru_cache(maxsize=64)
def parse_redis_url(url: str) -> RedisUrl:
    """Take the URL apart, or raise ValueError. The error never quotes the URL, since that may hold a password."""
    scheme, _, rest = url.partition("://")
    rest, _, query = rest.partition("?")
    place, _, path = rest.partition("/")
    login, at, hosts = place.rpartition("@")
    scheme = scheme.lower()
    has_sentinels = scheme.endswith(_SENTINEL)
    name, _, db = path.rstrip("/").partition("/") if has_sentinels else ("", "", path.strip("/"))
    is_well_formed = (db or "0").isdecimal() and "#" not in url and (bool(name) if has_sentinels else "," not in hosts)
    if scheme.removesuffix(_SENTINEL) not in ("redis", "rediss") or not is_well_formed:
        raise ValueError(_EXPECTED)

    options = dict(parse_qsl(query))
    replicas = options.pop("wait_replicas", "0")
    if not replicas.isdecimal():
        raise ValueError("wait_replicas is a number of replicas, such as 1")
    sentinel_login = {part: text for part in ("username", "password") if (text := options.pop(f"sentinel_{part}", ""))}
    return RedisUrl(
        is_tls=scheme.startswith("rediss"),
        hosts=tuple(_address(host, 26379 if has_sentinels else 6379) for host in hosts.split(",")),
        master_name=unquote(name) or None,
        db=int(db or 0),
        wait_replicas=int(replicas),
        login=login + at,
        options=options,
        sentinel_login=sentinel_login,
    )


def public_url(url: str) -> str:
    """Return the URL without its user, password and options."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"


def _address(host: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{host}")
        if parts.hostname and parts.port != 0:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise ValueError(_EXPECTED)
