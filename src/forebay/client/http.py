"""The one seam to the network. Below it are httpx and aiohttp; above it, only Forebay's errors."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple, cast

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport
from pydantic import SecretStr

from forebay import errors
from forebay.settings import HttpSettings

_SHORTEST_SECRET = 8


class Reply(NamedTuple):
    status_code: int
    headers: Mapping[str, str]
    content: bytes


def body_of(reply: httpx.Response) -> AsyncIterable[bytes]:
    """httpx's layers for decoding cost as much as parsing the answer, and no encoding is asked for."""
    return reply.aiter_bytes() if "content-encoding" in reply.headers else cast(AsyncIterable[bytes], reply.stream)


class Http:
    """One pool of connections for all servers. It has no limit of its own, since permits are the limit.

    Requests go straight to httpx's transport. Its client would add cookies, redirects and logins, which are not wanted.
    """

    def __init__(self, settings: HttpSettings) -> None:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=settings.keepalive_seconds)
        self.transport = AiohttpTransport(limits=limits, verify=tls_context(settings))
        self.is_closed = False
        self._settings = settings

    def link(self, url: str, api_key: SecretStr | None = None) -> "Link":
        return Link(self, self._settings, url, api_key)

    async def close(self) -> None:
        self.is_closed = True
        await self.transport.aclose()


class Link:
    """The way to one server. Nothing else holds its key, and no redirect is followed, so the key goes nowhere else."""

    def __init__(self, http: Http, settings: HttpSettings, url: str, api_key: SecretStr | None) -> None:
        self.url = url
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

    async def send(
        self, path: str, content: bytes | None, timeout: float | None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        """POST `content`, or GET without. `timeout` covers the whole exchange, and with None silence has no limit."""
        with self._translated(timeout):
            async with asyncio.timeout(timeout):
                reply = await self._http.transport.handle_async_request(self._request(path, content, timeout, headers))
                try:
                    pieces = [piece async for piece in body_of(reply)]
                finally:
                    await reply.aclose()
                return Reply(reply.status_code, reply.headers, b"".join(pieces))

    @asynccontextmanager
    async def open(
        self, path: str, content: bytes, timeout: float, headers: Mapping[str, str]
    ) -> AsyncIterator[tuple[httpx.Response, asyncio.Timeout]]:
        """A reply whose body is yet to be read. Leaving before its end closes the connection."""
        with self._translated(timeout):
            async with asyncio.timeout(timeout) as limit:
                reply = await self._http.transport.handle_async_request(self._request(path, content, timeout, headers))
                try:
                    yield reply, limit
                finally:
                    await reply.aclose()

    def without_key(self, content: bytes) -> bytes:
        """Some gateways quote the key that they refuse, and an error's message is stored and shown."""
        return content.replace(self._key.encode(), b"[key]") if len(self._key) >= _SHORTEST_SECRET else content

    def _request(
        self, path: str, content: bytes | None, timeout: float | None, headers: Mapping[str, str] | None
    ) -> httpx.Request:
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
            extensions=self._timeouts if timeout else self._no_read_timeout,
        )
        request.read()
        if headers:
            request.headers.update(headers)
        return request

    @contextmanager
    def _translated(self, timeout: float | None) -> Iterator[None]:
        try:
            yield
        except httpx.ConnectTimeout:
            reason = f"no connection within {self._settings.connect_seconds:g} s"
            raise unreachable(self.url, reason, errors.ConnectionTimeout) from None
        except httpx.ReadTimeout:
            raise errors.ReadTimeout(f"{self.url} was silent for {self._settings.read_seconds:g} s") from None
        except (httpx.HTTPError, aiohttp.ClientError) as error:
            raise self._broken(error) from None
        except httpx.InvalidURL as error:
            raise unreachable(self.url, str(error), errors.DnsResolutionFailed) from None
        except TimeoutError:
            raise errors.GenerationTimeout(f"No whole reply from {self.url} within {timeout:g} s") from None

    def _broken(self, error: Exception) -> errors.InferenceError:
        # The transport calls a connection that broke later a ConnectError too, so the cause decides.
        cause = error.__cause__
        if isinstance(cause, aiohttp.ClientConnectorCertificateError):
            reason = getattr(cause.certificate_error, "verify_message", None) or cause.certificate_error
            return unreachable(self.url, f"bad certificate: {reason}. See http.ca_file", errors.TlsError)
        if not isinstance(cause, aiohttp.ClientConnectorError):
            return errors.ConnectionLost(f"The connection to {self.url} broke: {error}")
        below = cause.os_error
        if isinstance(below, ssl.SSLError):
            return unreachable(self.url, f"TLS failed: {below.reason}", errors.TlsError)
        if isinstance(cause, aiohttp.ClientConnectorDNSError) or isinstance(below, socket.gaierror):
            return unreachable(self.url, f"the name has no address: {below.strerror}", errors.DnsResolutionFailed)
        return unreachable(self.url, os.strerror(below.errno) if below.errno else str(below) or type(below).__name__)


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
