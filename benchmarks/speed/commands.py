"""How many commands the scripts make in Redis."""

from collections.abc import Iterator

from benchmarks import redis_cost
from benchmarks.speed.table import Measure, Target


def measure() -> Iterator[Measure]:
    for name, most in (("64 jobs a call", 8), ("One job a call", 50)):
        count = sum(redis_cost.measure(redis_cost.CASES[name], redis_cost.commands).values())
        yield Measure("Redis commands for a job", {name: [count]}, [Target(name, most=most, is_absolute=True)])
    name, count = "An empty claim", redis_cost.commands_of_an_empty_claim()
    yield Measure("Redis commands", {name: [count]}, [Target(name, most=5, is_absolute=True)])
