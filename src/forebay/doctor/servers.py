"""Whether the servers answer, and offer the models that the settings name."""

import asyncio
import difflib
from collections.abc import Iterator

from forebay.doctor.findings import Finding, ok, problem, warning
from forebay.errors import AmbiguousModel, InvalidModel, Unauthorized
from forebay.protocol.routes import ROUTES
from forebay.queue.admin.status_models import Status
from forebay.servers.pool import probe_servers
from forebay.settings import Settings

_START_IT = "Start the server, or correct its URL in `servers`. Its jobs wait meanwhile, and keep their retries."


def check_servers(settings: Settings, status: Status | None) -> Iterator[Finding]:
    """Check the servers that the settings name. If they name none, go by what the workers report."""
    if settings.servers and not settings.probe_on_demand:
        yield from _ask(settings)
    elif status and status.servers:
        yield from _as_workers_see_them(status)
    elif settings.servers:
        yield ok("servers", "Not asked, since probe_on_demand is set")
    else:
        yield warning(
            "servers", "No server is set here, and no worker names one", "Pass --server URL, or set `servers`."
        )
    yield from _breakers(status)


def _ask(settings: Settings) -> Iterator[Finding]:
    servers, errors = asyncio.run(probe_servers(settings))
    for error in errors:
        if isinstance(error, Unauthorized):
            yield problem("servers", str(error), "Set server_api_key to the server's --api-key.")
        else:
            yield problem("servers", str(error), _START_IT, 1 if servers.any_is_healthy else error.exit_code)
    catalogs = {server.url: server.catalog for server in servers.all if server.catalog}
    for url, catalog in catalogs.items():
        yield ok("servers", f"{url} offers {', '.join(catalog.models or ['any model'])}")
    if not catalogs or any(catalog.models is None for catalog in catalogs.values()):
        return
    offered = {model for catalog in catalogs.values() for model in catalog.models or ()}
    yield from _declared_models(settings, offered)
    if settings.model:
        yield _default_model(settings.target_of(settings.model), offered)
        return
    tasks: dict[str, list[str]] = {}
    doubts: dict[str, str] = {}
    for route in ROUTES.values():
        try:
            if model := servers.place(route, None).model:
                tasks.setdefault(model, []).append(route.task_name)
        except AmbiguousModel as error:
            # The same models are in doubt on all the routes of their kind.
            doubts.setdefault(str(error).replace(route.path, ""), str(error))
        except InvalidModel:
            continue
    for model, names in tasks.items():
        yield ok("model", f"{', '.join(names)} jobs that name no model get {model}")
    for doubt in doubts.values():
        yield warning("model", doubt, "Set `model`, unless every job names its own.")


def _as_workers_see_them(status: Status) -> Iterator[Finding]:
    for server in status.servers:
        if server.problem:
            yield problem("servers", server.problem, _START_IT)
        else:
            yield ok("servers", f"{server.url} offers {', '.join(server.models) or 'no known model'}, say the workers")
    if offered := {model for server in status.servers for model in server.models}:
        for model in sorted({worker.model for worker in status.workers if worker.is_alive and worker.model}):
            yield _default_model(model, offered)


def _breakers(status: Status | None) -> Iterator[Finding]:
    for server in status.servers if status else ():
        if count := sum(server.breakers.values()) - server.breakers.get("closed", 0):
            yield problem(
                "breakers",
                f"The breaker of {server.url} is open in {count} of the workers",
                "Read the server's log. Workers probe it every breaker.reset_seconds, and go on by themselves.",
            )
        elif server.problem and not server.ready_for and server.models:
            yield problem("breakers", f"{server.url} gets no work. {server.problem}", "Read its log, and restart it.")


def _default_model(model: str, offered: set[str]) -> Finding:
    if model in offered:
        return ok("model", f"Jobs that name no model get {model}")
    return problem("model", f"`model` is {model!r}, which no server offers", _name_advice(model, offered))


def _declared_models(settings: Settings, offered: set[str]) -> Iterator[Finding]:
    for name in settings.models:
        if (target := settings.target_of(name)) not in offered:
            found = f"No server offers {target!r}, so the jobs of models.{name} wait"
            yield warning("model", found, _name_advice(target, offered))


def _name_advice(model: str, offered: set[str]) -> str:
    close = difflib.get_close_matches(model, offered, n=1)
    names = f"Did you mean {close[0]!r}?" if close else f"The servers offer {', '.join(sorted(offered))}."
    return f"{names} Correct the name, or start a server with that model."
