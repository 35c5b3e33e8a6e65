"""From a document to its job, and from the job's outcome to a record."""

import base64
import os
import time
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

from forebay import strict_json
from forebay.batch.documents.journal import DocumentJournal
from forebay.batch.documents.options import ExtractOptions
from forebay.batch.items import Ended, Outcome, batch_job, failure
from forebay.batch.journal import Result
from forebay.documents.job import TASK
from forebay.errors import InvalidJob
from forebay.files.folder import Folder, ListedFile
from forebay.humanize import counted
from forebay.queue.records import NewJob
from forebay.schemas.checking import SchemaMismatch

LARGEST_COPY = 26 * 2**20
"""The largest file that is copied through Redis. It is put in base64 twice, and then just fits in a job."""


@dataclass(frozen=True)
class ExtractContext:
    options: ExtractOptions
    folder: Folder
    journal: DocumentJournal
    started_at: float


@dataclass(frozen=True)
class DocumentItem:
    run: ExtractContext
    document: ListedFile
    sha256: str | None = None
    attempt: int = 0
    complaint: str | None = None
    type: str | None = None
    earlier_usage: dict[str, int] | None = None
    rows = 1

    @property
    def name(self) -> str:
        return self.document.name

    @property
    def job_id(self) -> str:
        return self.run.journal.job_id(self.name, self.sha256, self.attempt)

    def job(self) -> NewJob:
        options, name = self.run.options, self.document.name
        order: dict[str, Any] = options.order | self._file() | {"complaint": self.complaint}
        if options.server_folder:
            order["server_url"] = (options.server_folder / name).as_uri()
        if self.complaint:
            # The type is settled.
            order["types"] = [each for each in order["types"] if each["name"] == self.type]
        return batch_job(TASK, order, self.job_id)

    def end(self, outcome: Outcome) -> Ended:
        if outcome.error:
            return self.record(error=outcome.error)
        found, earlier = outcome.value, self.earlier_usage or {}
        found["usage"] = earlier | {name: count + earlier.get(name, 0) for name, count in found["usage"].items()}
        return self.record(**found) if found.get("error") else self._checked(found)

    def _checked(self, found: dict[str, Any]) -> Ended:
        """Check the merged record. The worker has checked each page, but has neither the whole nor the Pydantic
        model."""
        options, data = self.run.options, found["data"]
        schema = next(schema for schema in options.schemas if schema.name == found["type"])
        try:
            found["data"] = [schema.checked(page) for page in data] if options.keeps_pages else schema.checked(data)
        except SchemaMismatch as mismatch:
            if (attempt := self.attempt + 1) < options.attempts:
                return replace(
                    self, attempt=attempt, complaint=str(mismatch), type=schema.name, earlier_usage=found["usage"]
                )
            error = failure(
                mismatch.code, f"no answer could be used in {counted(options.attempts, 'attempt')}: {mismatch}"
            )
            found |= {"data": None, "error": error, "raw": strict_json.dumps(data, ensure_ascii=False)}
        return self.record(**found)

    def record(self, **found: Any) -> Result:
        blank = {"file": self.document.name, "type": None, "data": None, "error": None, "raw": None, "pages": None}
        file = {"folder": self.run.folder.name, "sha256": self.sha256, "stamp": self.document.stamp}
        return blank | found | file | {"started_at": self.run.started_at, "ended_at": round(time.time(), 3)}

    def _file(self) -> dict[str, Any]:
        volume, folder = self.run.options.volume, self.run.folder
        path, size = folder.path_of(self.name), self.document.stamp[0] if self.document.stamp else 0
        if volume and path and (path := path.resolve()).is_relative_to(volume):
            return {"path": quote(os.fsencode(path.relative_to(volume))), "size": size}
        if size > LARGEST_COPY:
            raise InvalidJob(
                f"it has over {LARGEST_COPY // 2**20} MiB, which is too much to go through Redis. "
                "Put it on a volume that the workers share, and set documents.volume"
            )
        try:
            return {"content": base64.b64encode(folder.read(self.name)).decode()}
        except OSError as error:
            raise InvalidJob(f"it cannot be read: {error.strerror}") from None
