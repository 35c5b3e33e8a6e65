"""Runs decoders in child processes, so they hold up no event loop and a file that crashes one fails alone."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Self

from forebay.documents.job import Unreadable, Wanted
from forebay.system.extras import require_extra
from forebay.system.limits import cpu_limit, memory_limit
from forebay.system.process_pool import ChildDied, Message, ProcessPool

PAGE_SECONDS = 120
_MOST_BY_DEFAULT = 8
_LEAST_MEMORY, _MOST_MEMORY = 512 * 2**20, 4 * 2**30
"""The bounds on one decoder's address space."""
_UNLIMITED = 2**60


class Picture(NamedTuple):
    url: str
    pages: int
    """The number of pages in the whole document."""
    is_unchanged: bool
    other_turns: list[int]
    """Other rotations by which the page may be upright instead."""
    offsets: list[int]
    """Where a TIFF file's pages are, if the decoder has gone through them."""


def require_decoders() -> None:
    require_extra("documents", ("PIL", "pillow_heif", "pypdfium2", "pyvips"), "Reading documents needs their decoders.")


class Decoders:
    """A pool of decoder processes, each of which starts when there is work for it."""

    def __init__(self, count: int | None = None, memory_bytes: int | None = None) -> None:
        """The decoders share half of `memory_bytes`, which is by default the container's limit."""
        require_decoders()
        shared = (memory_bytes or memory_limit() or _UNLIMITED) // 2
        self.count = count or max(min(cpu_limit(), _MOST_BY_DEFAULT, shared // _LEAST_MEMORY), 1)
        memory_each = min(max(shared // self.count, _LEAST_MEMORY), _MOST_MEMORY)
        self._pool = ProcessPool("forebay.documents.decoder_main", self.count, memory_each)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._pool.close()

    def render(self, file: Path | bytes, wanted: Wanted) -> Future[Picture]:
        """Draw one page. The result fails with Unreadable if it cannot be drawn."""
        return self._pool.submit(self._render, file, wanted)

    def apply_schema(self, step: str, schema: dict[str, Any], *arguments: Any) -> Future[dict[str, Any]]:
        """Run one step of work with a schema in a decoder. The result fails with Unreadable if the decoder dies."""
        request = {"step": step, "schema": schema, "arguments": arguments}
        return self._pool.submit(lambda: self._ask(request, b"", "the schema")[0])

    def _render(self, file: Path | bytes, wanted: Wanted) -> Picture:
        path, content = (str(file.absolute()), b"") if isinstance(file, Path) else (None, file)
        reply, url = self._ask({"path": path, "wanted": wanted}, content, f"page {wanted.page + 1}")
        return Picture(url.decode(), reply["pages"], reply["is_unchanged"], reply["other_turns"], reply["offsets"])

    def _ask(self, request: dict[str, Any], content: bytes, what: str) -> Message:
        try:
            reply, url = self._pool.ask(request, content, PAGE_SECONDS)
        except ChildDied as death:
            if death.is_out_of_time:
                raise Unreadable("too_large", f"{what} takes more than {PAGE_SECONDS} s to decode") from None
            raise Unreadable("corrupt", f"{what} crashed its decoder twice, with status {death.status}") from None
        if "error" in reply:
            raise Unreadable(*reply["error"])
        return reply, url
