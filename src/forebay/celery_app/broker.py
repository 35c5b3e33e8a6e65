"""Turns `redis_url` into the settings that kombu needs to reach the same Redis."""

import ssl
import uuid
from typing import Any

from forebay.queue.connection import SOCKET_TIMEOUT_SECONDS, tls_options
from forebay.settings.redis_url import RedisUrl

TIMEOUTS = {"socket_connect_timeout": 3, "socket_timeout": SOCKET_TIMEOUT_SECONDS}

_CERT_REQS = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL}


_handles: dict[str, str] = {}


def handle_of(redis_url: str) -> str:
    """Return a token that stands for the URL in the transport's options, which `inspect` and Flower show unmasked."""
    return _handles.setdefault(redis_url, uuid.uuid4().hex)


def url_of(handle: str) -> str:
    return next(url for url, known in tuple(_handles.items()) if known == handle)


def broker_urls(parts: RedisUrl, scheme: str = "redis") -> list[str]:
    """Return a URL for each host, with semicolons escaped. kombu splits a URL at one, even in a password."""
    return [url.replace(";", "%3B") for url in parts.of_each_host(scheme)]


def broker_tls(parts: RedisUrl, *, with_password: bool = True) -> dict[str, Any] | bool:
    """Return the value for `broker_use_ssl`. Given a rediss:// URL instead, kombu would not check the certificate."""
    options = {name: value for name, value in tls_options(parts).items() if with_password or name != "ssl_password"}
    return parts.is_tls and options | {
        "ssl_cert_reqs": _CERT_REQS.get(options.get("ssl_cert_reqs", ""), ssl.CERT_REQUIRED)
    }
