"""Screens a tenant's request, so that it cannot pass its limits, read another's caches, or make a server fetch URLs."""

import enum
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from forebay.gateway.errors import ApiError
from forebay.protocol.prompts import as_list
from forebay.protocol.requests import SALT, Body, scoped_to_tenant
from forebay.protocol.routes import Route
from forebay.protocol.routes.pooling import PAIRS
from forebay.settings import Settings


class TrustLevel(enum.StrEnum):
    """Says how far a caller is trusted. A batch keeps this for its rows."""

    KEYLESS = "keyless"
    OPERATOR = "operator"
    TENANT = "tenant"


DROPPED = frozenset(("priority", "request_id"))
"""These fields are dropped, as the answer is the same without them. Some servers read addresses in the second."""
REFUSED = {
    "kv_transfer_params": "it can replace the prompt, or name another machine's cache",
    "ec_transfer_params": "it can name another machine's cache",
    "vllm_xargs": "it goes to the server's extensions unchecked",
    "chat_template": "it can make a prompt of any size",
    "mm_processor_kwargs": "it changes how much work an image is",
    "media_io_kwargs": "it changes how much work a video is",
    "previous_input_messages": "it adds to the prompt unchecked",
    "prompt_embeds": "its size in tokens cannot be told",
    "image_embeds": "its size in tokens cannot be told",
    "audio_embeds": "its size in tokens cannot be told",
    "video_embeds": "its size in tokens cannot be told",
}
REFUSED_VALUES = {
    "padding": (("max_length",), "it makes each input as long as the model allows"),
    "encoding_format": (("bytes", "bytes_only"), "such a reply has no usage to charge"),
}
_REFUSED_FOR_THE_TEMPLATE = REFUSED | dict.fromkeys(
    ("tokenize", "padding", "max_length", "tokenizer_kwargs"), "the tokenizer can pad the prompt to any size with it"
)

_WITH_MEDIA = frozenset(("messages", "input", "inputs", "query", *chain(*PAIRS)))
"""The fields that can hold messages, items or parts, on one route or another."""

# Stricter than any parser of URLs, so that the server's cannot read another host than this does.
_WEB_URL = re.compile(r"(https?)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?(?:[/?#]|\Z)", re.IGNORECASE | re.ASCII)


def isolated(route: Route, body: Body, tenant: str, sender: TrustLevel, settings: Settings) -> Body:
    """Return the body as it goes to a server, or raise an ApiError."""
    if sender is TrustLevel.TENANT:
        body = _Screen(tenant, settings).body(body)
    if sender is TrustLevel.KEYLESS or settings.gateway.share_prefix_cache or not route.needs_engine:
        return body
    return body | {SALT: scoped_to_tenant(tenant, body.get(SALT))}


class _Screen:
    def __init__(self, tenant: str, settings: Settings) -> None:
        self._tenant = tenant
        self._allowed = settings.gateway.allowed_fields or ()
        self._hosts = settings.gateway.media_hosts

    def body(self, given: Body) -> Body:
        body = {name: value for name, value in given.items() if name not in DROPPED or name in self._allowed}
        self._check_names(name for name, value in body.items() if value)
        if isinstance(arguments := body.get("chat_template_kwargs"), dict):
            self._check_names(arguments, _REFUSED_FOR_THE_TEMPLATE)
        for name, (values, reason) in REFUSED_VALUES.items():
            if body.get(name) in values and name not in self._allowed:
                raise _api_error(name, reason)
        if body.get("session_id") is not None:
            body["session_id"] = scoped_to_tenant(self._tenant, body["session_id"])
        for url in as_list(body.get("images")):
            self._check_url("images", url)
        # Anthropic's system prompt is the content of a message.
        if isinstance(body.get("system"), list):
            body["system"] = list(map(self._part, body["system"]))
        return body | {name: self._messages(body[name]) for name in _WITH_MEDIA.intersection(body)}

    def _check_names(self, names: Iterable[str], refused: Mapping[str, str] = REFUSED) -> None:
        for name in names:
            if name in refused and name not in self._allowed:
                raise _api_error(name, refused[name])

    def _messages(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._messages(each) if isinstance(each, list | dict) else each for each in value]
        if not isinstance(value, dict):
            return value
        # A tool's result is in `output`.
        nested = {name: value[name] for name in ("content", "output") if isinstance(value.get(name), list | dict)}
        return value | {
            name: list(map(self._part, parts)) if isinstance(parts, list) else self._part(parts)
            for name, parts in nested.items()
        }

    def _part(self, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        # vLLM goes by a part's type, or if it has a uuid or no type, by the fields that it has, even null ones.
        self._check_names([*part, str(part.get("type"))])
        for name, value in part.items():
            # The arguments of a tool call are only text to the server.
            if isinstance(value, dict) and "url" in value and name != "input":
                self._check_url(name, value["url"])
            elif name.endswith("url"):
                self._check_url(name, value)
        part = self._messages(part)
        # The server gives whoever names a uuid the media that it has cached under it.
        return part if part.get("uuid") is None else part | {"uuid": scoped_to_tenant(self._tenant, part["uuid"])}

    def _check_url(self, name: str, url: Any) -> None:
        if url is None or (isinstance(url, str) and url[:5].lower() == "data:"):
            return
        if found := isinstance(url, str) and _WEB_URL.match(url):
            scheme, host, port = (text.lower() for text in found.groups(""))
            usual = ":443" if scheme == "https" else ":80"
            if host + (port or usual) in self._hosts or (port in ("", usual) and host in self._hosts):
                return
        message = (
            f"The {name[:50]!r} of a message has to be a data: URL, or on a host that the operator has put in "
            "gateway.media_hosts. The server would fetch it from inside its network."
        )
        raise ApiError(400, "url_not_allowed", message, param="messages")


def _api_error(name: str, reason: str) -> ApiError:
    message = f"This key may not send {name!r}, since {reason}. The operator can put it in gateway.allowed_fields."
    return ApiError(400, "field_not_allowed", message, param=name)
