"""Room for as many sockets as there are requests in flight."""

import resource
from contextlib import suppress


def raise_open_file_limit() -> None:
    """The usual soft limit is 1,024, or 256 on macOS, which also refuses more than 10,240."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (65_536, 10_240):
        wanted = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
