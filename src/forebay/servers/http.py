"""All HTTP to inference servers. It turns the errors of httpx and aiohttp into Forebay's own."""

import asyncio
import ipaddress
import json
import os
import secrets
import socket
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple, cast

import aiohttp
import httpx
from httpx._utils import URLPattern, get_environment_proxies
from httpx_aiohttp import AiohttpTransport
from pydantic import SecretStr

from forebay import errors
from forebay.protocol.audio import as_file
from forebay.protocol.requests import Body, encode
from forebay.protocol.routes import Route
from forebay.settings import HttpSettings

_SHORTEST_SECRET = 8
# No caller learns the boundary, and so no recording can hold fields of its own.
_FORM_HEADERS = {"content-type": f"multipart/form-data; boundary={secrets.token_hex(16)}"}


class _Form(bytes):
    """The content of a request that is a form, where that of any other is JSON."""


def encoded(route: Route, body: Body) -> bytes:
    """Return the content of a request to the route."""
    if not route.takes_audio:
        return encode(body)
    fields = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in body.items()}
    file = as_file(fields.pop("file"))
    # A form has no null, and vLLM looks for a list under its name with brackets.
    data = {
        f"{name.removesuffix('[]')}[]" if isinstance(value, list) else name: value
        for name, value in json.loads(encode(fields)).items()
        if value is not None
    }
    try:
        return _Form(httpx.Request("POST", "", data=data, files={"file": file}, headers=_FORM_HEADERS).read())
    except (TypeError, UnicodeError):
        raise errors.SerializationFailed("A form takes only valid text, numbers, and lists of those") from None


class HttpReply(NamedTuple):
    status_code: int
    headers: Mapping[str, str]
    content: bytes


def body_of(reply: httpx.Response) -> AsyncIterable[bytes]:
    """Return a reply's body. It skips httpx's decoding where it can, as that costs as much as parsing the answer."""
    return reply.aiter_bytes() if "content-encoding" in reply.headers else cast(AsyncIterable[bytes], reply.stream)


class HttpPool:
    """One pool of connections for all servers. It has no limit of its own, since permits are the limit.

    Requests go straight to httpx's transport. Its client would add cookies, redirects and logins, which are not wanted.
    """

    def __init__(self, settings: HttpSettings) -> None:
        self._limits = httpx.Limits(max_connections=None, keepalive_expiry=settings.keepalive_seconds)
        check_tls_files(settings)
        self._transports: dict[tuple[str | None, bool], AiohttpTransport] = {}
        self.is_closed = False
        self._settings = settings

    def connection(self, url: str, api_key: SecretStr | None = None, *, named: str | None = None) -> "ServerConnection":
        """Return a connection to a server. If `url` is an address of a name, `named` has that name, for NO_PROXY."""
        return ServerConnection(self, self._settings, url, api_key, (url, named or url))

    def transport_for(self, urls: Sequence[str]) -> tuple[AiohttpTransport, str]:
        """Return the pool that reaches a server, and words that name its proxy if it has one."""
        try:
            address = proxy_for(*urls)
            proxy = httpx.Proxy(address) if address else None
        except (ValueError, httpx.InvalidURL):
            raise unreachable(urls[0], "HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY is malformed") from None
        if proxy and proxy.url.scheme not in ("http", "https"):
            raise unreachable(urls[0], "the environment gives a SOCKS proxy. Name the server in NO_PROXY")
        key = address, urls[0].startswith("https:") or bool(proxy and proxy.url.scheme == "https")
        if key not in self._transports:
            # Loading the trusted certificates takes 25 ms, so plain HTTP gets a context that trusts none.
            tls = tls_context(self._settings) if key[1] else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._transports[key] = AiohttpTransport(limits=self._limits, verify=tls, proxy=proxy)
        return self._transports[key], f", through the proxy {proxy.url}" if proxy else ""

    async def close(self) -> None:
        self.is_closed = True
        for transport in list(self._transports.values()):
            await transport.aclose()


