"""The limits that a container, or any control group, puts on this process."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NO_LIMIT = 2**60
"""The first version of control groups writes a number above this for no limit."""


def memory_limit(root: Path = Path("/")) -> int | None:
    """Return the tightest limit on memory in bytes, or None if there is none."""
    texts = (
        _read(folder / name) for folder in _folders(root, "memory") for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((int(text) for text in texts if text.isdecimal() and int(text) < _NO_LIMIT), default=None)


def cpu_limit(root: Path = Path("/")) -> int:
    """Return how many cores this process can keep busy."""
    cores = [os.cpu_count() or 1]
    for folder in _folders(root, "cpu"):
        text = (
            _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        quota, _, period = text.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            cores.append(math.ceil(int(quota) / int(period)))
    return min(cores)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's group and those above it. A container may see only the topmost."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
