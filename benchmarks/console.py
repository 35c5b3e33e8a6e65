"""Times each view of the console beside a thousand batches, and checks that ten open consoles slow no job."""

import os
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice

from selenium import webdriver

from benchmarks.batches import OPERATOR_KEY, Figure, Site, fresh_site
from benchmarks.rig import wait_until
from forebay import create_app
from forebay.queue.admin.status import read_brief_status
from forebay.queue.batches.controls import control
from forebay.queue.batches.records import all_batches

_HEADERS = {"authorization": f"Bearer {OPERATOR_KEY}"}
_CONSOLES, _REFRESH_SECONDS = 10, 2
_ROUNDS, _ROUND_SECONDS = 3, 40
"""Rows end in waves, half a second apart, so a short round would be off by a wave."""
_WHEN_LOADED = """
const done = arguments[0];
const calls = () => performance.getEntriesByType("resource").filter((each) => each.initiatorType == "fetch");
const look = () => document.querySelector("main[aria-busy=false] .view")
  ? done([performance.now() / 1000, [...new Set(calls().map((each) => each.name))]]) : setTimeout(look, 5);
look();
"""


def fill(site: Site) -> str:
    """Make 500 batches that are open, 500 that were cancelled, and one of a million rows, whose id is returned."""
    large = site.upload("default", 1_000_000)()
    starts = [site.upload(f"t{number}", 200) for number in range(10)]
    for number in range(1000):
        batch_id = starts[number % 10]()
        if number // 10 % 2:
            site.until(batch_id, lambda batch: batch["total"])
            control(site.client, batch_id, "cancel")
    site.until(large, lambda batch: batch["completed"] > 100)

    def have_all_started() -> bool:
        time.sleep(1)
        return all(batch["total"] for batch in all_batches(site.client, only_open=True))

    wait_until(have_all_started, "every batch to be checked")
    return large


@contextmanager
def browser() -> Iterator[webdriver.Chrome]:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or sys.exit("This needs chromium and chromedriver")
    flags = ["--headless", "--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *["--no-sandbox"] * (os.geteuid() == 0)]
    for flag in flags:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def load_times(site: Site, views: Sequence[str]) -> Iterator[tuple[float, list[str]]]:
    """Yield for each view the median of three whole loads, and the calls that it makes."""
    with browser() as driver:
        driver.get(str(site.http.base_url))
        driver.execute_script("sessionStorage['forebay.key'] = JSON.stringify(arguments[0])", OPERATOR_KEY)
        for view in views:
            loads = []
            for _ in range(3):
                driver.get("about:blank")
                driver.get(f"{site.http.base_url}#/{view}")
                loads.append(driver.execute_async_script(_WHEN_LOADED))
            yield statistics.median(seconds for seconds, _ in loads), loads[-1][1]


def one_round(site: Site, consoles: Sequence[Sequence[str]]) -> tuple[float, float]:
    """Return the rows a second and a critical job's median time, while the calls of those consoles are made."""
    stop = threading.Event()

    def refresh(number: int) -> None:
        stop.wait(number * _REFRESH_SECONDS / _CONSOLES)
        while not stop.is_set():
            for url in consoles[number]:
                site.http.get(url, headers=_HEADERS).raise_for_status()
            stop.wait(_REFRESH_SECONDS)

    with create_app(redis_url=site.url) as app, ThreadPoolExecutor(_CONSOLES) as threads:
        refreshing, times = threads.map(refresh, range(len(consoles))), []
        before, began = read_brief_status(site.client).totals["succeeded"], time.monotonic()
        while (sent := time.monotonic()) < began + _ROUND_SECONDS:
            app.tasks["forebay.chat"].delay("Hi", max_tokens=10, lane="critical").get(timeout=60)
            times.append(time.monotonic() - sent)
            time.sleep(0.1)
        rows = read_brief_status(site.client).totals["succeeded"] - before - len(times)
        rate = rows / (time.monotonic() - began)
        stop.set()
        list(refreshing)
    return rate, statistics.median(times)


def figures(site: Site) -> Iterator[Figure]:
    large = fill(site)
    views = ["", "batches", "batches?search=none", f"batch?id={large}", "jobs", f"job?id={large}-999999", "failures"]
    views += ["servers", "tenants", "tenant?name=t1", "start"]
    calls = []
    for view, (seconds, urls) in zip(views, list(load_times(site, views)), strict=True):
        calls.append(urls)
        yield Figure(f"#/{view} loads in {seconds:.2f} s", seconds < 1)
    rounds = [[one_round(site, list(islice(cycle(calls), n))) for n in (0, _CONSOLES)] for _ in range(_ROUNDS)]
    (rate, wait), (rate_then, wait_then) = (
        map(statistics.median, zip(*each, strict=True)) for each in zip(*rounds, strict=True)
    )
    yield Figure(f"{rate_then:.1f} rows a second with ten consoles, and {rate:.1f} with none", rate_then > 0.97 * rate)
    waits = f"A critical job takes {wait_then * 1000:.0f} ms with ten consoles, and {wait * 1000:.0f} with none"
    yield Figure(waits, wait_then < 1.05 * wait)


def main() -> None:
    with fresh_site() as site:
        found = list(figures(site))
    print(*(f"{'met   ' if each.is_met else 'MISSED'} {each.text}" for each in found), sep="\n")
    sys.exit(not all(each.is_met for each in found))


if __name__ == "__main__":
    main()