class ServerConnection:
    """Sends requests to one server. It alone holds the server's key, and follows no redirect that could leak it."""

    def __init__(
        self, http: HttpPool, settings: HttpSettings, url: str, api_key: SecretStr | None, names: Sequence[str]
    ) -> None:
        self.url = url
        self._names = names
        self._transport: AiohttpTransport | None = None
        self._through = ""
        self._http = http
        self._settings = settings
        self._urls: dict[str, httpx.URL] = {}
        self._timeouts = {"timeout": {"connect": settings.connect_seconds, "read": settings.read_seconds}}
        self._no_read_timeout = {"timeout": {"connect": settings.connect_seconds}}
        self.use_key(api_key)

    def use_key(self, api_key: SecretStr | None) -> None:
        self._key = api_key.get_secret_value() if api_key else ""
        self._headers = httpx.Headers({"content-type": "application/json", "user-agent": "forebay"})
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"

    async def send(self, path: str, content: bytes | None, timeout: float | None, *, setting: str = "") -> HttpReply:
        """POST `content`, or GET without. `timeout` covers the whole exchange, and with None silence has no limit."""
        try:
            async with asyncio.timeout(timeout), self.open(path, content, {}, is_patient=not timeout) as reply:
                return HttpReply(reply.status_code, reply.headers, b"".join([piece async for piece in body_of(reply)]))
        except TimeoutError:
            limit = f"{setting}, {timeout:g} s" if setting else f"{timeout:g} s"
            raise errors.GenerationTimeout(f"No whole reply from {self.url}{path} within {limit}") from None

    @asynccontextmanager
    async def open(
        self, path: str, content: bytes | None, headers: Mapping[str, str], *, is_patient: bool = False
    ) -> AsyncIterator[httpx.Response]:
        """Yield a reply whose body is yet to be read. Leaving before its end closes the connection."""
        try:
            request = self._request(path, content, headers, is_patient)
            if self._transport is None:
                self._transport, self._through = self._http.transport_for(self._names)
            reply = await self._transport.handle_async_request(request)
            try:
                if reply.status_code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                    raise unreachable(self.url, f"HTTP 407{self._through}")
                yield reply
            finally:
                await reply.aclose()
        except httpx.ConnectTimeout:
            reason = f"no connection within http.connect_seconds, {self._settings.connect_seconds:g} s{self._through}"
            raise unreachable(self.url, reason, errors.ConnectionTimeout) from None
        except httpx.ReadTimeout:
            limit = f"http.read_seconds, {self._settings.read_seconds:g} s"
            raise errors.ReadTimeout(f"{self.url} was silent for {limit}") from None
        except (httpx.HTTPError, aiohttp.ClientError) as error:
            raise self._broken(error) from None
        except httpx.InvalidURL as error:
            raise unreachable(self.url, str(error), errors.DnsResolutionFailed) from None

    def without_key(self, content: bytes) -> bytes:
        """Return the content with the key blanked out. Some gateways quote a key that they refuse, and errors are
        stored."""
        return content.replace(self._key.encode(), b"[key]") if len(self._key) >= _SHORTEST_SECRET else content

    def _request(self, path: str, content: bytes | None, headers: Mapping[str, str], is_patient: bool) -> httpx.Request:
        if self._http.is_closed:
            raise unreachable(self.url, "the client is closed")
        if path not in self._urls:
            self._urls[path] = httpx.URL(self.url + path)
        # Given a stream, httpx leaves Host and Content-Length to aiohttp, which is quicker at them.
        request = httpx.Request(
            "GET" if content is None else "POST",
            self._urls[path],
            stream=httpx.ByteStream(content or b""),
            headers=self._headers,
            extensions=self._no_read_timeout if is_patient else self._timeouts,
        )
        request.read()
        if headers:
            request.headers.update(headers)
        if isinstance(content, _Form):
            request.headers.update(_FORM_HEADERS)
        return request

    def _broken(self, error: Exception) -> errors.InferenceError:
        # The transport calls a connection that broke later a ConnectError too, so the cause decides.
        cause = error.__cause__
        if isinstance(cause, aiohttp.ClientConnectorCertificateError):
            reason = getattr(cause.certificate_error, "verify_message", None) or cause.certificate_error
            return unreachable(self.url, f"bad certificate: {reason}. See http.ca_file", errors.TlsError)
        if isinstance(refusal := cause or error, aiohttp.ClientHttpProxyError):
            return unreachable(self.url, f"HTTP {refusal.status}{self._through}")
        if not isinstance(cause, aiohttp.ClientConnectorError):
            return errors.ConnectionLost(f"The connection to {self.url} broke: {error}")
        below = cause.os_error
        if isinstance(below, ssl.SSLError):
            return unreachable(self.url, f"TLS failed: {below.reason}", errors.TlsError)
        if isinstance(cause, aiohttp.ClientConnectorDNSError) or isinstance(below, socket.gaierror):
            reason = f"the name has no address: {below.strerror}{self._through}"
            return unreachable(self.url, reason, errors.DnsResolutionFailed)
        reason = os.strerror(below.errno) if below.errno else str(below) or type(below).__name__
        return unreachable(self.url, reason + self._through)


def check_tls_files(settings: HttpSettings) -> None:
    """Raise ConfigurationError if a certificate or a key that the settings name cannot be loaded."""
    if settings.ca_file or settings.cert_file:
        tls_context(settings)


def tls_context(settings: HttpSettings) -> ssl.SSLContext:
    name = "ca_file"
    try:
        if settings.ca_file and settings.verify:
            context = ssl.create_default_context(cafile=settings.ca_file)
        else:
            context = httpx.create_ssl_context(verify=settings.verify)
        name = "cert_file or http.key_file"
        if settings.cert_file:
            # With no password given, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError as error:
        reason = "it is not PEM, or has a password" if isinstance(error, ssl.SSLError) else error.strerror
        raise errors.ConfigurationError(f"Bad setting http.{name}: {reason}") from None
    return context


def unreachable(
    server: str, reason: str, kind: type[errors.ServerUnreachable] = errors.ServerUnreachable
) -> errors.ServerUnreachable:
    return kind(f"Inference server unreachable at {server} ({reason})")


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
