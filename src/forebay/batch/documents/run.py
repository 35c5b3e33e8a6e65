"""One run over a folder, from what is new or changed to the finished output."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from forebay.batch.documents.item import DocumentItem, ExtractContext
from forebay.batch.documents.journal import DocumentJournal, RecordedDocument
from forebay.batch.documents.options import ExtractOptions
from forebay.batch.items import Ended, failure
from forebay.batch.output import Output, fields_of
from forebay.documents.job import LARGEST_FILE, too_large
from forebay.documents.merging import has_rule
from forebay.errors import InputError
from forebay.files.folder import Folder, ListedFile

WINDOW_BYTES = 512 * 2**20
"""The window has to hold a few hundred files to keep the servers full, where files are copied through Redis."""


class DocumentBatch:
    def __init__(self, folder: Folder, options: ExtractOptions, journal: DocumentJournal, limit: int | None) -> None:
        self._folder, self._options, self._journal = folder, options, journal
        self._documents = folder.files[:limit]

    @property
    def remaining(self) -> int:
        return sum(document.name not in self._journal.recorded for document in self._documents)

    def drop_outdated(self, forget: Callable[[Iterable[str]], None], *, retries_failed: bool) -> int:
        """Take out the records of files that have changed, and say how many.

        The record of a file that was renamed goes with it, and that of a file that is gone stays.
        """
        journal, recorded, root = self._journal, self._journal.recorded, self._folder.name
        present = {document.name: document for document in self._folder.files}
        changed = {name for name in present.keys() & recorded.keys() if self._has_changed(present[name])}
        new_names = self._new_names(present, changed)
        # Each record that still holds, by the name that its file has now.
        holding = {name: name for name in present.keys() & recorded.keys() - changed}
        holding |= {new: old for old, new in new_names.items()}
        self._check_folder(set(holding), changed - holding.keys() - new_names.keys())
        chosen = {document.name for document in self._documents}
        # What could not be read is no fault of the document's, and costs the server nothing to try again.
        failed = {name for name, each in recorded.items() if each.error_code == "unreadable"}
        failed |= {
            old
            for name, old in holding.items()
            if retries_failed and name in chosen and self._has_failed(recorded[old])
        }
        outdated = (changed & (chosen | holding.keys())) - new_names.keys()
        dropped = outdated | failed
        moved = {
            old: {"file": name, "folder": root, "stamp": present[name].stamp}
            for name, old in holding.items()
            if (old, recorded[old].folder, recorded[old].stamp) != (name, root, present[name].stamp)
        }
        if dropped or moved:
            attempts = range(self._options.attempts)
            forget(journal.job_id(name, recorded[name].sha256, attempt) for name in failed for attempt in attempts)
            kept = (record for record in journal.in_order() if record["file"] not in dropped)
            journal.rewrite(record | moved.get(record["file"], {}) for record in kept)
        return len(changed & chosen - holding.keys())

    def _has_failed(self, record: RecordedDocument) -> bool:
        """Return whether the record holds no data, or pages that format 1 merged though they disagreed."""
        schemas = (schema for schema in self._options.schemas if schema.name == record.type)
        return bool(record.error_code) or any(
            not has_rule(schema, name) for schema in schemas for name in record.conflicts
        )

    def _new_names(self, present: dict[str, ListedFile], changed: set[str]) -> dict[str, str]:
        """Return, by the name in its record, the name of each file that has been renamed or moved."""
        recorded = self._journal.recorded
        free: defaultdict[int, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name, each in recorded.items():
            is_gone = name not in present and not self._folder.has(name)
            if (is_gone or name in changed) and each.sha256 and each.stamp:
                free[each.stamp[0]][each.sha256].append(name)
        new_names = {}
        for name, document in present.items():
            if (name in changed or name not in recorded) and document.stamp and document.stamp[0] in free:
                with suppress(OSError):
                    if earlier := free[document.stamp[0]].get(self._folder.digest_of(name)):
                        new_names[earlier.pop()] = name
        return new_names

    def _check_folder(self, same: set[str], changed: set[str]) -> None:
        """Refuse a journal from another folder. Scanners reuse names, so its files would pass for changed ones."""
        recorded, root = self._journal.recorded, self._folder.name
        is_related = same or any(each.folder == root for each in recorded.values())
        foreign = [name for name in (changed if is_related else recorded) if recorded[name].folder != root]
        if foreign:
            raise InputError(
                f"{self._journal.path} holds the records of another folder, such as that of {min(foreign)!r} in "
                f"{recorded[min(foreign)].folder}. Choose another output, or delete those records."
            )

    def work(self) -> Iterator[Ended]:
        run = ExtractContext(self._options, self._folder, self._journal, round(time.time(), 3))
        for document in self._documents:
            if document.name in self._journal.recorded:
                continue
            if document.stamp is None:
                error = failure("unreadable", "it is a link to nothing, no regular file, or a closed folder")
            elif document.stamp[0] > LARGEST_FILE:
                error = failure(*too_large(document.stamp[0]).args)
            else:
                try:
                    item = DocumentItem(run, document, self._folder.digest_of(document.name))
                    yield item if document.is_supported else item.record(error=_unsupported(document))
                    continue
                except OSError as problem:
                    error = failure("unreadable", f"it cannot be read: {problem.strerror}")
            yield DocumentItem(run, document).record(error=error)

    def finish(self, output: Output) -> None:
        if not output.is_table:
            self._journal.rewrite(self._journal.in_order())
            if output.is_array:
                output.write_array()
            return
        fields = list({name: None for schema in self._options.schemas for name in schema.fields})
        is_spread = all(schema.fields for schema in self._options.schemas)

        def rows() -> Iterator[list[Any]]:
            for record in self._journal.in_order():
                data, error = record.get("data"), record["error"]
                is_paged = self._options.keeps_pages and isinstance(data, list)
                for page, values in enumerate(data, 1) if is_paged else [(None, data)]:  # type: ignore[arg-type]
                    named = [record["file"], *([page] if self._options.keeps_pages else []), record.get("type")]
                    yield [*named, *(fields_of(values, fields) if is_spread else [values]), error and error["message"]]

        named = ["file", *(["page"] if self._options.keeps_pages else []), "type"]
        output.write_table([*named, *([f"data.{name}" for name in fields] if is_spread else ["data"]), "error"], rows)

    def _has_changed(self, document: ListedFile) -> bool:
        """Return whether the file's content has changed. Copying a folder changes only the stamps, which must not
        count."""
        recorded = self._journal.recorded[document.name]
        if document.stamp == recorded.stamp or document.stamp is None:
            return False
        try:
            return document.stamp[0] > LARGEST_FILE or self._folder.digest_of(document.name) != recorded.sha256
        except OSError:
            return False


def _unsupported(document: ListedFile) -> dict[str, str]:
    kind = Path(document.name).suffix[1:].upper()
    advice = "Unpack it" if kind in ("ZIP", "7Z", "RAR") else "Save it as PDF"
    return failure("unsupported", f"{kind} files cannot be read. {advice}, or move it out of the folder")
