"""One request, as it goes from attempt to attempt."""

import time
from dataclasses import dataclass, field
from typing import Protocol

from forebay.admission.sizes import RequestUsage
from forebay.protocol.chunks import Event
from forebay.protocol.requests import Body
from forebay.protocol.routes import Route


class ChunkSink(Protocol):
    """Where the chunks of a streamed reply go."""

    def put(self, events: list[Event]) -> bool:
        """True says that it is full, and no more is read from the server until it has room."""

    async def until_room(self) -> None: ...


@dataclass(slots=True)
class InferenceCall:
    route: Route
    body: Body
    reader: ChunkSink | None = None
    is_urgent: bool = False
    may_restart: bool = False
    """The reader can cope with a second answer after a part of the first."""
    was_let_in: bool = False
    attempts: int = 0
    """Those that it has spent."""
    deaths: int = 0
    """Of servers and workers, that count against the request."""
    failed_at: set[str] = field(default_factory=set)
    """These servers get it again only if no other is ready."""
    doubts: dict[str, bool] = field(default_factory=dict)
    """The servers whose failure may have been their own, and whether each would otherwise have cost an attempt."""
    verifiers: frozenset[str] = frozenset()
    """The peers that are to show whether it was."""
    made_at: float = field(default_factory=time.monotonic)
    first_chunk_at: float | None = None
    chunks: int = 0
    """That its reader has been given."""
    use: RequestUsage | None = None
    """Of the latest attempt, for the gate."""

    @property
    def model(self) -> str | None:
        return self.body.get("model")

    @property
    def is_past_retrying(self) -> bool:
        return self.first_chunk_at is not None and not self.may_restart
