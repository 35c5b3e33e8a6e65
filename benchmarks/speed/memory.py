"""One worker's memory with a thousand requests open, and then over a soak at that concurrency."""

import statistics
from collections import deque
from collections.abc import Iterator
from typing import Any

from benchmarks.peers import work
from benchmarks.rig import fresh_rig, peak_mib, wait_until
from benchmarks.speed.contenders import FOREBAY
from benchmarks.speed.table import Measure, Target
from forebay import create_app
from forebay.queue import producer
from forebay.queue.connection import connect

HELD = 1000
_FIRST_REPLY_SECONDS, _REPLY_SECONDS = 5, 0.5
"""Until all the requests are open, and from then on."""
_STEP, _STEPS_AHEAD = 1000, 4


def measure(jobs: int) -> Iterator[Measure]:
    resident: list[float] = []
    with (
        fresh_rig(_FIRST_REPLY_SECONDS) as rig,
        create_app(redis_url=rig.redis_url) as app,
        connect(rig.redis_url) as client,
    ):
        starts = deque(range(0, jobs, _STEP))
        sent: deque[tuple[range, list[Any]]] = deque()

        def send_ahead() -> None:
            while starts and len(sent) < _STEPS_AHEAD:
                numbers = range(starts[0], starts.popleft() + _STEP)
                sent.append((numbers, app.tasks["forebay.chat"].delay_many(map(work.body, numbers))))

        send_ahead()
        with FOREBAY.start(rig, "--concurrency", str(HELD)) as worker:
            wait_until(lambda: rig.server_state()["peak_in_flight"] >= HELD, f"{HELD} open requests")
            rig.set_options(first_token_seconds=_REPLY_SECONDS)
            while sent:
                numbers, step = sent.popleft()
                if list(map(work.number_in, app.ResultSet(step).get(timeout=300))) != list(numbers):
                    raise SystemExit("A job has another's answer")
                producer.forget(job.id for job in step).run(client)
                resident.append(worker.memory_info().rss / 2**20)
                send_ahead()
            peak = peak_mib(worker)
    tenth = len(resident) // 10
    rows = {
        "The last tenth": [statistics.mean(resident[-tenth:])],
        "The second tenth": [statistics.mean(resident[tenth : 2 * tenth])],
        "The peak": [peak],
    }
    targets = [Target("The second tenth", most=1.05), Target("The peak", most=150, is_absolute=True)]
    yield Measure(f"{jobs:,} jobs, {HELD:,} in flight, MiB", rows, targets)
