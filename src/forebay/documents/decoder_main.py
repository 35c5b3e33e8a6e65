"""A decoder's process. It answers one request after another, and ends with its standard input.

A request is a line of JSON and then `size` bytes of the file, or none if it has a `path`. So is a reply, whose bytes
are the page as a data URL. A request with a `step` is for work on a schema, and it and its reply have no bytes.
The one argument is the most memory that the process may take.
"""

import base64
import io
import json
import os
import resource
import signal
import sys
import warnings
from pathlib import Path
from typing import IO, Any

from forebay.documents.orders import LARGEST_FILE, Unreadable, too_large
from forebay.documents.rendering import render


def main() -> None:
    # What a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    for limit, most in ((resource.RLIMIT_AS, int(sys.argv[1])), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    while line := sys.stdin.buffer.readline():
        request = json.loads(line)
        content = sys.stdin.buffer.read(request["size"])
        # It ends the process, which nothing else would do in the middle of a decoder's C code.
        signal.setitimer(signal.ITIMER_REAL, request["seconds"])
        reply, url = _answer(request, content)
        signal.setitimer(signal.ITIMER_REAL, 0)
        replies.write(json.dumps(reply | {"size": len(url)}).encode() + b"\n" + url)
        replies.flush()


def _answer(request: dict[str, Any], content: bytes) -> tuple[dict[str, Any], bytes]:
    if "step" in request:
        # Imported here, since a process that only decodes for a report has no use for it.
        from forebay.documents import schema_work

        return schema_work.run(request["step"], request["schema"], request["arguments"]), b""
    try:
        with _opened(Path(request["path"])) if request["path"] else io.BytesIO(content) as file:
            page = render(file, request["page"], request["max_pixels"])
    except Unreadable as error:
        return {"error": [error.code, error.message]}, b""
    except OSError as error:
        return {"error": ["unreadable", f"the worker cannot read it: {error.strerror}"]}, b""
    url = f"data:{page.media_type};base64,".encode() + base64.b64encode(page.content)
    return {"pages": page.pages, "is_unchanged": page.is_unchanged}, url


def _opened(path: Path) -> IO[bytes]:
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise too_large(size)
    return path.open("rb")


if __name__ == "__main__":
    main()
