"""Embedding any number of documents, a window of them at a time."""

import copy
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple
from uuid import UUID

from forebay import errors
from forebay.client.batching import check_counts, map_concurrently
from forebay.protocol.replies import EmbeddingReply
from forebay.protocol.requests import table_advice
from forebay.sinks import Embedded

_ROUNDS = 4
"""A window is this many rounds of requests, so that the wait for its last one is a small part of the whole."""
_A_DOCUMENTS_FAULT = (
    errors.InvalidParameters,
    errors.InvalidVector,
    errors.InternalError,
    errors.OutOfMemory,
    errors.KilledServer,
)


@dataclass
class EmbeddingReport:
    written: int = 0
    failed: dict[str | int, errors.InferenceError] = field(default_factory=dict)
    """The error of each document that the model would not take, by its id."""


class TextToEmbed(NamedTuple):
    id: str | int
    text: Any
    """This may be anything, such as None for an empty cell. What is not text fails alone."""
    metadata: Mapping[str, Any]


class EmbeddingRun:
    def __init__(
        self, embed: Callable[[list[str]], Awaitable[EmbeddingReply]], batch_size: int, concurrency: int
    ) -> None:
        check_counts(batch_size=batch_size, concurrency=concurrency)
        self.report = EmbeddingReport()
        self._embed = embed
        self._size = batch_size
        self._concurrency = concurrency
        self._model: str | None = None
        self._trouble: errors.InferenceError | None = None

    def windows(self, documents: Iterable[Any]) -> Iterator[list[TextToEmbed]]:
        """Yield the documents in windows. An error that is no document's fault is raised after its window is
        written."""
        if advice := table_advice(documents):
            raise errors.InvalidParameters(f"embed_into takes a list of documents, {advice}")
        checked = (_document(number, document) for number, document in enumerate(documents, 1))
        while window := list(islice(checked, self._size * self._concurrency * _ROUNDS)):
            yield window
            if self._trouble:
                raise self._trouble

    async def embed(self, window: list[TextToEmbed]) -> list[Embedded]:
        for document in window:
            if not isinstance(document.text, str):
                reason = f"The text is a {type(document.text).__name__}"
                self.report.failed[document.id] = errors.InvalidParameters(reason)
        window = [document for document in window if isinstance(document.text, str)]
        batches = [window[at : at + self._size] for at in range(0, len(window), self._size)]
        records = []
        for result in await map_concurrently(self._embed_batch, batches, self._concurrency):
            if isinstance(result, errors.InferenceError):
                self._trouble = self._trouble or result
            else:
                records += result
        self.report.written += len(records)
        return records

    async def _embed_batch(self, batch: list[TextToEmbed]) -> list[Embedded]:
        """Embed a batch. One bad text fails its whole request, so a failed batch is halved until that text is alone."""
        try:
            reply = await self._embed([document.text for document in batch])
        except _A_DOCUMENTS_FAULT as error:
            if len(batch) == 1:
                self.report.failed[batch[0].id] = error.with_traceback(None)
                return []
            half = len(batch) // 2
            return await self._embed_batch(batch[:half]) + await self._embed_batch(batch[half:])
        vectors, self._model = reply.vectors, self._model or reply.model
        if reply.model != self._model:
            raise errors.InvalidModel(
                f"The model changed from {self._model!r} to {reply.model!r}, so the vectors differ"
            )
        return [Embedded(item.id, vector, item.metadata) for item, vector in zip(batch, vectors, strict=True)]


def _document(number: int, given: Any) -> TextToEmbed:
    if isinstance(given, Mapping):
        if not {"id", "text"} <= given.keys():
            raise errors.InputError(f"Document {number} needs the keys 'id' and 'text', and has {list(given)[:10]}")
        rest = {name: value for name, value in given.items() if name not in ("id", "text")}
        is_nested = list(rest) == ["metadata"] and isinstance(rest["metadata"], Mapping)
        given = (given["id"], given["text"], rest["metadata"] if is_nested else rest)
    if isinstance(given, str | bytes) or not isinstance(given, Sequence) or len(given) not in (2, 3):
        raise errors.InputError(f"Document {number} is not (id, text), (id, text, metadata) or a dict with id and text")
    name, text, metadata = (*given, None)[:3]
    if not isinstance(name, str | Integral | UUID):
        raise errors.InputError(f"The id of document {number} is a {type(name).__name__}, not text or a whole number")
    if not isinstance(metadata, Mapping | None):
        raise errors.InputError(f"The metadata of document {number} is a {type(metadata).__name__}, not a dict")
    # A copy, since a generator may yield one dict again and again.
    return TextToEmbed(
        int(name) if isinstance(name, Integral) else str(name), text, copy.deepcopy(dict(metadata or {}))
    )
