"""The built-in tasks. Each takes a string, a list, an OpenAI body or a request model, and gives the reply as a dict.

They belong to the app that `create_app` made last, or else to one made from the settings on first use.
"""

from forebay.celery_app.app import builtin_task
from forebay.protocol import routes

__all__ = [
    "chat",
    "classify",
    "complete",
    "embed",
    "message",
    "pool",
    "rerank",
    "respond",
    "score",
    "transcribe",
    "translate",
]

chat = builtin_task(routes.CHAT)
complete = builtin_task(routes.COMPLETE)
embed = builtin_task(routes.EMBED)
respond = builtin_task(routes.RESPOND)
message = builtin_task(routes.MESSAGE)
rerank = builtin_task(routes.RERANK)
score = builtin_task(routes.SCORE)
classify = builtin_task(routes.CLASSIFY)
pool = builtin_task(routes.POOL)
transcribe = builtin_task(routes.TRANSCRIBE)
translate = builtin_task(routes.TRANSLATE)
