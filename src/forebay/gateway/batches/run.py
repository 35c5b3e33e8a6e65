"""One batch, from wherever its last owner left it to its end. It has a thread to itself."""

import asyncio
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from forebay.batch.feeder import WINDOW_ROWS, Feeder
from forebay.batch.items import WorkItem
from forebay.batch.journal import Result
from forebay.files.text import TextFile
from forebay.gateway.batches import format_1
from forebay.gateway.batches.lease import CANCELLED, OVER_BUDGET, BatchLease
from forebay.gateway.batches.rows import RowJobs
from forebay.gateway.batches.segments import ERROR, OUTPUT, SegmentJournal
from forebay.gateway.batches.validation import records_of, text_of, validate
from forebay.gateway.files.records import RecordedRows, WrittenFile, advance_batch, begin_file, delete_file, end_batch
from forebay.gateway.files.store import Gone, Store, StoredFile, StoreFailed, content_of
from forebay.gateway.models import LineError, LineErrors
from forebay.gateway.webhooks import PendingWebhook
from forebay.messages.parse import EnqueueSettings
from forebay.queue.admin import controls, demand
from forebay.queue.connection import REDIS_ERRORS

logger = logging.getLogger(__name__)

_SEGMENT_SECONDS = 1
_POLL_SECONDS = 0.05
_REVOKE_SECONDS = 0.5


