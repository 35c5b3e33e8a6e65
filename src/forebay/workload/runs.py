"""What a replay measured: each request, the figures over them all, and the file that keeps both."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from forebay import strict_json
from forebay.errors import InputError
from forebay.files.text import TextFile
from forebay.protocol.recording import Count, Seconds

VERSION = 1
PERCENTILES = (50, 90, 95, 99)


class Sample(NamedTuple):
    """One request's times. They count from when it was due, so that a late start cannot hide a delay."""

    due: Seconds
    lag: Seconds
    """How late it was sent."""
    latency: Seconds
    first_token: Seconds | None
    prompt_tokens: Count
    output_tokens: Count
    error: str | None


class ReplayRun(BaseModel):
    forebay_run: int = VERSION
    source: str
    speed: float
    strategy: str
    servers: list[str]
    cache_hit_rate: float | None
    """The rate by the servers' own counters, which take in other clients' requests too."""
    samples: list[Sample]

    def summary(self) -> dict[str, Any]:
        done = [sample for sample in self.samples if not sample.error]
        seconds = max((sample.due + sample.latency for sample in self.samples), default=0)
        last_due = max((sample.due for sample in self.samples), default=0)

        def rate(count: float) -> float | None:
            return count / seconds if seconds else None

        return self.model_dump(exclude={"samples"}) | {
            "requests": len(self.samples),
            "failed": len(self.samples) - len(done),
            "errors": dict(Counter(sample.error for sample in self.samples if sample.error).most_common()),
            "seconds": seconds,
            "offered_per_second": (len(self.samples) - 1) / last_due if last_due else None,
            "requests_per_second": rate(len(done)),
            "prompt_tokens_per_second": rate(sum(sample.prompt_tokens for sample in done)),
            "output_tokens_per_second": rate(sum(sample.output_tokens for sample in done)),
            "latency_seconds": percentiles([sample.latency for sample in done]),
            "first_token_seconds": percentiles(
                [sample.first_token for sample in done if sample.first_token is not None]
            ),
            "lag_seconds": percentiles([sample.lag for sample in self.samples]),
        }

    def text(self) -> str:
        return strict_json.dumps(self.summary() | {"samples": self.samples}) + "\n"


def percentiles(values: Sequence[float]) -> dict[str, float | None]:
    """Return percentiles by nearest rank, so that each is a time that some request took."""
    ranked = sorted(values)
    shares = {f"p{share}": share for share in PERCENTILES} | {"max": 100}
    return {
        name: ranked[math.ceil(len(ranked) * share / 100) - 1] if ranked else None for name, share in shares.items()
    }


def is_saved_run(start: bytes) -> bool:
    return start.startswith(b'{"forebay_run"')


def read_run(path: Path) -> ReplayRun:
    wrong = f"{path} is not a run that `forebay replay --output` saved"
    try:
        fields = json.loads(TextFile(path).text())
    except (ValueError, RecursionError):
        raise InputError(wrong) from None
    if not (isinstance(fields, dict) and isinstance(version := fields.get("forebay_run"), int)):
        raise InputError(wrong)
    if version > VERSION:
        raise InputError(f"{path} was saved in format {version} by a later Forebay. This one reads format {VERSION}.")
    try:
        return ReplayRun.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{wrong} ({'.'.join(map(str, first['loc']))}: {first['msg']})") from None
