"""The task behind `forebay extract`. Its modules are imported at the first job, since most workers never get one."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from forebay.client.calls import raw_reply
from forebay.documents.orders import TASK, ExtractJob
from forebay.errors import ConfigurationError
from forebay.protocol.routes import CHAT
from forebay.runtime.current import current_client
from forebay.runtime.held import is_in_urgent_job
from forebay.runtime.resting import slot_released
from forebay.runtime.task import Task

if TYPE_CHECKING:
    from forebay.documents.decoders import Decoders
    from forebay.documents.pictures import PictureBudget


class ExtractTask(Task):
    name = TASK
    throws = (ConfigurationError,)
    _decoding: "tuple[Decoders, PictureBudget] | None" = None

    async def run(self, order: dict[str, Any]) -> dict[str, Any]:
        from forebay.documents.decoders import Decoders
        from forebay.documents.extraction import DocumentReader
        from forebay.documents.pictures import PictureBudget

        settings = self.app.settings
        volume = Path(settings.documents.volume) if settings.documents.volume else None
        if self._decoding is None:
            decoders = Decoders(settings.documents.decoders, settings.memory_bytes)
            self._decoding = (
                decoders,
                PictureBudget(settings.held_bytes // 2, 2 * decoders.count, slot_released, is_in_urgent_job),
            )
        return await DocumentReader(ExtractJob(**order), volume, *self._decoding, _chat).run()


async def _chat(body: dict[str, Any]) -> dict[str, Any]:
    return await raw_reply(current_client(), CHAT, body)
