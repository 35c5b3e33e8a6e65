"""Which proxy, if any, the environment gives for a server."""

import ipaddress

import httpx
from httpx._utils import URLPattern, get_environment_proxies


def proxy_for(*urls: str) -> str | None:
    """Return the proxy that httpx would use, or None if any of these names for one server is to be reached directly."""
    # httpx applies these rules only inside its client, and requests go straight to its transport.
    rules = sorted(
        ((URLPattern(pattern), proxy) for pattern, proxy in get_environment_proxies().items()), key=lambda rule: rule[0]
    )
    chosen = [
        None if _is_loopback(url.host) else next((proxy for pattern, proxy in rules if pattern.matches(url)), None)
        for url in map(httpx.URL, urls if rules else ())
    ]
    return chosen[0] if chosen and all(chosen) else None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.rstrip('.')}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified
