"""The task behind `forebay extract`. Its modules are imported at the first job, since most workers never get one."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forebay.documents.orders import TASK, Order
from forebay.errors import ConfigurationError
from forebay.runtime.current import current_client
from forebay.runtime.task import Task

if TYPE_CHECKING:
    from forebay.documents.decoders import Decoders


class ExtractTask(Task):
    name = TASK
    throws = (ConfigurationError,)

    async def run(self, order: dict[str, Any]) -> dict[str, Any]:
        from forebay.documents.extraction import Extraction

        settings = self.app.settings.documents
        volume = Path(settings.volume) if settings.volume else None
        return await Extraction(Order(**order), volume, _decoders(settings.decoders), current_client().chat).run()


@cache
def _decoders(count: int | None) -> "Decoders":
    from forebay.documents.decoders import Decoders

    return Decoders(count)
