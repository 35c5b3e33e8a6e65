"""The kinds of value that settings take, and how each is read and checked."""

import base64
import json
import re
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, SecretStr

from forebay.settings.redis_url import parse_redis_url

DNS_PREFIX = "dns+"
FLEET_PREFIX = "fleet://"
SIZERS = ("tokens", "bytes", "requests")
WITH_SECRETS = "with secrets"
_SHORTEST_KEY = 8

Lane = Literal["critical", "default", "batch", "sheddable"]
LANES: tuple[Lane, ...] = get_args(Lane)


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def server_entries(value: Any) -> Any:
    """Read the servers from a list, or from a variable that has JSON or URLs with commas between them."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("it starts like JSON, and is not valid JSON") from None
    value = [value] if isinstance(value, dict) else _split_commas(value)
    if isinstance(value, list | tuple):
        return [{"url": entry} if isinstance(entry, str) else entry for entry in value]
    return value


def _has_host(url: str, *schemes: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _server_url(url: str) -> str:
    url = url.strip()
    if url.startswith(FLEET_PREFIX):
        if not re.fullmatch(r"\*|[a-z][-a-z0-9]*", url.removeprefix(FLEET_PREFIX)):
            raise ValueError("expected fleet://TENANT, or fleet://* for every tenant's endpoints")
        return url
    if (
        not _has_host(url, "http", "https", f"{DNS_PREFIX}http")
        or not url.isprintable()
        or any(mark in url for mark in " ?#")
    ):
        raise ValueError("expected a URL such as http://gpu-1:8000 or dns+http://vllm:8000")
    if urlsplit(url).username is not None:
        raise ValueError("a server's URL appears in logs, so its key belongs in server_api_key")
    # OpenAI's SDK wants the /v1, so people paste it.
    return url.rstrip("/").removesuffix("/v1")


def _webhook_url(url: str) -> str:
    if not (_has_host(url, "http", "https") and url.isprintable() and " " not in url):
        raise ValueError("expected a URL such as https://billing.example.com/forebay")
    return url


def _image(name: str) -> str:
    if not re.fullmatch(r"[\w.:/-]+:[\w.-]+", name):
        raise ValueError("expected an image with its tag, such as registry.example.com/forebay-vllm:0.1.0")
    return name


def _redis_url(url: str) -> str:
    parse_redis_url(url)
    return url


def _sizer(name: str) -> str:
    if name not in SIZERS and not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        raise ValueError(f"expected {', '.join(SIZERS)}, or a function of yours as MODULE:FUNCTION")
    return name


def _header_safe(key: SecretStr) -> SecretStr:
    # A key read from a mounted secret often ends in a newline.
    text = key.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a key has to be printable ASCII")
    return SecretStr(text)


def _hard_to_guess(key: SecretStr) -> SecretStr:
    if len(key.get_secret_value()) < _SHORTEST_KEY:
        raise ValueError(f"a key has at least {_SHORTEST_KEY} characters")
    return key


def _webhook_secret(secret: SecretStr) -> SecretStr:
    try:
        signing_key(secret)
    except ValueError:
        raise ValueError("a secret that starts with whsec_ goes on in base64") from None
    return secret


def signing_key(secret: SecretStr) -> bytes:
    """Return the bytes of a webhook's secret, read as OpenAI's SDK reads it."""
    text = secret.get_secret_value()
    return base64.b64decode(text[6:], validate=True) if text.startswith("whsec_") else text.encode()


def _host_and_port(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d{1,5})?", text.lower()):
        raise ValueError("expected HOST or HOST:PORT, such as hooks.example.com")
    return text.lower()


Seconds = Annotated[float, Field(ge=0, le=10**7, allow_inf_nan=False)]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]
Count = Annotated[int, Field(ge=1, le=10**6)]
Amount = Annotated[int, Field(ge=1, le=10**13)]
Share = Annotated[float, Field(ge=0, le=0.25)]
Cost = Annotated[float, Field(ge=0, le=1000)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Weight = Annotated[float, Field(ge=0.001, le=1000)]
Key = Annotated[
    SecretStr,
    AfterValidator(_header_safe),
    PlainSerializer(lambda key, info: key.get_secret_value() if info.context == WITH_SECRETS else str(key)),
]
CallersKey = Annotated[Key, AfterValidator(_hard_to_guess)]
WebhookSecret = Annotated[CallersKey, AfterValidator(_webhook_secret)]
Price = Annotated[float, Field(ge=0, le=10**6)]
Port = Annotated[int, Field(ge=1, le=65535)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_split_commas), Field(min_length=1)]
Strategy = Literal["least_loaded", "round_robin", "weighted", "prefix_affinity"]
ServerUrl = Annotated[str, AfterValidator(_server_url)]
WebhookUrl = Annotated[str, AfterValidator(_webhook_url)]
Image = Annotated[str, AfterValidator(_image)]
RedisUrl = Annotated[str, AfterValidator(_redis_url)]
SizerName = Annotated[str, AfterValidator(_sizer)]
Waits = Annotated[tuple[Seconds, ...], BeforeValidator(_split_commas)]
Hosts = Annotated[tuple[Annotated[str, AfterValidator(_host_and_port)], ...], BeforeValidator(_split_commas)]
