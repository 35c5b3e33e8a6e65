"""`forebay worker --processes`."""

import os
import signal
import socket
import sys

import psutil
import pytest

from tests.support.ports import free_port, free_ports
from tests.support.processes import eventually, run
from tests.support.telemetry import status_of


@pytest.fixture
def start_two(cell):
    """They have sessions of their own, which the parent's being killed does not reach."""
    children = []

    def start(**settings):
        parent = cell.launch(concurrency=1, flags=["--processes", "2"], **settings)
        parent.wait_for(r" ready\.", times=2)
        children.extend(psutil.Process(parent.pid).children())
        return parent, children

    yield start
    for parent in cell.workers:
        parent.signal(signal.SIGTERM)
        parent.wait()
    eventually(lambda: all(map(is_gone, children)))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_process_takes_jobs_has_a_port_and_drains_at_one_signal(cell, start_two):
    ports = free_ports(2)
    parent, children = start_two(metrics_port=ports[0])
    cell.simulator.set(fault="hang")
    jobs = [cell.task("ask", prompt).delay() for prompt in "ab"]
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 2)

    assert {int(cell.redis.client.lpop(f"started:{prompt}")) for prompt in "ab"} == {each.pid for each in children}
    assert [status_of(f"http://127.0.0.1:{port}/readyz") for port in ports] == [200, 200]
    os.killpg(parent.pid, signal.SIGINT)
    parent.wait_for("Warm shutdown", times=2)
    cell.simulator.set(fault="none")
    parent.wait()
    assert [job.state for job in jobs] == ["SUCCESS", "SUCCESS"]


def test_a_process_that_dies_is_replaced_and_none_outlives_the_command(cell, start_two):
    parent, children = start_two()

    children[0].kill()
    parent.wait_for("ended with SIGKILL, and is started again")
    parent.wait_for(r" ready\.", times=3)
    children.extend(psutil.Process(parent.pid).children())
    parent.signal(signal.SIGKILL)

    eventually(lambda: all(map(is_gone, children)))


def test_a_hangup_stops_the_command_and_a_process_killed_meanwhile_shows_in_its_status(start_two):
    parent, children = start_two(lease_seconds=1)
    children[0].send_signal(signal.SIGHUP)
    children[1].suspend()

    parent.signal(signal.SIGHUP)
    eventually(lambda: is_gone(children[0]))
    children[1].kill()

    assert parent.wait() == 128 + signal.SIGKILL
    assert "Restarting" not in parent.output


def test_a_bad_start_is_told_once_and_not_tried_again(cell):
    status, output = cell.command("worker", "--processes", "3", servers=f"http://127.0.0.1:{free_port()}")
    assert (status, output.count("unreachable")) == (3, 1)

    ports = free_ports(2)
    with socket.create_server(("127.0.0.1", ports[1])):
        status, output = cell.command("worker", "--processes", "2", servers=cell.simulator.url, metrics_port=ports[0])
    assert (status, output.count(f"Cannot listen on 127.0.0.1:{ports[1]}")) == (2, 1)


def test_a_sigterm_during_the_start_is_not_lost_in_a_finalizer():
    program = """
import signal
from forebay.system.signals import exit_at_sigterm
class Connection:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
exit_at_sigterm()
Connection()
print("went on")
"""

    assert run([sys.executable, "-c", program]) == (0, "")
