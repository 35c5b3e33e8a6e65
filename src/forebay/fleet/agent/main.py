"""The agent's process. It opens every connection itself; only KEDA and the kubelet call its port."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from forebay.errors import ConfigurationError, ForebayError
from forebay.fleet.agent.apply import CLUSTER, Applier
from forebay.fleet.agent.caches import cached_models
from forebay.fleet.agent.endpoints import DEMAND
from forebay.fleet.agent.names import CLUSTER_QUEUE, DEPLOYMENT, ENDPOINT, JOB
from forebay.fleet.agent.observe import ClusterView, Observer
from forebay.fleet.kube import NAMESPACE, SECRET, Kind, Kube, KubeError, connect, spelt_out
from forebay.fleet.orders import FIELD, Orders, secret_name
from forebay.fleet.packing import unpack
from forebay.fleet.resources.cluster import EndpointReport, GPUCluster, Report, Traffic
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_SCRAPE_SECONDS = 3
_BACKLOG_SECONDS = 150
_MANAGER = "forebay-agent"


async def serve(cluster: str, hub_kubeconfig: Path, kubeconfig: Path | None, settings: Settings) -> None:
    """Run until SIGTERM or SIGINT, whether or not the hub and its own cluster answer at the start."""
    hub, local = await connect(_MANAGER, hub_kubeconfig), await connect(_MANAGER, kubeconfig)
    timeout, connector = aiohttp.ClientTimeout(_SCRAPE_SECONDS), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
        agent = Agent(cluster, hub, Applier(local, settings.fleet.image), Observer(local, session, settings.fleet))
        app = web.Application()
        app.router.add_get("/scaling/{namespace}/{name}", agent.scaling)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            if settings.metrics_port:
                await web.TCPSite(runner, settings.metrics_host, settings.metrics_port).start()
        except OSError as error:
            where = f"{settings.metrics_host}:{settings.metrics_port}"
            raise ConfigurationError(f"Cannot listen on {where} for metrics_port: {error.strerror}") from None
        rounds = asyncio.create_task(agent.run(settings.fleet.interval_seconds))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, rounds.cancel)
        logger.info("The agent of %s is ready.", cluster)
        with suppress(asyncio.CancelledError):
            await rounds
        await runner.cleanup()


class Agent:
    def __init__(self, cluster: str, hub: Kube, applier: Applier, observer: Observer) -> None:
        self._cluster = cluster
        self._hub = hub
        self._applier = applier
        self._observer = observer
        self._orders: Orders | None = None
        self._backlog_at = -math.inf
        self._view: ClusterView | None = None
        self._problems: dict[str, str] = {}

    async def run(self, seconds: float) -> None:
        """Apply the orders and report, round after round. While the hub is away the last orders stand, if there are
        any."""
        while True:
            await self._try("fetch its orders", self._fetch())
            if await self._try("look at its cluster", self._look()):
                await self._try("carry out its orders", self._act())
                await self._try("report to the hub", self._report())
            await asyncio.sleep(seconds)

    async def scaling(self, request: web.Request) -> web.Response:
        """Answer KEDA. When the demand is not known it is an error and not 0, so that KEDA keeps the replicas."""
        key = "{namespace}/{name}".format_map(request.match_info)
        if not self._view:
            return web.json_response({"status": "not in touch with the cluster yet"}, status=503)
        seen = self._view.endpoints.get(key)
        traffic = seen.traffic if seen else Traffic()
        is_known = time.monotonic() - self._backlog_at < _BACKLOG_SECONDS
        waiting = traffic.waiting + (self._orders.backlog.get(key, 0) if self._orders and is_known else 0)
        # Short requests can all fall between two looks. And with no word of Redis, jobs may be waiting there.
        demand = max(waiting + traffic.running, int(traffic.requests_per_second > 0 or not is_known))
        return web.json_response(
            {
                DEMAND: demand,
                "requestQueueDepth": waiting,
                "gpuUtilization": 100 * (traffic.gpu_utilization or 0),
                "timeToFirstToken": traffic.first_token_seconds or 0,
            }
        )

    async def _try(self, what: str, step: Awaitable[None]) -> bool:
        try:
            await step
        except ForebayError as error:
            if self._problems.get(what) != str(error):
                logger.warning("The agent cannot %s, and keeps trying: %s", what, error)
            self._problems[what] = str(error)
            return False
        self._problems.pop(what, None)
        return True

    async def _fetch(self) -> None:
        name = secret_name(self._cluster)
        if secret := await self._hub.get(SECRET, name, NAMESPACE):
            orders = unpack(Orders, secret.get("data", {}).get(FIELD, ""), f"The hub's Secret {name}")
            if self._orders is None or orders.backlog_minute != self._orders.backlog_minute:
                self._backlog_at = time.monotonic()
            self._orders = orders

    async def _look(self) -> None:
        self._view = await self._observer.look()

    async def _act(self) -> None:
        if self._orders and self._view:
            try:
                await self._observer.label_nodes(self._view, self._orders.work.pools)
            finally:
                await self._applier.keep(self._orders.work)

    async def _report(self) -> None:
        assert self._view
        orders, applier = self._orders or Orders(), self._applier
        tails, problems = await self._observer.tails(self._view, orders.logs), self._endpoint_problems()
        endpoints = []
        for key in sorted({*self._view.endpoints, *(order.key for order in orders.work.endpoints)}):
            seen = self._view.endpoints.get(key) or EndpointReport(key=key)
            problem = problems.get(key, seen.problem)
            endpoints.append(seen.model_copy(update={"problem": problem, "logs": tails.get(key)}))
        queues = [queue.get("status", {}) for queue in applier.found(CLUSTER_QUEUE)]
        own = [text for what, text in self._problems.items() if what != "report to the hub"]
        report = Report(
            time=self._view.time,
            nodes=self._view.nodes,
            endpoints=endpoints,
            cached_models=cached_models(orders.work.caches, applier.found(JOB)),
            pending_workloads=sum(status.get("pendingWorkloads", 0) for status in queues),
            admitted_workloads=sum(status.get("admittedWorkloads", 0) for status in queues),
            problems=[*own, *filter(None, [applier.problems.get(CLUSTER)])],
        )
        try:
            await self._send(report)
        except KubeError:
            # Logs and traffic are the tenants' pods' to write, and must not cost the cluster its heartbeat.
            bare = [each.model_copy(update={"logs": None, "traffic": Traffic()}) for each in endpoints]
            await self._send(report.model_copy(update={"endpoints": bare}))

    async def _send(self, report: Report) -> None:
        status = {"report": spelt_out(report.wire())}
        await self._hub.apply(Kind.of(GPUCluster).new(self._cluster, status=status), part="/status")

    def _endpoint_problems(self) -> dict[str, str]:
        """Return each endpoint's problem. A pod that the API server refuses shows only in its Deployment."""
        refused = {
            f"{each['metadata']['namespace']}/{each['metadata']['labels'].get(ENDPOINT)}": condition["message"][:500]
            for each in self._applier.found(DEPLOYMENT)
            for condition in each.get("status", {}).get("conditions", ())
            if condition["type"] == "ReplicaFailure" and condition["status"] == "True"
        }
        return refused | self._applier.problems
