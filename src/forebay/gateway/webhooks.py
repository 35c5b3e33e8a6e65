"""Telling a caller's server that a batch or a job has ended."""

import asyncio
import hashlib
import json
import logging
import time
from contextlib import suppress
from typing import NamedTuple

from pydantic import SecretStr
from yarl import URL

from forebay import strict_json
from forebay.batch.items import Outcome
from forebay.gateway.errors import ApiError, invalid_value
from forebay.gateway.files import records
from forebay.gateway.outcomes import status_of
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis
from forebay.queue.producer import result_key
from forebay.queue.scripts import ScriptCall
from forebay.settings import Settings, signing_key
from forebay.webhooks import send_webhook

logger = logging.getLogger(__name__)

WAITS = (1, 5, 30, 120, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)
"""The seconds before each retry."""
_HOLD_SECONDS = 30
_MOST_AT_ONCE = 100
_POLL_SECONDS = 0.25


class PendingWebhook(NamedTuple):
    id: str
    """The id of the batch or the job."""
    tenant: str
    url: str

    def encode(self) -> str:
        return strict_json.dumps(self._asdict())


def check_url(settings: Settings, tenant: str, text: str) -> URL:
    """Return an allowed webhook URL, or raise an ApiError. It uses the sender's parser, so the two cannot disagree."""
    try:
        url = URL(text)
        is_sound = url.scheme in ("http", "https") and url.raw_host and url.port and text.isprintable()
    except ValueError:
        is_sound = False
    if not is_sound or url.raw_user or url.raw_password:
        raise invalid_value("webhook_url", "A webhook's URL is http or https, with no user or password")
    host = url.host_subcomponent
    if not {f"{host}:{url.port}", url.is_default_port() and host} & set(settings.gateway.webhook_hosts):
        raise invalid_value("webhook_url", f"The operator has not put {host}:{url.port} in gateway.webhook_hosts")
    if _secret_of(settings, tenant) is None:
        raise invalid_value("webhook_url", "The operator has set no webhook_secret to sign with")
    return url


def _secret_of(settings: Settings, tenant: str) -> SecretStr | None:
    own = settings.tenants.get(tenant)
    return (own and own.webhook_secret) or settings.gateway.webhook_secret


class WebhookSender:
    """Sends the webhooks that are due. Each stays in Redis until its receiver takes it, so it arrives at least once."""

    def __init__(self, settings: Settings, client: AsyncRedis) -> None:
        self._settings = settings
        self._client = client
        self._under_way = 0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                taken = []
                with suppress(*REDIS_ERRORS):
                    fields = {"most": _MOST_AT_ONCE - self._under_way, "hold_ms": _HOLD_SECONDS * 1000}
                    taken = await ScriptCall("take_webhooks", fields, list).send(self._client)
                self._under_way += len(taken)
                for text, tries in taken:
                    group.create_task(self._try(text.decode(), tries))
                await asyncio.sleep(_POLL_SECONDS / 10 if taken else _POLL_SECONDS)

    async def _try(self, text: str, tries: int) -> None:
        notice = PendingWebhook(**json.loads(text))
        with suppress(*REDIS_ERRORS):
            problem = await self._send(notice, await self._kind_of(notice))
            wait = WAITS[tries - 1] if problem and tries <= len(WAITS) else None
            if problem:
                then = f"It is sent again in {wait} s." if wait else "It is given up."
                logger.warning("The webhook for %s failed: %s. %s", notice.id, problem, then)
            fields = {"notice": text, "delay_ms": wait is not None and wait * 1000}
            await ScriptCall("settle_webhook", fields, bool).send(self._client)
        self._under_way -= 1

    async def _kind_of(self, notice: PendingWebhook) -> str | None:
        """Return the event's type, or None if the batch or the job is not kept any more."""
        if records.BATCH_ID.fullmatch(notice.id):
            batch = await records.read(notice.tenant, notice.id).send(self._client)
            return f"batch.{batch.fields['status']}" if batch else None
        stored = await self._client.get(result_key(notice.id))
        outcome = Outcome.of_stored(notice.id, stored) if isinstance(stored, bytes) else None
        return f"job.{status_of(outcome)}" if outcome else None

    async def _send(self, notice: PendingWebhook, kind: str | None) -> str | None:
        """Send one webhook, and return the problem if there is one."""
        if kind is None:
            return None
        try:
            # The operator may have taken the host off the list since.
            url = check_url(self._settings, notice.tenant, notice.url)
        except ApiError as api_error:
            return api_error.message
        event_id, now = f"evt_{hashlib.sha256(notice.id.encode()).hexdigest()[:32]}", int(time.time())
        event = {"id": event_id, "object": "event", "type": kind, "created_at": now, "data": {"id": notice.id}}
        secret = _secret_of(self._settings, notice.tenant)
        assert secret is not None
        problem = await send_webhook(url, signing_key(secret), event)
        return problem and f"{url.host} {problem}"
