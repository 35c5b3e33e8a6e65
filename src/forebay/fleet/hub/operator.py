"""The operator's process. kopf watches the resources and serves the webhook; the passes decide."""

import asyncio
import base64
import logging
import signal
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import kopf
from prometheus_client import CollectorRegistry, start_http_server

from forebay.errors import ConfigurationError
from forebay.fleet.hub.identity import stamp
from forebay.fleet.hub.keys import Keys, load_keys
from forebay.fleet.hub.reconcile import Reconciler
from forebay.fleet.kube import Kind, Kube
from forebay.fleet.resources.base import GROUP, VERSION
from forebay.fleet.resources.crds import RESOURCES
from forebay.fleet.resources.endpoint import InferenceEndpoint
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_WEBHOOKS = Kind.named("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration")
_WEBHOOK = "forebay-requester"


async def operate(kube: Kube, settings: Settings, host: str, port: int) -> None:
    """Run the operator until SIGTERM or SIGINT."""
    if settings.fleet.billing_url and not settings.fleet.billing_secret:
        raise ConfigurationError("fleet.billing_url needs fleet.billing_secret to sign with")
    keys = await load_keys(kube)
    reconciler = Reconciler(kube, keys, settings)
    _listen(settings, reconciler, host, port)
    await _be_trusted(kube, keys)

    options = kopf.OperatorSettings()
    options.posting.enabled = False
    options.scanning.disabled = True
    # A watch that a proxy has dropped in silence would never wake a pass again.
    options.watching.server_timeout, options.watching.client_timeout = 300, 330
    stop, ready = asyncio.Event(), asyncio.Event()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tls.pem").write_bytes(keys.certificate + keys.private_key)
        pem = Path(folder, "tls.pem")
        options.admission.server = kopf.WebhookServer(addr=host, port=port, certfile=pem, pkeyfile=pem)
        watching = kopf.operator(
            registry=_handlers(kube, keys, reconciler),
            settings=options,
            clusterwide=True,
            standalone=True,
            stop_flag=stop,
            ready_flag=ready,
        )
        tasks = [asyncio.create_task(watching), asyncio.create_task(reconciler.run())]
        await ready.wait()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        logger.info("The operator is ready.")
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        stop.set()
        tasks[1].cancel()
        await asyncio.wait(tasks)
        done.pop().result()


def _listen(settings: Settings, reconciler: Reconciler, host: str, port: int) -> None:
    where = f"{host}:{port}"
    try:
        # kopf would fail later, with a traceback.
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        if settings.metrics_port:
            where = f"{settings.metrics_host}:{settings.metrics_port}"
            registry = CollectorRegistry()
            registry.register(reconciler.metrics)
            start_http_server(settings.metrics_port, settings.metrics_host, registry)
    except OSError as error:
        raise ConfigurationError(f"Cannot listen on {where}: {error.strerror}") from None


async def _be_trusted(kube: Kube, keys: Keys) -> None:
    found = await kube.get(_WEBHOOKS, _WEBHOOK)
    if found is None:
        raise ConfigurationError(f"The hub has no {_WEBHOOKS.name} {_WEBHOOK}. Apply k8s/fleet/hub.")
    config = {"caBundle": base64.b64encode(keys.certificate).decode()}
    changes = {"webhooks": [{"name": each["name"], "clientConfig": config} for each in found["webhooks"]]}
    await kube.call("PATCH", _WEBHOOKS, _WEBHOOK, "", changes, "strategic-merge-patch+json")


def _handlers(kube: Kube, keys: Keys, reconciler: Reconciler) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def log_in(**_: Any) -> kopf.ConnectionInfo:
        auth = kube.api.auth
        await auth.reauthenticate()
        paths = auth.server_ca_file, auth.client_cert_file, auth.client_key_file
        authority, certificate, key = (path and str(path) for path in paths)
        return kopf.ConnectionInfo(
            server=auth.server, token=auth.token, ca_path=authority, certificate_path=certificate, private_key_path=key
        )

    async def notice(event: Mapping[str, Any], memo: Any, **_: Any) -> None:
        """Start a pass when a resource changes. A change of status waits, or every heartbeat would start one."""
        generation = event["object"]["metadata"].get("generation")
        if event["type"] == "DELETED" or memo.get("generation") != generation:
            memo["generation"] = generation
            reconciler.is_wanted.set()

    async def sign(userinfo: Any, body: Any, patch: Any, **request: Any) -> None:
        for name, value in stamp(keys, userinfo, request["old"], body).items():
            if body.metadata.annotations.get(name) != value:
                patch.metadata.annotations[name] = value

    kopf.on.login(registry=registry)(log_in)
    for resource in RESOURCES:
        kopf.on.event(GROUP, VERSION, resource.plural, id=resource.plural, registry=registry)(notice)
    kopf.on.mutate(GROUP, VERSION, InferenceEndpoint.plural, id="requester", registry=registry)(sign)
    return registry
