"""A batch's journal, as segments that never change, since an object store cannot append.

A segment counts only once Redis has its name, and Redis takes names only from the batch's owner. So what a crashed
or replaced owner wrote is never read.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from forebay import strict_json
from forebay.batch.downloads import ERROR, OUTPUT, lines_in, stored_results
from forebay.batch.journal import SAVED_BY, Result
from forebay.gateway.batches.lease import BatchLease
from forebay.gateway.batches.rows import CANCELLED, EXPIRED
from forebay.gateway.files import records
from forebay.gateway.files.store import BLOCK_BYTES, Store, content_of
from forebay.protocol.routes import ROUTE_OF_URL
from forebay.queue.batches.failures import FailureTally
from forebay.queue.scripts import in_batches

_ROW_IN_LINE = re.compile(rb'\{"id": "batch_req_\w+-(\d+)"')


class SegmentJournal:
    noun = "row"

    def __init__(self, lease: BatchLease, store: Store) -> None:
        self._lease = lease
        self._store = store
        self._route = None if lease.batch.is_handed else ROUTE_OF_URL[lease.batch.request.endpoint]
        # A command reads the lines of a batch that it has handed over, and the others keep to OpenAI's shape.
        self._own_fields = ("row",) if lease.batch.is_handed else ("row", SAVED_BY)
        self._commits = 0
        self.jobs_a_row: Callable[[], float] = lambda: 1

    def append(self, results: Sequence[Result]) -> None:
        """Write the results as new segments and commit them. Each has its `row`, which is left out of the line."""
        self._lease.check()
        lines: dict[str, list[bytes]] = {}
        counts: Counter[str] = Counter()
        failures = FailureTally()
        for result in results:
            response = result["response"]
            counts.update(saved=int(SAVED_BY in result))
            if error := result["error"] or (response["status_code"] != 200 and response["body"]["error"]):
                counts.update(failed=1, expired_rows=int(error["code"] == EXPIRED))
                counts.update(cancelled_rows=int(error["code"] == CANCELLED))
                failures.add(error["code"], result["custom_id"], error["message"])
            else:
                route = None if result.get(SAVED_BY) == "twin" else self._route
                counts.update(route.usage(response["body"])._asdict() if route else {}, completed=1)
            # ASCII escapes keep it on one line for any reader.
            shown = {name: value for name, value in result.items() if name not in self._own_fields}
            line = strict_json.dumps(shown).encode() + b"\n"
            lines.setdefault(ERROR if error else OUTPUT, []).append(line)
        names = [self._put(kind, some) for kind, some in lines.items()]
        rows = [result["row"] for result in results]
        self._lease.run(
            records.commit_rows(self._lease.fence, self._commits, rows, names, counts, failures, self.jobs_a_row())
        )

    def contents(self, kind: str) -> Iterator[bytes]:
        """Yield the results of one kind in pieces."""
        for piece in stored_results(self._lease.client, self._lease.batch.id, self._store.read_ranges, [kind]):
            self._lease.check()
            yield piece

    def answers_so_far(self, total: int) -> records.RecordedRows:
        """Return the rows that the batch had answered at its end, with their lines in new segments if it has none."""
        done, segments = bytearray(total // 8 + 1), []
        for lines in in_batches(lines_in(self.contents(OUTPUT)), len, BLOCK_BYTES):
            for found in filter(None, map(_ROW_IN_LINE.match, lines)):
                done[int(found[1]) >> 3] |= 128 >> (int(found[1]) & 7)
            if not self._lease.batch.is_handed:
                segments.append(self._put(OUTPUT, lines))
        return records.RecordedRows(bytes(done), segments)

    def _put(self, kind: str, lines: list[bytes]) -> str:
        self._commits += 1
        content = b"".join(lines)
        name = f"{self._lease.fence.owner}-{self._commits}-{len(content)}.{kind}"
        self._store.put(f"{content_of(self._lease.batch.id)}/{name}", content)
        return name
