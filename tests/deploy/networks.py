"""Network namespaces that have only loopback, and relays that stand for the network between them."""

import ctypes
import fcntl
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

# Not 127.0.0.1, so that a server which listens on that alone is out of reach, as it is in a pod.
OWN_ADDRESS = "127.0.0.2"
_CLONE_NEWNET, _SIOCSIFFLAGS, _UP_AND_LOOPBACK = 0x40000000, 0x8914, 0x49


class Network(ExitStack):
    """One thread lives in the namespace, and the sockets and processes that it makes are in it too."""

    def __init__(self, *, is_the_hosts=False):
        super().__init__()
        self._thread = self.enter_context(ThreadPoolExecutor(1))
        self._address = "127.0.0.1" if is_the_hosts else OWN_ADDRESS
        if not is_the_hosts:
            self.call(_unshare)

    def call(self, function, *args, **options):
        return self._thread.submit(function, *args, **options).result()

    def connect(self, port):
        return self.call(socket.create_connection, (self._address, port))

    def forward(self, address, target, port):
        """Connections to `address` in this network go to that port in the network `target`. Returns their port."""
        listener = self.enter_context(self.call(socket.create_server, address))
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=_accept, args=(listener, target, port), daemon=True).start()
        return listener.getsockname()[1]


def _unshare():
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_AND_LOOPBACK))


def _accept(listener, target, port):
    with suppress(OSError):
        while True:
            threading.Thread(target=_relay, args=(listener.accept()[0], target, port), daemon=True).start()


def _relay(near, target, port):
    # A RuntimeError says that the target has gone.
    with near, suppress(OSError, RuntimeError), target.connect(port) as far:
        back = threading.Thread(target=_pump, args=(far, near), daemon=True)
        back.start()
        _pump(near, far)
        back.join()


def _pump(source, sink):
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while chunk := source.recv(2**16):
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
