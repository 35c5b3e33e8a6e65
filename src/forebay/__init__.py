"""Forebay, the job queue for self-hosted LLM inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forebay.client.blocking import BlockingClient
    from forebay.client.client import Client
    from forebay.protocol.gathering import gather
    from forebay.protocol.requests import ChatRequest, CompletionRequest, EmbeddingRequest
    from forebay.runtime.app import create_app
    from forebay.runtime.current import current_client
    from forebay.runtime.flower import create_flower_app

__all__ = [
    "BlockingClient",
    "ChatRequest",
    "Client",
    "CompletionRequest",
    "EmbeddingRequest",
    "create_app",
    "create_flower_app",
    "current_client",
    "gather",
]

# Names load on first use, so that the command line starts without Celery or httpx.
_HOMES = {
    "BlockingClient": "forebay.client.blocking",
    "ChatRequest": "forebay.protocol.requests",
    "Client": "forebay.client.client",
    "CompletionRequest": "forebay.protocol.requests",
    "EmbeddingRequest": "forebay.protocol.requests",
    "create_app": "forebay.runtime.app",
    "create_flower_app": "forebay.runtime.flower",
    "current_client": "forebay.runtime.current",
    "gather": "forebay.protocol.gathering",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'forebay' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
