"""A relay in front of Redis, which loses one chosen call or its reply."""

import re
import socket
import threading
from contextlib import suppress

from forebay.queue.scripts import _load


class Relay:
    def __init__(self, redis_server):
        self._redis = redis_server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._trap = None
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}/0"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._cut(*self._sockets)

    def lose(self, script, *, part="reply", holding=b"", then=lambda: None):
        """Lose the `call` or the `reply` of the next such script that has `holding` in either.

        `then` runs at that moment, before the connection is cut. Returns an event that is set after that.
        """
        names = [script, *["finish_and_claim"] * (script in ("finish", "claim"))]
        shas = [self._redis.client.script_load(_load(name)[0]) for name in names]
        self._trap = re.compile("|".join(shas).encode()), part, holding, then, threading.Event()
        return self._trap[-1]

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._redis.port))
                self._sockets += near, far
                last_call = [b""]
                for route in ((near, far, "call"), (far, near, "reply")):
                    threading.Thread(target=self._pump, args=(*route, last_call), daemon=True).start()

    def _pump(self, source, sink, part, last_call):
        trap = None
        with suppress(OSError):
            while chunk := source.recv(2**20):
                if part == "call":
                    last_call[0] = chunk
                armed = self._trap
                if armed and armed[1] == part and armed[0].search(last_call[0]) and armed[2] in last_call[0] + chunk:
                    trap, self._trap = armed, None
                    trap[3]()
                    break
                sink.sendall(chunk)
        self._cut(source, sink)
        if trap:
            trap[4].set()

    @staticmethod
    def _cut(*sockets):
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
