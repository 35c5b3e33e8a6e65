"""Checks the order among batches on 24 simulated slots, at default settings. It exits 1 if a target is missed.

Batches go through the gateway's Batch API, and every time is read from their records in Redis.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import httpx
import psutil

from benchmarks.rig import family, fresh_redis, peak_mib, running, simulated_server, wait_until
from forebay import create_app
from forebay.local.process import free_port
from forebay.queue.admin import demand
from forebay.queue.admin.status import read_status
from forebay.queue.admin.tenants import make_key, read_tenants
from forebay.queue.batches.controls import cancel_all_of, control
from forebay.queue.batches.records import BatchRecord, all_batches, read_batch
from forebay.queue.batches.reports import report_of
from forebay.queue.connection import Redis, connect
from forebay.settings import Settings

SLOTS, TOKEN_SECONDS, TOKENS = 24, 0.01, 50
OPERATOR_KEY = "the-operators-key"
_FOREBAY = (sys.executable, "-m", "forebay")


class Figure(NamedTuple):
    text: str
    is_met: bool


@dataclass
class Site:
    url: str
    client: Redis
    http: httpx.Client
    gateway: psutil.Process

    def upload(self, tenant: str, rows: int, tokens: int = TOKENS, padding: int = 0) -> Callable[..., str]:
        """Upload a file, and return a function that starts a batch of it within some seconds."""
        headers = {"authorization": f"Bearer {make_key(self.client, tenant)[0]}"}
        content = "".join(json.dumps({"custom_id": n, "body": _body(n, tokens, padding)}) + "\n" for n in range(rows))
        file = self.http.post("/v1/files", files={"file": content.encode()}, data={"purpose": "batch"}, headers=headers)

        def start(seconds: int = 86_400) -> str:
            asked = {"input_file_id": file.json()["id"], "endpoint": "/v1/chat/completions"}
            reply = self.http.post("/v1/batches", json=asked | {"completion_window": f"{seconds}s"}, headers=headers)
            return str(reply.raise_for_status().json()["id"])

        return start

    def until(self, batch_id: str, condition: Callable[[BatchRecord], object]) -> BatchRecord:
        wait_until(lambda: condition(self.record(batch_id)), batch_id)
        return self.record(batch_id)

    def record(self, batch_id: str) -> BatchRecord:
        found = read_batch(self.client, batch_id)
        assert found is not None
        return found

    def seconds_of(self, batch_id: str) -> float:
        ended = self.until(batch_id, lambda batch: batch.has_ended)
        return (ended["ended_at"] - ended["created_at"]) / 1000


def _body(number: int, tokens: int, padding: int = 0) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": f"row {number}{' x' * padding}"}], "min_tokens": tokens}


@contextmanager
def fresh_site() -> Iterator[Site]:
    with ExitStack() as stack:
        url, _ = stack.enter_context(fresh_redis())
        speed = ("--slots", str(SLOTS), "--first-token-seconds", "0", "--token-seconds", str(TOKEN_SECONDS))
        server, port = stack.enter_context(simulated_server(*speed)), free_port()
        files = stack.enter_context(tempfile.TemporaryDirectory())
        variables = {"FOREBAY_REDIS_URL": url, "FOREBAY_SERVERS": server, "FOREBAY_GATEWAY__FILES_URL": files}
        variables["FOREBAY_GATEWAY__OPERATOR_KEY"] = OPERATOR_KEY
        stack.enter_context(running([*_FOREBAY, "worker"], variables))
        gateway = stack.enter_context(running([*_FOREBAY, "gateway", "--port", str(port)], variables))
        client = stack.enter_context(connect(url))
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60))
        wait_until(lambda: http.get("/readyz").is_success and demand.count_jobs("forebay").run(client).workers, "all")
        site = Site(url, client, http, gateway)
        # The worker finds the server's limit.
        site.seconds_of(site.upload("warm", 200)())
        yield site


def trial(site: Site) -> Iterator[Figure]:
    for tokens in (TOKENS, 6 * TOKENS):
        start_trial = site.upload("ann", 20, tokens)
        alone = min(site.seconds_of(start_trial()) for _ in range(2))
        night = site.upload("ann", 100_000, tokens)()
        site.until(night, lambda batch: batch["ended"])
        beside = max(site.seconds_of(start_trial()) for _ in range(3))
        control(site.client, night, "cancel")
        site.seconds_of(night)
        text = (
            f"20 rows take {alone:.1f} s alone, and at worst {beside:.1f} s beside 100,000: {beside / alone:.2f} times"
        )
        yield Figure(text, beside <= 3 * alone)


def deadlines(site: Site) -> Iterator[Figure]:
    """The deadlines leave a tenth to spare in one order, and the batches come in the opposite one."""
    rate = 600 / site.seconds_of(site.upload("ann", 600)())
    chance = random.Random(1)
    sizes = [chance.randrange(150, 450) for _ in range(10)]
    terms = [(rows, round(1.1 * total / rate + 2)) for rows, total in zip(sizes, accumulate(sizes), strict=True)]
    terms.reverse()
    starts = [(site.upload("ann", rows), seconds) for rows, seconds in terms]
    batches = [start(seconds) for start, seconds in starts]
    met = sum(not site.until(batch, lambda batch: batch.has_ended).stop for batch in batches)

    with create_app(redis_url=site.url) as app:
        chat, started = app.tasks["forebay.chat"], time.monotonic()
        loose = [[chat.delay(_body(n, TOKENS), lane="batch") for n in range(rows)] for rows, _ in terms]
        missed = 0
        for jobs, (_, seconds) in zip(loose, terms, strict=True):
            jobs[-1].get(timeout=300)
            missed += time.monotonic() - started > seconds
    yield Figure(f"{met} of 10 deadlines are met, where first in, first out misses {missed}", met == 10 and missed >= 3)


def forecast(site: Site) -> Iterator[Figure]:
    for others in ((), ((600, TOKENS), (150, 6 * TOKENS))):
        for rows, tokens in others:
            site.upload("ann", rows, tokens)()
        half = site.until(site.upload("ann", 1200)(), lambda batch: 2 * batch["ended"] >= 1200)
        said = report_of(half, read_status(site.client), Settings()).seconds_left or 0
        left = (site.until(half.id, lambda batch: batch.has_ended).time("ended_at") or 0) - half.now
        text = f"At half way, beside {len(others)} others, the forecast is {said:.1f} s and the rest takes {left:.1f} s"
        yield Figure(text, abs(said - left) <= 0.15 * left)


def shares(site: Site) -> Iterator[Figure]:
    """One tenant has eight batches that are all late, one has a batch of long answers, and one has a weight of 2."""
    read_tenants("cy", {"weight": 2}).run(site.client)
    start_late = site.upload("ann", 5000)
    for _ in range(8):
        start_late(120)
    site.upload("cy", 5000, TOKENS // 2)()
    # A tenant's first rows are charged by a guess, which its first replies put right.
    site.until(site.upload("bob", 5000, 4 * TOKENS)(), lambda batch: batch["ended"] > 40)

    def used(tenant: str) -> int:
        batches = all_batches(site.client, tenant=tenant, with_report=True)
        return sum(each.input_tokens + each.output_tokens for batch in batches for each in batch.tokens)

    due, before = {"ann": 0.25, "bob": 0.25, "cy": 0.5}, {name: used(name) for name in ("ann", "bob", "cy")}
    time.sleep(40)
    tokens = {name: used(name) - before[name] for name in due}
    error = max(abs(tokens[name] / sum(tokens.values()) / share - 1) for name, share in due.items())
    yield Figure(f"The tenants' shares are within {error:.1%} of their weights", error <= 0.05)


def thousand(site: Site) -> Iterator[Figure]:
    starts, began = [site.upload(f"t{number}", 500, 5, padding=500) for number in range(10)], time.monotonic()
    for number in range(1000):
        starts[number % 10]()

    def have_all_moved() -> bool:
        time.sleep(2)
        return all(batch["completed"] for batch in all_batches(site.client))

    wait_until(have_all_moved, "every batch to move")
    seconds, memory = time.monotonic() - began, max(map(peak_mib, family(site.gateway)))
    rows = sum(batch["jobs"] for batch in all_batches(site.client, only_open=True))
    text = f"1,000 batches of 500 rows of 1 KB have all recorded rows after {seconds:.0f} s"
    yield Figure(f"{text}, with {rows:,} rows in Redis and {memory:.0f} MiB in the feeder", memory < 512)
    for number in range(10):
        cancel_all_of(site.client, f"t{number}", None)


CASES = {case.__name__: case for case in (trial, deadlines, forecast, shares, thousand)}


def main() -> None:
    if unknown := set(sys.argv[1:]) - CASES.keys():
        raise SystemExit(f"No such case: {', '.join(unknown)}. There are: {', '.join(CASES)}")
    is_missed = False
    for name in sys.argv[1:] or CASES:
        with fresh_site() as site:
            for figure in CASES[name](site):
                print(f"{'met   ' if figure.is_met else 'MISSED'} {figure.text}", flush=True)
                is_missed |= not figure.is_met
    sys.exit(is_missed)


if __name__ == "__main__":
    main()
