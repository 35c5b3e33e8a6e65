"""Sending the ledger's letters to the billing webhook, until each is taken."""

import asyncio
import logging

from pydantic import SecretStr

from forebay.fleet.hub.ledger import Letter
from forebay.settings import signing_key
from forebay.webhooks import send_webhook

logger = logging.getLogger(__name__)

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
        event, wait = {"object": "event"} | letter.model_dump(), 1
        while problem := await send_webhook(self._url, self._key, event):
            logger.warning("The billing webhook %s. %s is sent again in %s s.", problem, letter.id, wait)
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
