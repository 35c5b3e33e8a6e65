"""Signing a webhook as Standard Webhooks and OpenAI do it."""

import base64
import hmac


def signed_headers(key: bytes, event_id: str, now: int, content: str) -> dict[str, str]:
    signature = hmac.digest(key, f"{event_id}.{now}.{content}".encode(), "sha256")
    return {
        "content-type": "application/json",
        "user-agent": "forebay",
        "webhook-id": event_id,
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
