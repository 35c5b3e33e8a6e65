"""Keeps replies on this machine for `forebay run --cache`, by tenant, served model and whole request.

A sampled request has any number of replies there, and no output gets one of them twice.
"""

import base64
import hashlib
import json
import logging
import sqlite3
import struct
import time
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from forebay.batch.items import Request
from forebay.batch.plan.twins import digest_of, is_repeatable
from forebay.errors import InputError
from forebay.files.scratch import scratch_table
from forebay.protocol.replies import unpack_vector
from forebay.protocol.routes import Route

logger = logging.getLogger(__name__)

ServedModel = Callable[[Route, str | None], str | None]
"""Returns the model that answers for a route and a name, or None if that cannot be told."""

_TABLES = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS replies (id INTEGER PRIMARY KEY AUTOINCREMENT, key, sample, used_at, reply);
    CREATE INDEX IF NOT EXISTS by_key ON replies (key);
    CREATE INDEX IF NOT EXISTS by_use ON replies (used_at);
"""
_WAIT_SECONDS = 3
_WRITE_SECONDS, _WRITE_BYTES = 1, 2**22
_EVICTED_AT_ONCE = 16


class ReplyCache:
    def __init__(self, path: Path, most_bytes: int, tenant: str, served_model: ServedModel) -> None:
        self._path, self._most_bytes, self._tenant, self._served_model = path, most_bytes, tenant, served_model
        self._stack = ExitStack()
        self._taken = self._stack.enter_context(scratch_table())
        """The samples that the output has, and for each sampled request the last reply that was looked at."""
        self._unwritten: list[tuple[bytes, bytes, float, bytes]] = []
        self._used: list[tuple[float, int]] = []
        self._unwritten_bytes, self._written_at = 0, time.monotonic()
        self._is_broken = False
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o600)
            self._database = self._stack.enter_context(closing(sqlite3.connect(path, timeout=_WAIT_SECONDS)))
            self._database.executescript(_TABLES)
            (self._last_id,) = self._database.execute("SELECT ifnull(max(id), 0) FROM replies").fetchone()
        except (OSError, sqlite3.Error) as error:
            self._stack.close()
            raise InputError(f"Cannot open the cache {path}: {error}. Delete it, or leave out --cache.") from None

    def close(self) -> None:
        with self._stack:
            self._write()

    def note_taken(self, replies: Iterable[Any]) -> None:
        """Note the replies that the output has already."""
        self._taken.executemany("INSERT OR IGNORE INTO scratch VALUES (?, 0)", zip(map(_sample_of, replies)))

    def get(self, request: Request) -> Any:
        """Return a reply that an earlier run has stored for the request, or None."""
        if (key := self._key_of(request)) is None:
            return None
        query = "SELECT id, sample, reply FROM replies WHERE key = ? AND id > ? AND id <= ? ORDER BY id LIMIT 1"
        (after,) = self._taken.execute("SELECT value FROM scratch WHERE key = ?", (key,)).fetchone() or (0,)
        with self._until_it_breaks():
            while not self._is_broken and (
                found := self._database.execute(query, (key, after, self._last_id)).fetchall()
            ):
                after, sample, reply = found[0]
                if is_repeatable(request) or self._take(key, after, sample):
                    self._used.append((time.time(), after))
                    self._write_if_due()
                    return _decoded(reply)
        return None

    def put(self, request: Request, reply: dict[str, Any]) -> None:
        model = self._served_model(request.route, request.body.get("model"))
        # The default model, or that of an alias, may have changed since the run started.
        if model in (request.body.get("model"), reply.get("model")) and (key := self._key_of(request)):
            self._unwritten.append((key, _sample_of(reply), time.time(), encoded := _encoded(request, reply)))
            self._unwritten_bytes += len(encoded)
            self._write_if_due()

    def _take(self, key: bytes, reply_id: int, sample: bytes) -> bool:
        self._taken.execute("INSERT OR REPLACE INTO scratch VALUES (?, ?)", (key, reply_id))
        return bool(self._taken.execute("INSERT OR IGNORE INTO scratch VALUES (?, 0)", (sample,)).rowcount)

    def _key_of(self, request: Request) -> bytes | None:
        model = self._served_model(request.route, request.body.get("model"))
        whose = json.dumps([self._tenant, model]).encode()
        return hashlib.sha256(whose + digest_of(request, ["model"])).digest()[:20] if model else None

    def _write_if_due(self) -> None:
        if self._unwritten_bytes >= _WRITE_BYTES or time.monotonic() >= self._written_at + _WRITE_SECONDS:
            self._write()

    def _write(self) -> None:
        """Write in one short transaction, since other runs may be using the file."""
        new, used, self._unwritten, self._used = self._unwritten, self._used, [], []
        self._unwritten_bytes, self._written_at = 0, time.monotonic()
        if self._is_broken:
            return
        with self._until_it_breaks(), self._database as database:
            database.executemany("INSERT INTO replies VALUES (NULL, ?, ?, ?, ?)", new)
            database.executemany("UPDATE replies SET used_at = ? WHERE id = ?", used)
            oldest = (
                f"DELETE FROM replies WHERE id IN (SELECT id FROM replies ORDER BY used_at LIMIT {_EVICTED_AT_ONCE})"
            )
            while self._size() > self._most_bytes and database.execute(oldest).rowcount:
                pass

    def _size(self) -> int:
        query = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, "
        return int(self._database.execute(query + "pragma_page_size").fetchone()[0])

    @contextmanager
    def _until_it_breaks(self) -> Iterator[None]:
        """Let the run go on without a cache that has failed."""
        try:
            yield
        except (sqlite3.Error, zlib.error) as error:
            self._is_broken = True
            logger.warning("The run goes on without the cache %s: %s. If it is damaged, delete it.", self._path, error)


def _sample_of(reply: Any) -> bytes:
    return hashlib.sha256(json.dumps(reply).encode()).digest()[:12]


def _encoded(request: Request, reply: dict[str, Any]) -> bytes:
    """Return a reply for the file, with its vectors as float32."""
    items = reply["data"] if request.route.embeds else ()
    has_floats = bool(items) and all(isinstance(item["embedding"], list) for item in items)
    if has_floats:
        packed = (array("f", item["embedding"]) for item in items)
        texts = (base64.b64encode(struct.pack(f"<{len(each)}f", *each)).decode() for each in packed)
        reply = reply | {"data": [item | {"embedding": text} for item, text in zip(items, texts, strict=True)]}
    return zlib.compress(json.dumps([has_floats, reply]).encode(), 1)


def _decoded(stored: bytes) -> Any:
    has_floats, reply = json.loads(zlib.decompress(stored))
    for item in reply["data"] if has_floats else ():
        item["embedding"] = unpack_vector(item["embedding"], None, None)
    return reply
