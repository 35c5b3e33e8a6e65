"""The work that every contender is given, and the commands that a queue's producer answers."""

import http.client
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

PATH = "/v1/chat/completions"
IN_FLIGHT = 256
_WORDS = "the quick brown fox jumps over a lazy dog " * 24
_REST_SECONDS = 0.01

Body = dict[str, Any]


def redis_url() -> str:
    return os.environ["BENCH_REDIS_URL"]


def server_url() -> str:
    return os.environ["BENCH_SERVER_URL"]


def body(number: int) -> Body:
    return {"model": "simulator", "messages": [{"role": "user", "content": f"{number} {_WORDS}"}]}


def number_in(reply: Body) -> int:
    """The simulator's answer repeats the start of its prompt."""
    return int(reply["choices"][0]["message"]["content"].split()[1])


def answer_command(
    submit: Callable[[list[Body]], list[str]],
    collect: Callable[[list[str]], Iterable[Body]],
    round_trip: Callable[[Body], Body] | None = None,
) -> None:
    """The command and its argument come as JSON on standard input, and the answer goes out the same way."""
    command, argument = json.load(sys.stdin)
    if command == "submit":
        # The first job opens the connections.
        ids, bodies = submit([body(0)]), list(map(body, range(1, argument)))
        start = time.perf_counter()
        ids += submit(bodies)
        json.dump({"a_second": len(bodies) / (time.perf_counter() - start), "ids": ids}, sys.stdout)
    elif command == "collect":
        json.dump(list(map(number_in, collect(argument))), sys.stdout)
    elif command == "round_trips" and round_trip:
        json.dump(_times_beside_direct(round_trip, argument), sys.stdout)
    else:
        raise SystemExit(f"This producer has no command {command!r}")


def _times_beside_direct(round_trip: Callable[[Body], Body], count: int) -> dict[str, list[float]]:
    connection = http.client.HTTPConnection(urlsplit(server_url()).netloc)

    def direct(request: Body) -> Body:
        connection.request("POST", PATH, json.dumps(request).encode(), {"content-type": "application/json"})
        return dict(json.load(connection.getresponse()))

    times: dict[str, list[float]] = {"queued": [], "direct": []}
    for number in range(count):
        for name, call in (("queued", round_trip), ("direct", direct)):
            time.sleep(_REST_SECONDS)
            start = time.perf_counter()
            reply = call(body(number))
            times[name].append(1000 * (time.perf_counter() - start))
            if number_in(reply) != number:
                raise SystemExit(f"Request {number} has another's answer")
    return times
