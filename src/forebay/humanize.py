"""Writes numbers and names for a sentence."""

import re


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def snake_case(name: str) -> str:
    """Return a class's name as a code, such as `invalid_model` for `InvalidModel`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
