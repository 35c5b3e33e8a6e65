"""The process that reads and writes a gateway's tables."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from forebay.batch.downloads import ERROR, OUTPUT, job_results, lines_in, mended_results, stored_results
from forebay.batch.exports import export
from forebay.batch.openai_line import BadLine, route_of_line
from forebay.batch.remote_store import ContentGone
from forebay.errors import ConfigurationError, InputError
from forebay.files.source import Source
from forebay.files.text import TextFile
from forebay.gateway.batches.validation import records_of, text_of
from forebay.gateway.errors import without_addresses
from forebay.gateway.files.store import Gone, Store, StoredFile, StoreFailed, content_of
from forebay.gateway.files.store_requests import read_for_download
from forebay.gateway.tables import converting
from forebay.gateway.tables.orders import PROBLEM, Reading, Recipe, StoredInput
from forebay.queue.connection import REDIS_ERRORS, connect
from forebay.settings import Settings
from forebay.system.process_pool import serve
from forebay.tables.cells import as_text
from forebay.tables.results import INPUT

Order = dict[str, Any]

_LONGEST_CELL = 2000
_store_at = cache(Store)


def _answer(order: Order, _: bytes) -> tuple[Order, bytes]:
    settings = Settings.model_validate(order["settings"])
    try:
        return {"value": _STEPS[order["step"]](order, settings, _store_at(settings.gateway.files_url))}, b""
    except (InputError, ConfigurationError) as error:
        return {"fault": "input", "message": str(error)}, b""
    except converting.TooLarge as error:
        return {"fault": "size", "message": str(error)}, b""
    except (Gone, ContentGone):
        return {"fault": "gone"}, b""
    except (StoreFailed, *REDIS_ERRORS):
        return {"fault": "store"}, b""


def _table_in(order: Order, store: Store) -> tuple[Source, Recipe, Reading]:
    file, reading = StoredInput(**order["file"]), Reading(**order["reading"])
    stored = StoredFile(store, file.id, file.size)
    reading.encoding = reading.encoding or file.charset
    source = Source(Path(file.filename), stored.raw, file.filename)
    if source.start(2) == b"\x1f\x8b":
        # A small upload could unpack to any size.
        raise InputError("The file is gzip. Upload it unpacked.")
    return source, Recipe(**order["recipe"]), reading


def _preview(order: Order, settings: Settings, store: Store) -> Any:
    return converting.preview(*_table_in(order, store), settings).model_dump()


def _convert(order: Order, settings: Settings, store: Store) -> Any:
    with store.writer(content_of(order["into"])) as writer:
        limits = settings.gateway.max_rows, order["most_bytes"]
        return converting.convert(*_table_in(order, store), writer, *limits).model_dump()


def _text_in(order: Order, store: Store) -> TextFile:
    file = StoredInput(**order["file"])
    return text_of(StoredFile(store, file.id, file.size), file.charset)


def _request(order: Order, settings: Settings, store: Store) -> Any:
    text = _text_in(order, store)
    # The gateway's own file has one row on each line, so the rows before it need not be parsed.
    if order["file"]["recipe"] is not None:
        lines = (json.loads(line) for _, line in islice(text.lines(), order["row"], None))
    else:
        lines = (record.fields for record in islice(records_of(text), order["row"], None))
    if (line := next(lines, None)) is None:
        return None
    prompt, cells = "", line.get(INPUT)
    with suppress(BadLine):
        if PROBLEM not in line:
            prompt = converting.prompt_in(route_of_line(None, line.get("url"), line.get("body")), line["body"])
    shown = (
        {name: converting.cut_short(as_text(cell), _LONGEST_CELL) for name, cell in cells.items()}
        if isinstance(cells, dict)
        else None
    )
    return {"prompt": prompt, INPUT: shown}


def _export(order: Order, settings: Settings, store: Store) -> Any:
    def requests() -> Iterator[Order]:
        # The tenant may have deleted its input, and the results are still worth having.
        with suppress(Gone):
            yield from (record.fields for record in records_of(_text_in(order, store))) if order["file"] else ()

    with connect(settings.shared_redis_url) as client, Path(order["path"]).open("r+b") as file:
        read, choices = partial(read_for_download, store), {name: order[name] for name in ("only_failed", "only_input")}
        if order["is_stored"]:
            kinds = [ERROR] if order["only_failed"] else [OUTPUT, ERROR]
            results = lines_in(stored_results(client, order["batch"], read, kinds))
        else:
            reword = without_addresses if order["hides_servers"] else str
            results = job_results(client, order["batch"], only_failed=order["only_failed"], reword=reword)
        mended = mended_results(client, order["batch"], read)
        return export(file, Path(order["path"]).suffix, results, requests(), mended, **choices)


_STEPS = {"preview": _preview, "convert": _convert, "request": _request, "export": _export}

if __name__ == "__main__":
    logging.disable()
    serve(_answer)
