"""Signing and sending a webhook, by the Standard Webhooks scheme that OpenAI uses. Its callers decide on retries."""

from datetime import UTC, datetime
from typing import Any

import aiohttp
from standardwebhooks import Webhook
from yarl import URL

from forebay import strict_json

_TIMEOUT_SECONDS = 10


async def send_webhook(url: URL | str, key: bytes, event: dict[str, Any]) -> str | None:
    """Post an event that has an `id`. Return None if the receiver took it, or else words for what went wrong."""
    content, now = strict_json.dumps(event), datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "user-agent": "forebay",
        "webhook-id": event["id"],
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(key).sign(event["id"], now, content),
    }
    timeout = aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
    try:
        # A redirect could lead to a host that the operator has not allowed.
        async with aiohttp.request(
            "POST", url, data=content, headers=headers, timeout=timeout, allow_redirects=False
        ) as reply:
            return None if 200 <= reply.status < 300 else f"answered {reply.status}"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return f"did not answer ({type(error).__name__})"
