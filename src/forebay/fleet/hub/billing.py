"""Sending the ledger's letters to the billing webhook, until each is taken."""

import asyncio
import json
import logging
import time

import aiohttp
from pydantic import SecretStr

from forebay.fleet.hub.ledger import Letter
from forebay.settings import signing_key
from forebay.webhooks import signed_headers

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_LONGEST_WAIT_SECONDS = 600


class Courier:
    """A letter leaves the ledger at the pass after it was taken. A crash in between sends it again."""

    def __init__(self, url: str, secret: SecretStr) -> None:
        self._url = url
        self._key = signing_key(secret)
        self._sending: dict[str, asyncio.Task[None]] = {}

    def has_delivered(self, letter: Letter) -> bool:
        sending = self._sending.get(letter.id)
        return bool(sending and sending.done() and not sending.cancelled() and not sending.exception())

    def carry(self, letters: list[Letter]) -> None:
        """Takes all the letters of a ledger that has been committed."""
        for gone in self._sending.keys() - {letter.id for letter in letters}:
            self._sending.pop(gone).cancel()
        for letter in letters:
            if letter.id not in self._sending:
                self._sending[letter.id] = asyncio.create_task(self._send(letter))

    async def _send(self, letter: Letter) -> None:
        content, wait = json.dumps({"object": "event"} | letter.model_dump()), 1
        while problem := await self._post(letter.id, content):
            logger.warning("The billing webhook %s. %s is sent again in %s s.", problem, letter.id, wait)
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)

    async def _post(self, event_id: str, content: str) -> str | None:
        headers = signed_headers(self._key, event_id, int(time.time()), content)
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS)) as session,
                session.post(self._url, data=content, headers=headers, allow_redirects=False) as reply,
            ):
                return None if 200 <= reply.status < 300 else f"answered {reply.status}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return f"did not answer ({type(error).__name__})"
