"""One run over a folder, from what is new or changed to the finished output."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from forebay.batches.errands import Errand, failure
from forebay.batches.journal import Result
from forebay.batches.output import Output, fields_of
from forebay.documents.orders import LARGEST_FILE, too_large
from forebay.errors import InputError
from forebay.extraction.errand import DocumentErrand, Run
from forebay.extraction.folder import Document, Folder
from forebay.extraction.journal import DocumentJournal
from forebay.extraction.plan import Plan

WINDOW_BYTES = 512 * 2**20
"""Where files go through Redis, a few hundred have to be there to keep the servers full."""


class DocumentBatch:
    def __init__(self, folder: Folder, plan: Plan, journal: DocumentJournal, limit: int | None) -> None:
        self._folder, self._plan, self._journal = folder, plan, journal
        self._documents = folder.documents[:limit]

    @property
    def remaining(self) -> int:
        return sum(document.name not in self._journal.recorded for document in self._documents)

    def drop_outdated(self, forget: Callable[[Iterable[str]], None], *, retries_failed: bool) -> int:
        """Take out the records of files that have changed, and say how many. Those of files that are gone stay."""
        journal, recorded, root = self._journal, self._journal.recorded, str(self._folder.root)
        known = {document.name: document for document in self._folder.documents if document.name in recorded}
        changed = {name for name, document in known.items() if self._has_changed(document)}
        self._check_folder(known.keys() - changed, changed)
        chosen = {document.name for document in self._documents}
        # What could not be read is no fault of the document's, and costs the server nothing to try again.
        failed = {name for name, each in recorded.items() if each.error_code == "unreadable"}
        failed |= {name for name in chosen & known.keys() if retries_failed and recorded[name].error_code}
        dropped = (changed & chosen) | failed
        moved = {
            name: {"folder": root, "stamp": known[name].stamp}
            for name in known.keys() - changed
            if (recorded[name].folder, recorded[name].stamp) != (root, known[name].stamp)
        }
        if dropped or moved:
            attempts = range(self._plan.attempts)
            forget(journal.job_id(name, recorded[name].sha256, attempt) for name in failed for attempt in attempts)
            kept = (record for record in journal.in_order() if record["file"] not in dropped)
            journal.rewrite(record | moved.get(record["file"], {}) for record in kept)
        return len(changed & chosen)

    def _check_folder(self, same: set[str], changed: set[str]) -> None:
        """Scanners use the same names again, so another folder's files would pass for changed ones."""
        recorded, root = self._journal.recorded, str(self._folder.root)
        is_related = same or any(each.folder == root for each in recorded.values())
        foreign = [name for name in (changed if is_related else recorded) if recorded[name].folder != root]
        if foreign:
            raise InputError(
                f"{self._journal.path} holds the records of another folder, such as that of {min(foreign)!r} in "
                f"{recorded[min(foreign)].folder}. Choose another output, or delete those records."
            )

    def work(self) -> Iterator[Errand | Result]:
        run = Run(self._plan, self._folder.root, self._journal, round(time.time(), 3))
        for document in self._documents:
            if document.name in self._journal.recorded:
                continue
            if document.stamp is None:
                error = failure("unreadable", "it is a link to nothing, no regular file, or a closed folder")
            elif document.stamp[0] > LARGEST_FILE:
                error = failure(*too_large(document.stamp[0]).args)
            else:
                try:
                    yield DocumentErrand(run, document, self._folder.digest_of(document.name))
                    continue
                except OSError as problem:
                    error = failure("unreadable", f"it cannot be read: {problem.strerror}")
            yield DocumentErrand(run, document).record(error=error)

    def finish(self, output: Output) -> None:
        if not output.is_table:
            self._journal.rewrite(self._journal.in_order())
            return
        fields = list({name: None for schema in self._plan.schemas for name in schema.fields})
        is_spread = all(schema.fields for schema in self._plan.schemas)

        def rows() -> Iterator[list[Any]]:
            for record in self._journal.in_order():
                data, error = record.get("data"), record["error"]
                is_paged = self._plan.keeps_pages and isinstance(data, list)
                for page, values in enumerate(data, 1) if is_paged else [(None, data)]:  # type: ignore[arg-type]
                    named = [record["file"], *([page] if self._plan.keeps_pages else []), record.get("type")]
                    yield [*named, *(fields_of(values, fields) if is_spread else [values]), error and error["message"]]

        named = ["file", *(["page"] if self._plan.keeps_pages else []), "type"]
        output.write_table([*named, *([f"data.{name}" for name in fields] if is_spread else ["data"]), "error"], rows)

    def _has_changed(self, document: Document) -> bool:
        """Copying a folder changes the stamps, and must not cost a second run."""
        recorded = self._journal.recorded[document.name]
        if document.stamp == recorded.stamp or document.stamp is None:
            return False
        try:
            return document.stamp[0] > LARGEST_FILE or self._folder.digest_of(document.name) != recorded.sha256
        except OSError:
            return False
