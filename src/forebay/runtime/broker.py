"""From `redis_url` to the settings that kombu wants for the same Redis."""

import ssl
from typing import Any, NamedTuple

from forebay.queue.connection import SOCKET_TIMEOUT_SECONDS, sentinel_options, tls_options
from forebay.redis_url import parse_redis_url

_CERT_REQS = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}


class Broker(NamedTuple):
    url: str
    transport_options: dict[str, Any]
    use_ssl: dict[str, Any] | bool
    has_sentinels: bool


def broker_of(redis_url: str) -> Broker:
    parts = parse_redis_url(redis_url)
    options: dict[str, Any] = {"socket_connect_timeout": 3, "socket_timeout": SOCKET_TIMEOUT_SECONDS}
    if parts.master_name:
        # kombu tells connections apart by their options as JSON, which a Retry is not.
        options |= {"master_name": parts.master_name, "sentinel_kwargs": sentinel_options(parts) | {"retry": None}}
    # kombu alone among the clients skips the check of the certificate unless it is asked for. It does that for a
    # rediss:// URL whatever else is set, so TLS is turned on by the setting and not by the scheme.
    tls = tls_options(parts)
    tls["ssl_cert_reqs"] = _CERT_REQS.get(tls.get("ssl_cert_reqs", "required"), ssl.CERT_REQUIRED)
    urls = parts.of_each_host("sentinel" if parts.master_name else "redis")
    return Broker(
        ";".join(url.replace(";", "%3B") for url in urls), options, parts.is_tls and tls, bool(parts.master_name)
    )
