"""Forebay, the job queue for self-hosted LLM inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forebay.celery_app.app import create_app as create_app
    from forebay.celery_app.flower import create_flower_app as create_flower_app
    from forebay.client.blocking import BlockingClient as BlockingClient
    from forebay.client.client import Client as Client
    from forebay.protocol.chunks import gather as gather
    from forebay.protocol.requests import ChatRequest as ChatRequest
    from forebay.protocol.requests import CompletionRequest as CompletionRequest
    from forebay.protocol.requests import EmbeddingRequest as EmbeddingRequest
    from forebay.runs.call import run as run
    from forebay.task_context.emitting import emit as emit
    from forebay.task_context.worker import current_client as current_client

# Names load on first use, so that the command line starts without Celery or httpx.
_HOMES = {
    "BlockingClient": "forebay.client.blocking",
    "ChatRequest": "forebay.protocol.requests",
    "Client": "forebay.client.client",
    "CompletionRequest": "forebay.protocol.requests",
    "EmbeddingRequest": "forebay.protocol.requests",
    "create_app": "forebay.celery_app.app",
    "create_flower_app": "forebay.celery_app.flower",
    "current_client": "forebay.task_context.worker",
    "emit": "forebay.task_context.emitting",
    "gather": "forebay.protocol.chunks",
    "run": "forebay.runs.call",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'forebay' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
