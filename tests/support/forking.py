"""Starts a command by asking `fork_server.py` to fork it, which saves the second of CPU that its imports take.

A forked command is a real process, with its own session, variables, folder, output and exit status.
`pytest --no-fork` starts every command afresh instead. Run as a program, this file stands in for `python -m MODULE`.
"""

import json
import os
import select
import signal
import socket
import sys
import threading


class Forked:
    """Has the parts of `subprocess.Popen` that the tests use. The process is killed when its starter ends."""

    def __init__(self, address, module, arguments, *, cwd, env, stdin, stdout):
        self.returncode = None
        self._lock = threading.Lock()
        self._news, their_news = os.pipe()
        request = json.dumps({"module": module, "arguments": arguments, "cwd": str(cwd), "env": dict(env)})
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
            server.connect(address)
            socket.send_fds(server, [request.encode()], [stdin, stdout, their_news])
        os.close(their_news)
        self.pid = self._read_number()

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise TimeoutError(f"Process {self.pid} did not end within {timeout} s")
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def _status_within(self, seconds):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._news)
            if poller.poll(seconds and seconds * 1000):
                with self._lock:
                    if self.returncode is None:
                        self.returncode = self._read_number()
                        os.close(self._news)
        return self.returncode

    def _read_number(self):
        number = os.read(self._news, 8)
        assert number, "The fork server has died"
        return int.from_bytes(number, signed=True)


if __name__ == "__main__":
    forked = Forked(*sys.argv[1:3], sys.argv[3:], cwd=os.getcwd(), env=os.environ, stdin=0, stdout=1)  # noqa: PTH109
    signal.signal(signal.SIGTERM, lambda *_: os.kill(forked.pid, signal.SIGTERM))
    status = forked.wait()
    os._exit(status if status >= 0 else 128 - status)
