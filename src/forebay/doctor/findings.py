"""Defines what one of the doctor's checks reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    check: str
    found: str
    advice: str | None = None
    exit_code: int = 0


def ok(check: str, found: str) -> Finding:
    return Finding("ok", check, found)


def warning(check: str, found: str, advice: str) -> Finding:
    return Finding("warning", check, found, advice)


def problem(check: str, found: str, advice: str, exit_code: int = 1) -> Finding:
    """Return a finding that means that jobs can be lost, or cannot run."""
    return Finding("problem", check, found, advice, exit_code)
