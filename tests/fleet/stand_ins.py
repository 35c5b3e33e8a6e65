"""What a lab lacks: a kubelet, whose pods are simulators, and the small servers that the fleet calls."""

import base64
import itertools
import ssl
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from forebay.simulator.server import SimulatorServer
from forebay.simulator.threaded import Simulator

# A pod's port is fixed, so each gets a loopback address of its own.
_addresses = (f"127.0.{70 + number // 250}.{number % 250 + 2}" for number in itertools.count())


def pod_address():
    return next(_addresses)


class PodSimulator(Simulator):
    def __init__(self, **options):
        super().__init__(**options)
        self.address = pod_address()

    async def _start(self):
        server = SimulatorServer(self._options, self.address, 8000, keeps_requests=True)
        await server.configure(fault="none")
        return server


class Kubelet(threading.Thread):
    """Starts a simulator for each endpoint's pod that has a node, with the pod's own model and key."""

    def __init__(self, lab):
        super().__init__(daemon=True)
        self.lab = lab
        self.servers = {}
        self.is_stopping = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.is_stopping.set()
        self.join()

    def run(self):
        while not self.is_stopping.wait(0.2):
            for pod in self.lab.get("/api/v1/pods", labelSelector="forebay.dev/endpoint"):
                self._tend(pod)
        for server in self.servers.values():
            server.__exit__()

    def _tend(self, pod):
        name, space = pod["metadata"]["name"], f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        if "deletionTimestamp" in pod["metadata"]:
            if name in self.servers:
                self.servers.pop(name).__exit__()
            self.lab.http.delete(f"{space}/pods/{name}", params={"gracePeriodSeconds": 0})
        elif "nodeName" in pod["spec"] and name not in self.servers:
            (container,) = pod["spec"]["containers"]
            reference = container["env"][0]["valueFrom"]["secretKeyRef"]
            if secret := self.lab.get(f"{space}/secrets/{reference['name']}"):
                model = dict(flag.partition("=")[::2] for flag in container["args"])["--served-model-name"]
                key = base64.b64decode(secret["data"][reference["key"]]).decode()
                server = self.servers[name] = PodSimulator(model=model, api_key=key, slots=8).__enter__()
                status = {
                    "phase": "Running",
                    "podIP": server.address,
                    "conditions": [{"type": "Ready", "status": "True"}],
                }
                headers = {"content-type": "application/strategic-merge-patch+json"}
                self.lab.http.patch(f"{space}/pods/{name}/status", json={"status": status}, headers=headers)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, text = self.server.answer(self)
        self.send_response(status)
        self.send_header("content-length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def log_message(self, *args):
        pass


class Site(ExitStack):
    """`answer` takes a request and returns a status and a text."""

    def __init__(self, answer, address=("127.0.0.1", 0), certificate=None):
        super().__init__()
        server = self.enter_context(ThreadingHTTPServer(address, _Handler))
        server.answer, self.port = answer, server.server_port
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.shutdown)


def dcgm_page(gpus, *, pods=(), xids=()):
    """`pods` and `xids` go by a GPU's index."""
    lines = []
    for field, kind, value in (
        ("GPU_UTIL", "gauge", lambda gpu: 80 if gpu in pods else 0),
        ("FB_USED", "gauge", lambda gpu: 60_000),
        ("FB_FREE", "gauge", lambda gpu: 20_000),
        ("GPU_TEMP", "gauge", lambda gpu: 55),
        ("ECC_DBE_VOL_TOTAL", "counter", lambda gpu: 0),
        ("XID_ERRORS", "gauge", lambda gpu: dict(xids).get(gpu, 0)),
    ):
        lines.append(f"# TYPE DCGM_FI_DEV_{field} {kind}")
        for gpu in range(gpus):
            namespace, _, pod = dict(pods).get(gpu, "").partition("/")
            labels = f'gpu="{gpu}",device="nvidia{gpu}",Hostname="exporter",namespace="{namespace}",pod="{pod}"'
            lines.append(f"DCGM_FI_DEV_{field}{{{labels}}} {value(gpu)}")
    return "\n".join(lines) + "\n"
