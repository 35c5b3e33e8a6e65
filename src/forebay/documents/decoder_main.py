"""A decoder's process.

A request has the bytes of the file, or none if it has a `path`, and the reply's bytes are the page as a data URL.
A request with a `step` is for work on a schema, and it and its reply have no bytes.
"""

import base64
import io
from pathlib import Path
from typing import IO, Any

from forebay.documents.job import LARGEST_FILE, Unreadable, Wanted, too_large
from forebay.documents.rendering import render
from forebay.system.process_pool import serve


def _answer(request: dict[str, Any], content: bytes) -> tuple[dict[str, Any], bytes]:
    if "step" in request:
        # Imported here, since a process that only decodes for a report has no use for it.
        from forebay.documents import schema_work

        return schema_work.run(request["step"], request["schema"], request["arguments"]), b""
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
