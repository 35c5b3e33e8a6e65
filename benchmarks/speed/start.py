"""What `forebay --help` loads."""

import re
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.speed.table import Measure, Target

_HEAVY = "Celery, httpx or OpenTelemetry"


def measure() -> Iterator[Measure]:
    command = [sys.executable, "-X", "importtime", "-m", "forebay", "--help"]
    imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    heavy = len(re.findall(r"\| +(celery|httpx|opentelemetry)\b", imports))
    yield Measure("Modules that `--help` imports", {_HEAVY: [heavy]}, [Target(_HEAVY, most=0, is_absolute=True)])
