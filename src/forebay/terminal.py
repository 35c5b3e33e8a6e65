"""Printing for a terminal or a script."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from forebay import strict_json
from forebay.errors import InputError


def harmless(text: str, encoding: str | None = None) -> str:
    """Return the text with its control characters escaped, so that an answer cannot send commands to the terminal."""
    encoding = encoding or sys.stdout.encoding
    escaped = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    _print(harmless(text))


def note(text: str) -> None:
    """Print to standard error, where a script that reads the output does not get it."""
    print(harmless(text, sys.stderr.encoding), file=sys.stderr)


def say_json(value: Any) -> None:
    """Print JSON on one line, so that a command that repeats gives JSON Lines."""
    _print(strict_json.dumps(value))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], *, right_from: int | None = None) -> str:
    """Return plain columns, with numbers on the right. Nothing is cut short, since an id has to be copied whole."""
    from rich.cells import cell_len

    values = [list(row) for row in rows]
    is_number = [all(isinstance(row[column], int) for row in values) for column in range(len(header))]
    if right_from is not None:
        is_number[right_from:] = [True] * (len(header) - right_from)
    lines = [list(header), *([_cell(value) for value in row] for row in values)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if is_right else cell + " " * (width - cell_len(cell))
            for cell, width, is_right in zip(line, widths, is_number, strict=True)
        ).rstrip()
        for line in lines
    )


def _cell(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else " ".join(harmless(str(value or "-")).split())


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        # Or Python would fail again at the exit, on what is still in the buffer.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise InputError(f"Cannot write the output: {error.strerror}") from None
