"""The ports that the tests take, on which their running side by side rests."""

import socket
import sys

from tests.support.ports import BLOCK, ephemeral_ports, free_port, free_ports
from tests.support.processes import run


def test_no_port_is_given_twice_or_to_another_process_or_by_the_kernel():
    ours = {free_port() for _ in range(50)}
    program = "from tests.support.ports import *; print(*[free_port() for _ in range(BLOCK)])"
    status, output = run([sys.executable, "-c", program])

    assert (status, len(ours)) == (0, 50)
    assert ours.isdisjoint(map(int, output.split()))
    assert ours.isdisjoint(ephemeral_ports()) or ephemeral_ports().start < 20_000


def test_a_row_goes_round_a_port_that_is_taken_though_nothing_listens_there():
    taken = free_ports(3)[-1]
    # Round the block, until that port is the second to come.
    assert any(free_port() == taken - 2 for _ in range(BLOCK))
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", taken))
        row = free_ports(3)

    assert taken not in row
    assert row == list(range(row[0], row[0] + 3))
