"""Reading a workload from a recording, an Azure trace or a Mooncake trace. The first line says which it is."""

import csv
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import BaseModel, Field, ValidationError

from forebay.errors import InputError
from forebay.files.text import TextFile
from forebay.protocol.recording import FORMAT_FIELD, Count, read_recording
from forebay.workload.arrivals import MOST_ARRIVALS, MOST_TOKENS, Arrival
from forebay.workload.runs import is_saved_run

_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_UNKNOWN_OUTPUT_TOKENS = 16


def read_workload(path: Path, limit: int | None = None) -> list[Arrival]:
    """Return the requests in order of time, from 0. `limit` takes only the first so many of the file."""
    with closing(cast(Any, TextFile(path).lines())) as lines:
        _, first = next(lines, (0, ""))
    if not first:
        raise InputError(f"{path} is empty")
    if is_saved_run(first.encode()):
        raise InputError(f"{path} is a saved run, which cannot be played. Show it with `forebay compare`.")
    reader = _recording if FORMAT_FIELD in first else _mooncake if first.startswith("{") else _azure
    with closing(cast(Any, reader(path))) as found:
        arrivals: list[Arrival] = list(islice(found, limit or MOST_ARRIVALS + 1))
    if len(arrivals) > MOST_ARRIVALS:
        raise InputError(f"{path} has over {MOST_ARRIVALS:,} requests. Take its start with --requests.")
    if not arrivals:
        raise InputError(f"{path} has no request")
    arrivals.sort(key=lambda arrival: arrival.at)
    start = arrivals[0].at
    for arrival in arrivals:
        arrival.at -= start
    return arrivals


def _recording(path: Path) -> Iterator[Arrival]:
    for call in read_recording(path):
        output_tokens = call.output_tokens or _UNKNOWN_OUTPUT_TOKENS
        yield Arrival(
            call.at, call.prompt_tokens, output_tokens, call.kind, call.model, call.inputs, request=call.request
        )


class _MooncakeLine(BaseModel):
    timestamp: Annotated[float, Field(ge=0, lt=10**14, allow_inf_nan=False)]
    input_length: Count
    output_length: Count
    hash_ids: tuple[int, ...] = ()


def _mooncake(path: Path) -> Iterator[Arrival]:
    for number, text in TextFile(path).lines():
        try:
            line = _MooncakeLine.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            reason = f"field {first['loc'][0]!r}: {first['msg']}" if first["loc"] else "no JSON object"
            raise InputError(f"{path}, line {number}: neither a recording nor a Mooncake trace ({reason})") from None
        yield Arrival(line.timestamp / 1000, line.input_length, line.output_length, blocks=line.hash_ids)


def _azure(path: Path) -> Iterator[Arrival]:
    lines = TextFile(path).lines()
    _, header = next(lines)
    if header.lower().startswith("sep="):
        _, header = next(lines, (0, ""))
    # A spreadsheet saves with its locale's separator.
    separator = max(",;\t", key=header.count)
    names = [name.lower() for name in _cells(header, separator)]
    if not all(name.lower() in names for name in _AZURE_COLUMNS):
        raise InputError(
            f"{path} is no recording, Mooncake trace, or Azure trace with the columns {', '.join(_AZURE_COLUMNS)}"
        )
    columns = [names.index(name.lower()) for name in _AZURE_COLUMNS]
    for number, text in lines:
        cells = _cells(text, separator)
        if text.strip(separator + '" ') and text != header:
            moment, prompt, output = (cells[column] if column < len(cells) else "" for column in columns)
            place = f"{path}, line {number}"
            yield Arrival(
                _moment(moment, place), _count(prompt, "ContextTokens", place), _count(output, "GeneratedTokens", place)
            )


def _cells(text: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def _moment(text: str, place: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"{place}: TIMESTAMP is {text[:40]!r}. Expected a date and time like 2023-11-16 18:15:46.68"
        ) from None


def _count(text: str, column: str, place: str) -> int:
    with suppress(ValueError):
        # In many locales 1.000 is a thousand.
        if (count := float(text)).is_integer() and 0 <= count <= MOST_TOKENS and not text.endswith(".000"):
            return int(count)
    raise InputError(f"{place}: {column} is {text[:40]!r}. Expected a whole number from 0 to {MOST_TOKENS:,}")