class BatchRun:
    def __init__(self, lease: BatchLease, store: Store) -> None:
        self._lease = lease
        self._store = store
        self._batch = lease.batch
        self._request = lease.batch.request
        self._input = StoredFile(store, self._request.input_file_id, int(self._batch.fields["input_bytes"]))
        self._rows = RowJobs(lease)
        self._journal = SegmentJournal(lease, store)
        self._keep_seconds = lease.settings.gateway.keep_seconds
        self._total = int(lease.batch.fields.get("total", 0))
        self._charset = json.loads(self._batch.fields.get("input_facts", "{}")).get("charset")
        self._losses: list[LineError] = []

    def run(self) -> None:
        """Run the batch to its end. After any error but Fenced, the batch can be taken up again."""
        with self._unless_gone():
            if not self._total and not self._validate():
                return
            while not asyncio.run(self._feed(self._lease.stop)):
                logger.info("Batch %s is stopping: %s", self._batch.id, self._lease.stop)
        self._end(self._finalize(), self._losses)

    @contextmanager
    def _unless_gone(self) -> Iterator[None]:
        """Let a batch that has to stop do so even if some of its files are gone from the store."""
        try:
            yield
        except Gone as error:
            # Until its window ends, another replica may have it, or the operator may put it back.
            if not self._lease.stop:
                raise
            logger.error("Batch %s ends without all of its rows: %s", self._batch.id, error)
            self._losses = [LineError(code="file_not_found", message="Part of the batch is gone from the store")]

    def _finalize(self) -> dict[str, WrittenFile]:
        segments = self._lease.run(advance_batch(self._lease.fence, "finalizing")).segments
        files: dict[str, WrittenFile] = {}
        try:
            for kind in (OUTPUT, ERROR):
                if names := [name for name in segments if name.endswith(kind)]:
                    with self._unless_gone():
                        files[f"{kind}_file_id"] = self._join(kind, names)
        except Exception:
            for file in files.values():
                self._abandon(file.id)
            raise
        return files

    def _validate(self) -> bool:
        """Check the input file, and return False if that has ended the batch."""
        lease = self._lease

        def goes_on() -> bool:
            return not lease.is_lost and lease.stop != CANCELLED

        most_rows = lease.settings.gateway.max_rows
        found = validate(self._input, self._charset, self._request.endpoint, lease.principal, most_rows, goes_on)
        if found.errors or not goes_on():
            self._end({}, found.errors)
            return False
        self._total = found.total
        model = json.dumps(found.models.pop() if len(found.models) == 1 else None)
        lease.run(advance_batch(lease.fence, "in_progress", total=found.total, model=model))
        return True

    async def _feed(self, stop: str | None) -> bool:
        """Feed the unrecorded rows. Return True when all are recorded, or False if the stop reason changes first."""
        lease = self._lease
        progress = lease.run(advance_batch(lease.fence, "in_progress"))
        left = self._total - int.from_bytes(progress.done).bit_count()
        if not left:
            return True
        # Rows go in by their order, so only these can be in Redis. Revoked, each has an outcome to collect.
        window = islice((row for row in range(self._total) if not progress.has(row)), WINDOW_ROWS if stop else 0)
        spared = self._revoke(list(map(self._rows.job_id, window)), stop)
        feeder = Feeder(
            lease.settings.shared_redis_url,
            EnqueueSettings.of(lease.settings).capacity,
            self._work(progress, stop),
            0 if stop else left,
            self._journal,
            lambda _: None,
            rest_seconds=_SEGMENT_SECONDS,
            fence=lease.fence._asdict(),
        )
        feeding = asyncio.create_task(feeder.run())
        while not (feeding.done() or lease.is_lost or lease.stop != stop):
            await asyncio.wait([feeding], timeout=_REVOKE_SECONDS if spared else _POLL_SECONDS)
            # One may have gone back to wait, for a retry or a server.
            with suppress(*REDIS_ERRORS):
                spared = self._revoke(spared, stop)
        feeding.cancel()
        with suppress(asyncio.CancelledError):
            await feeding
        lease.check()
        return not feeding.cancelled()

    def _revoke(self, job_ids: list[str], stop: str | None) -> list[str]:
        """Revoke jobs, and return those left running. At a spent budget they finish, since the tenant pays for them."""
        spares = stop == OVER_BUDGET
        stages = controls.revoke(self._lease.client, job_ids, reason=stop or "", spares_running=spares)
        return [job_id for job_id, stage in zip(job_ids, stages, strict=True) if spares and stage == "running"]

    def _work(self, progress: RecordedRows, stop: str | None) -> Iterator[WorkItem | Result]:
        records = records_of(self._text())
        undone = ((row, record) for row, record in enumerate(records) if not progress.has(row))
        for count, (row, record) in enumerate(undone):
            if stop and count >= WINDOW_ROWS:
                yield self._rows.unrun(row, str(record.fields["custom_id"]), stop)
            else:
                yield self._rows.item(row, record)

    def _text(self) -> TextFile:
        if guess := self._batch.fields.get("is_windows_1252"):
            return format_1.text_of(self._input, is_windows_1252=guess == "1")
        return text_of(self._input, self._charset)

    def _join(self, kind: str, segments: list[str]) -> WrittenFile:
        file_id, _ = begin_file(self._batch.tenant, "batch_output").run(self._lease.client)
        try:
            with self._store.writer(content_of(file_id)) as writer:
                for content in self._journal.contents(segments):
                    writer.write(content)
        except Exception:
            self._abandon(file_id)
            raise
        asked = self._request.output_expires_after
        keep_seconds = min(asked.seconds, self._keep_seconds) if asked else self._keep_seconds
        return WrittenFile(file_id, writer.size, f"{self._batch.id}_{kind}.jsonl", keep_seconds)

    def _abandon(self, file_id: str) -> None:
        """Have a half-written file swept away soon. Otherwise each try would leave a copy, perhaps on a full disk."""
        with suppress(*REDIS_ERRORS):
            delete_file(file_id).run(self._lease.client)

    def _end(self, files: dict[str, WrittenFile], errors: list[LineError]) -> None:
        batch, url = self._batch, self._request.webhook_url
        notice = PendingWebhook(batch.id, batch.tenant, url).encode() if url else None
        listed = LineErrors(data=errors) if errors else None
        demand.note_unread_rows(batch.id, 0, 0).run(self._lease.client)
        self._lease.run(end_batch(self._lease.fence, files, listed, self._keep_seconds, notice))
        # If this fails, the journal goes when the batch lapses.
        with suppress(StoreFailed):
            self._store.remove(content_of(batch.id))
