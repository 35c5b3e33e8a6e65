"""A batch's journal, as segments that never change, since an object store cannot append.

A segment counts only once Redis has its name, and Redis takes names only from the batch's owner. So what a crashed
or replaced owner wrote is never read.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from forebay import strict_json
from forebay.batch.journal import Result
from forebay.gateway.batches.lease import EXPIRED, BatchLease
from forebay.gateway.files import records
from forebay.gateway.files.store import BLOCK_BYTES, Store, content_of
from forebay.protocol.routes import ROUTE_OF_PATH
from forebay.queue.scripts import in_batches

OUTPUT, ERROR = "output", "error"

_RATE_SECONDS = 60
_MOST_READ_AT_ONCE = 64


class SegmentJournal:
    noun = "row"

    def __init__(self, lease: BatchLease, store: Store) -> None:
        self.run_id = lease.batch.id
        self._lease = lease
        self._store = store
        self._route = ROUTE_OF_PATH[lease.batch.request.endpoint]
        self._commits = 0
        self._marks = deque([(time.monotonic(), 0)])
        """Recent times, each with how many rows this owner had recorded by then."""

    def append(self, results: Sequence[Result]) -> None:
        """Write the results as new segments and commit them. Each has its `row`, which is left out of the line."""
        self._lease.check()
        self._commits += 1
        lines: dict[str, list[bytes]] = {}
        counts: Counter[str] = Counter()
        for result in results:
            is_answered = bool(result["response"]) and result["response"]["status_code"] == 200
            counts["completed" if is_answered else "failed"] += 1
            counts["expired_rows"] += bool(result["error"]) and result["error"]["code"] == EXPIRED
            if is_answered:
                counts.update(self._route.usage(result["response"]["body"])._asdict())
            # ASCII escapes keep it on one line for any reader.
            line = strict_json.dumps({name: value for name, value in result.items() if name != "row"}).encode() + b"\n"
            lines.setdefault(OUTPUT if is_answered else ERROR, []).append(line)
        names = []
        for kind, some in lines.items():
            content = b"".join(some)
            names.append(f"{self._lease.fence.owner}-{self._commits}-{len(content)}.{kind}")
            self._store.put(self._path(names[-1]), content)
        rows = [result["row"] for result in results]
        self._lease.run(records.commit_rows(self._lease.fence, self._commits, rows, names, counts, self._rate(rows)))

    def contents(self, names: Sequence[str]) -> Iterator[bytes]:
        """Yield the content of each segment. Small ones are fetched many at a time."""
        for group in in_batches(names, _size_in_name, BLOCK_BYTES, _MOST_READ_AT_ONCE):
            self._lease.check()
            yield from self._store.read_all(list(map(self._path, group)))

    def _path(self, name: str) -> str:
        return f"{content_of(self.run_id)}/{name}"

    def _rate(self, rows: Sequence[int]) -> float:
        """Note these rows, and return the rows recorded a second over about the last minute."""
        now, marks = time.monotonic(), self._marks
        marks.append((now, marks[-1][1] + len(rows)))
        while len(marks) > 2 and marks[1][0] < now - _RATE_SECONDS:
            marks.popleft()
        return (marks[-1][1] - marks[0][1]) / max(now - marks[0][0], 0.001)


def _size_in_name(name: str) -> int:
    return int(name.partition(".")[0].rpartition("-")[2])
