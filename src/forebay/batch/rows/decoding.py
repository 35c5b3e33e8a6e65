"""Decodes the rows' pictures as `forebay extract` does its pages, a few rows ahead of the one that is asked for."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from forebay.batch.rows.pictures import MOST_PICTURES, Picture
from forebay.batch.rows.requests import Row
from forebay.documents import decoders
from forebay.documents.job import Unreadable, Wanted

_FirstPages = list[tuple[Picture, bytes, Future[decoders.Picture]]]


def with_decoded_pictures(rows: Iterable[Row], max_pixels: int) -> Iterator[Row]:
    """Yield the rows with each picture as a data URL, upright and within the pixels. A bad one fails its row."""
    with decoders.Decoders() as pool:
        ahead: deque[tuple[Row, _FirstPages]] = deque()
        for row in rows:
            contents = () if row.problem else ((each, each.content) for each in row.pictures)
            first = _wanted(0, max_pixels)
            ahead.append((row, [(each, data, pool.render(data, first)) for each, data in contents if data is not None]))
            if len(ahead) > 2 * pool.count:
                yield _decoded(*ahead.popleft(), pool, max_pixels)
        while ahead:
            yield _decoded(*ahead.popleft(), pool, max_pixels)


def _wanted(page: int, max_pixels: int) -> Wanted:
    # A page is turned by its lines of text, which a photo does not have.
    return Wanted(page, max_pixels, turn=0)


def _decoded(row: Row, first_pages: _FirstPages, pool: decoders.Decoders, max_pixels: int) -> Row:
    urls: dict[str, list[str]] = {}
    room, row.pictures = MOST_PICTURES, ()
    for picture, content, future in first_pages:
        try:
            if (room := room - (first := future.result()).pages) < 0:
                raise Unreadable("too_large", f"with its pages the row has more than {MOST_PICTURES} pictures")
            others = [pool.render(content, _wanted(page, max_pixels)) for page in range(1, first.pages)]
            urls[picture.mark] = [first.url, *(each.result().url for each in others)]
        except Unreadable as problem:
            row.problem = problem.code, f"{row.place}: {picture.name}: {problem.message}"
            return row
    if urls and row.body:
        *earlier, last = row.body["messages"]
        parts = [each for part in last["content"] for each in _parts_for(part, urls)]
        row.body = row.body | {"messages": [*earlier, last | {"content": parts}]}
    return row


def _parts_for(part: Any, urls: dict[str, list[str]]) -> list[Any]:
    image = part.get("image_url") if isinstance(part, dict) else None
    pages = urls.get(str(image.get("url"))) if isinstance(image, dict) else None
    return [part | {"image_url": {"url": url}} for url in pages] if pages else [part]
