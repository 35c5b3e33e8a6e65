"""The process of a decoder. It draws pages, and also applies a user's schema, since either can take for ever."""

import base64
import io
from pathlib import Path
from typing import IO, Any

from forebay import strict_json
from forebay.documents import merging
from forebay.documents.job import LARGEST_FILE, Unreadable, Wanted, too_large
from forebay.documents.rendering import render
from forebay.schemas.checking import CHECK_SECONDS, TOO_SLOW, Json, Schema, SchemaMismatch
from forebay.system.limits import OutOfTime, cpu_time_limit
from forebay.system.process_pool import serve

_SHOWN_CONFLICTS = 3


def run(step: str, schema: Json, arguments: list[Any]) -> Json:
    """Return the step's `value`, or the code and reason of its `mismatch`."""
    try:
        return {"value": _STEPS[step](Schema("", schema), *arguments)}
    except SchemaMismatch as mismatch:
        return {"misfit": [str(mismatch), mismatch.code]}
    except (OutOfTime, MemoryError, RecursionError):
        return {"misfit": [f"the schema takes more than {CHECK_SECONDS} s, or too much memory, to apply", TOO_SLOW]}


def _for_one_page(schema: Schema) -> Json:
    with cpu_time_limit(CHECK_SECONDS):
        return merging.for_one_page(schema).json


def _merge(schema: Schema, answers: list[Any]) -> Json:
    merger = merging.Merger(schema)
    with cpu_time_limit(CHECK_SECONDS):
        merged = {"data": merger.merge(answers), "conflicts": merger.conflicts, "found_on": merger.found_on}
    if not merger.contradictions:
        return merged
    message = (
        f"its pages disagree: {'; '.join(merger.contradictions[:_SHOWN_CONFLICTS])}. If it holds several documents, "
        'split it or pass --keep-pages. If one page is to win, write NAME:TYPE:first or :last, or "x-merge" in JSON'
    )
    error = {"code": "conflicting_pages", "message": message}
    return {"error": error, "conflicts": merger.conflicts, "raw": strict_json.dumps(answers, ensure_ascii=False)}


_STEPS: dict[str, Any] = {"read": Schema.read, "for_one_page": _for_one_page, "merge": _merge}


def _answer(request: dict[str, Any], content: bytes) -> tuple[dict[str, Any], bytes]:
    if "step" in request:
        # Imported here, since a process that only decodes for a report has no use for it.

        return run(request["step"], request["schema"], request["arguments"]), b""
    try:
        with _opened(Path(request["path"])) if request["path"] else io.BytesIO(content) as file:
            page = render(file, Wanted(*request["wanted"]))
    except Unreadable as error:
        return {"error": [error.code, error.message]}, b""
    except OSError as error:
        return {"error": ["unreadable", f"the worker cannot read it: {error.strerror}"]}, b""
    url = f"data:{page.media_type};base64,".encode() + base64.b64encode(page.content)
    return {name: getattr(page, name) for name in ("pages", "is_unchanged", "other_turns", "offsets")}, url


def _opened(path: Path) -> IO[bytes]:
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise too_large(size)
    return path.open("rb")


if __name__ == "__main__":
    serve(_answer)
