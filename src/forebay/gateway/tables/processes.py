"""Has tables read and written in processes of their own.

A tenant's template or workbook may take for ever, and even a harmless one would hold live requests up.
"""

import asyncio
import tempfile
from typing import IO, Any
from weakref import WeakValueDictionary

from forebay.gateway.errors import ApiError, invalid_value, results_gone, store_unavailable
from forebay.gateway.tables.orders import Converted, Preview, Reading, Recipe, StoredInput, as_order
from forebay.queue.batches.records import BatchRecord
from forebay.settings import Settings
from forebay.system.process_pool import ChildDied, ProcessPool

_MODULE = "forebay.gateway.tables.child_main"
_ADDRESS_SPACE = 4 * 2**30
"""Arrow and the libraries of a store reserve far more than they use."""
_QUICK_SECONDS, _LONG_SECONDS = 60, 3600


class TableProcesses:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings.with_secrets()
        # So that nobody's preview waits behind the conversion of a million rows.
        self._quick, self._long = (ProcessPool(_MODULE, 2, _ADDRESS_SPACE) for _ in range(2))
        self._turns: WeakValueDictionary[tuple[str, ProcessPool], asyncio.Lock] = WeakValueDictionary()
        """A tenant has one process of a pool at a time, so that it cannot keep the others out."""

    def close(self) -> None:
        for pool in (self._quick, self._long):
            pool.kill()

    async def preview(self, tenant: str, file: StoredInput, recipe: Recipe, reading: Reading) -> Preview:
        order = as_order("preview", file=file, recipe=recipe, reading=reading)
        return Preview.model_validate(await self._ask(tenant, self._quick, order, _QUICK_SECONDS))

    async def convert(
        self, tenant: str, file: StoredInput, recipe: Recipe, reading: Reading, into: str, most_bytes: int
    ) -> Converted:
        """Store a line of OpenAI's batch format for each row, as the content of the file `into`."""
        order = as_order("convert", file=file, recipe=recipe, reading=reading, into=into, most_bytes=most_bytes)
        return Converted.model_validate(await self._ask(tenant, self._long, order, _LONG_SECONDS))

    async def request_at(self, tenant: str, file: StoredInput, row: int) -> dict[str, Any] | None:
        found: dict[str, Any] | None = await self._ask(
            tenant, self._quick, as_order("request", file=file, row=row), _QUICK_SECONDS
        )
        return found

    async def export(self, batch: BatchRecord, file: StoredInput | None, suffix: str, **choices: bool) -> IO[bytes]:
        """Return a temporary file with the batch's results as a table."""
        table = tempfile.NamedTemporaryFile(prefix="forebay-", suffix=suffix)  # noqa: SIM115
        order = as_order("export", batch=batch.id, is_stored=bool(batch.feeder), file=file, path=table.name, **choices)
        try:
            await self._ask(batch.tenant, self._long, order, _LONG_SECONDS)
        except BaseException:
            table.close()
            raise
        return table

    async def _ask(self, tenant: str, pool: ProcessPool, order: dict[str, Any], seconds: float) -> Any:
        try:
            async with self._turns.setdefault((tenant, pool), asyncio.Lock()):
                asking = pool.submit(pool.ask, order | {"settings": self._settings}, b"", seconds)
                reply, _ = await asyncio.wrap_future(asking)
        except ChildDied as death:
            limit = f"more than {seconds:,} s" if death.is_out_of_time else "too much memory"
            raise ApiError(413, "too_large", f"The table takes {limit}. Split it, or use `forebay run`") from None
        if (fault := reply.get("fault")) == "input":
            raise invalid_value(None, reply["message"])
        if fault == "size":
            raise ApiError(413, "too_large", reply["message"])
        if fault:
            raise results_gone() if fault == "gone" else store_unavailable()
        return reply["value"]
