"""Ports that stay free until a test's server binds them, and while it restarts.

The kernel gives its ephemeral ports to any connection and to any server that asks for port 0, also in the tests that
run alongside. So these come from outside that range, and each process of pytest has a block of its own.
"""

import atexit
import itertools
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

BLOCK = 500
LINUX_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")


def free_port():
    return free_ports(1)[0]


def free_ports(count):
    """That many in a row."""
    row = []
    for port in itertools.islice(_own_block(), BLOCK + count):
        if not _can_bind(port):
            continue
        row = [*row, port] if row and row[-1] == port - 1 else [port]
        if len(row) == count:
            return row
    raise RuntimeError(f"This process's block has no {count} free ports in a row")


def ephemeral_ports():
    low, high = map(int, LINUX_RANGE.read_text().split()) if LINUX_RANGE.exists() else (49152, 65535)
    return range(low, high + 1)


@cache
def _own_block():
    """A UDP socket on its first port claims it: that leaves TCP alone, and ends with the process."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    atexit.register(claim.close)
    # With no room below the kernel's range, blocks inside it still keep the tests' own servers apart.
    top = max(ephemeral_ports().start, 20_000)
    for first in range(top - BLOCK, 10_000, -BLOCK):
        with suppress(OSError):
            claim.bind(("127.0.0.1", first))
            return itertools.cycle(range(first, first + BLOCK))
    raise RuntimeError("Other test runs hold every block of ports")


def _can_bind(port):
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False
