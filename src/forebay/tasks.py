"""The built-in tasks. Each takes a string, a list, an OpenAI body or a request model, and gives the reply as a dict.

They belong to the app that `create_app` made last, or else to one made from the settings on first use.
"""

from forebay.celery_app.app import builtin_task
from forebay.protocol.routes import CHAT, COMPLETE, EMBED

__all__ = ["chat", "complete", "embed"]

chat = builtin_task(CHAT)
complete = builtin_task(COMPLETE)
embed = builtin_task(EMBED)
