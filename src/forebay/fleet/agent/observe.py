"""Looking over the cluster for a heartbeat: its nodes, its pods, and what those say of themselves."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime
from typing import NamedTuple

import aiohttp

from forebay.fleet.agent import inventory, scrape
from forebay.fleet.agent.names import NODE, POD, POOL_PREFIX
from forebay.fleet.kube import Json, Kube, KubeError, spelt_out
from forebay.fleet.orders import PORT, PoolOrder
from forebay.fleet.resources.cluster import EndpointReport, LogTail, NodeReport
from forebay.settings import FleetSettings

_DCGM_PORT = 9400
_PAGE_BYTES = 4 * 2**20
_LOG_LINES = 200
_LOG_CHARACTERS = 200_000
"""The limit on all tails of logs together, as a heartbeat has to fit in one object."""


class ClusterView(NamedTuple):
    time: datetime
    nodes: list[NodeReport]
    endpoints: dict[str, EndpointReport]
    labels: dict[str, set[str]]
    """The pools' labels for each node."""


class Observer:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession, settings: FleetSettings) -> None:
        self._kube = kube
        self._session = session
        self._settings = settings
        self._gpus: dict[str, list[scrape.Gpu]] = {}
        self._nodes: dict[str, Json] = {}
        self._short_since: dict[str, float] = {}
        self._pages: dict[str, dict[str, float]] = {}
        self._looked_at = time.monotonic()

    async def look(self) -> ClusterView:
        now = datetime.now(UTC)
        nodes, pods = await asyncio.gather(
            self._kube.items(NODE), self._kube.items(POD, fieldSelector="status.phase!=Succeeded,status.phase!=Failed")
        )
        on_node: defaultdict[str, list[Json]] = defaultdict(list)
        of_endpoint: defaultdict[str, list[Json]] = defaultdict(list)
        for pod in pods:
            on_node[pod["spec"].get("nodeName", "")].append(pod)
            if (key := inventory.endpoint_of(pod)) and "deletionTimestamp" not in pod["metadata"]:
                of_endpoint[key].append(pod)
        servers = [pod for some in of_endpoint.values() for pod in some]
        pages_before, looked_before, self._looked_at = self._pages, self._looked_at, time.monotonic()
        await asyncio.gather(self._read_gpus(pods), self._read_servers(servers))

        named = {node["metadata"]["name"]: node for node in nodes}
        self._nodes = {
            name: inventory.steadied(node, on_node[name], self._nodes.get(name)) for name, node in named.items()
        }
        short = [name for name, node in self._nodes.items() if inventory.is_short_of_gpus(node)]
        self._short_since = {name: self._short_since.get(name, self._looked_at) for name in short}
        reports, labels = [], {}
        faults: dict[str, str] = {}
        for name, node in self._nodes.items():
            is_long = self._looked_at - self._short_since.get(name, self._looked_at) > self._settings.lost_seconds
            inspected = inventory.inspect_node(
                node, on_node[name], self._gpus.get(name, ()), has_long_been_short=is_long
            )
            reports += [inspected.report] * bool(inspected.report.devices)
            faults |= inspected.faults
            labels[name] = {label for label in node["metadata"].get("labels", ()) if label.startswith(POOL_PREFIX)}

        gpus_of: defaultdict[str | None, list[scrape.Gpu]] = defaultdict(list)
        for gpu in (gpu for some in self._gpus.values() for gpu in some):
            gpus_of[gpu.pod].append(gpu)
        endpoints = {}
        for key, some in of_endpoint.items():
            names = list(map(inventory.full_name, some))
            pages = [(pages_before.get(name), self._pages[name]) for name in names if name in self._pages]
            gpus = [gpu for name in names for gpu in gpus_of[name]]
            endpoints[key] = EndpointReport(
                key=key,
                pods=inventory.pod_reports(some, faults),
                unscheduled_seconds=inventory.unscheduled_seconds(some, now),
                problem=inventory.pod_problem(some),
                traffic=scrape.traffic(pages, self._looked_at - looked_before, gpus),
            )
        return ClusterView(now, reports, endpoints, labels)

    async def label_nodes(self, view: ClusterView, pools: Collection[PoolOrder]) -> None:
        """Put the pools' labels on the nodes. Taking one off a faulty node keeps new pods away and restarts none."""
        open_nodes = {node.node_name: node for node in view.nodes if not node.problem}
        for name, has in view.labels.items():
            node = open_nodes.get(name)
            wanted = {POOL_PREFIX + pool.name for pool in pools if node and pool.spec.hardware.matches(node.gpu_model)}
            if wanted != has:
                changes = {label: "true" if label in wanted else None for label in wanted ^ has}
                await self._kube.merge(NODE, name, "", {"metadata": {"labels": changes}})

    async def tails(self, view: ClusterView, keys: Collection[str]) -> dict[str, list[LogTail]]:
        pods = [(key, pod.name) for key in keys if key in view.endpoints for pod in view.endpoints[key].pods]
        found = await asyncio.gather(*(self._tail(key, pod, _LOG_CHARACTERS // len(pods)) for key, pod in pods))
        return {key: [tail for (whose, _), tail in zip(pods, found, strict=True) if whose == key] for key in keys}

    async def _tail(self, key: str, pod: str, most: int) -> LogTail:
        options = {"timestamps": "true", "tailLines": _LOG_LINES, "limitBytes": _PAGE_BYTES}
        try:
            text = (await self._kube.call("GET", POD, f"{pod}/log", key.partition("/")[0], **options)).text
        except KubeError as error:
            return LogTail(pod=pod, problem=str(error)[:500])
        # Spelt out here already, so that the bound counts what is sent.
        lines = [spelt_out(line[:2000]) for line in text.split("\n") if line]
        while sum(len(line.encode()) for line in lines) > most:
            del lines[0]
        return LogTail(pod=pod, lines=lines)

    async def _read_gpus(self, pods: list[Json]) -> None:
        exporters = {
            pod["spec"].get("nodeName"): pod
            for pod in pods
            if pod["metadata"]["namespace"] == self._settings.dcgm_namespace
            and pod["metadata"].get("labels", {}).get("app") == "nvidia-dcgm-exporter"
        }
        pages = await asyncio.gather(*(self._fetch(pod, _DCGM_PORT) for pod in exporters.values()))
        # An exporter often falls with its GPU, which is no sign that the GPU is well.
        self._gpus = {
            node: scrape.read_gpus(page) or [gpu for gpu in self._gpus.get(node, ()) if gpu.fault]
            for node, page in zip(exporters, pages, strict=True)
        }

    async def _read_servers(self, pods: list[Json]) -> None:
        pages = zip(pods, await asyncio.gather(*(self._fetch(pod, PORT) for pod in pods)), strict=True)
        self._pages = {inventory.full_name(pod): scrape.read_server(page) for pod, page in pages if page}

    async def _fetch(self, pod: Json, port: int) -> str:
        if not (address := pod["status"].get("podIP")):
            return ""
        host, page = f"[{address}]" if ":" in address else address, bytearray()
        try:
            async with self._session.get(f"http://{host}:{port}/metrics", allow_redirects=False) as reply:
                while len(page) < _PAGE_BYTES and (piece := await reply.content.readany()):
                    page += piece
        except (aiohttp.ClientError, OSError):
            return ""
        return page.decode(errors="replace")
