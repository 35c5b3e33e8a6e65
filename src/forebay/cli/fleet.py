"""`forebay fleet` runs the operator or an agent, and shows the state of the GPU clusters."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from forebay.cli import flags
from forebay.errors import ConfigurationError
from forebay.system.extras import require_extra
from forebay.terminal import note, say, say_json, table

if TYPE_CHECKING:
    from forebay.fleet.kube import Kube

fleet = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

T = TypeVar("T")
Kubeconfig = Annotated[Path | None, typer.Option(metavar="FILE", help="The hub's, if not kubectl's own.")]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="A context in it.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Unset, the context's.")]
Cluster = Annotated[str, typer.Argument(metavar="CLUSTER", help="The name of its GPUCluster.")]


@fleet.callback()
def _fleet() -> None:
    """GPU pools, quotas and model endpoints over several Kubernetes clusters."""
    modules = ("cedarpy", "cryptography", "kopf", "kr8s", "standardwebhooks", "yaml")
    require_extra("fleet", modules, "The fleet needs kopf, kr8s and cedarpy.")


@fleet.command()
def gpus(kubeconfig: Kubeconfig = None, context: Context = None, as_json: flags.Json = False) -> None:
    """Show each cluster's GPUs and MIG instances."""
    from forebay.fleet.reports import listings

    _show("gpus", _on_hub(kubeconfig, context, listings.gpus), as_json)


@fleet.command()
def clusters(kubeconfig: Kubeconfig = None, context: Context = None, as_json: flags.Json = False) -> None:
    """Show the clusters and their health."""
    from forebay.fleet.reports import listings

    _show("clusters", _on_hub(kubeconfig, context, listings.clusters), as_json)


@fleet.command()
def pools(kubeconfig: Kubeconfig = None, context: Context = None, as_json: flags.Json = False) -> None:
    """Show the pools, with their room and prices."""
    from forebay.fleet.reports import listings

    _show("pools", _on_hub(kubeconfig, context, listings.pools), as_json)


@fleet.command()
def endpoints(
    namespace: Annotated[str, typer.Option("--namespace", "-n", metavar="NAME", help="Unset, all of them.")] = "",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: flags.Json = False,
) -> None:
    """Show the endpoints, where they run, and why not."""
    from forebay.fleet.reports import listings

    _show("endpoints", _on_hub(kubeconfig, context, lambda kube: listings.endpoints(kube, namespace)), as_json)


@fleet.command()
def quota(
    tenant: Annotated[str | None, typer.Argument(metavar="TENANT", help="Unset, all of them.")] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: flags.Json = False,
) -> None:
    """Show the GPUs that tenants use of their limits, and their spend over all pools in this month."""
    from forebay.fleet.reports import listings

    _show("quotas", _on_hub(kubeconfig, context, lambda kube: listings.quota(kube, tenant)), as_json)


@fleet.command()
def placement(
    name: Annotated[str | None, typer.Argument(metavar="ENDPOINT", help="One that is on the hub.")] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", metavar="FILE", help="Or one in YAML.")] = None,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: flags.Json = False,
) -> None:
    """Show each cluster's score for an endpoint, or why it is ruled out. Exits 1 if it would get no place."""
    from forebay.fleet.reports import dry_runs

    if (name is None) == (file is None):
        raise ConfigurationError("Give the name of an endpoint or --file, and not both")
    found = _on_hub(kubeconfig, context, lambda kube: dry_runs.placement(kube, namespace or kube.namespace, name, file))
    if as_json:
        say_json(found)
    else:
        parts: dict[str, None] = dict.fromkeys(part for each in found["clusters"] for part in each["parts"] or ())
        rows = [
            {"cluster": each["cluster"], "score": each["score"]}
            | (each["parts"] or parts)
            | {"ruled_out": each["ruled_out"]}
            for each in found["clusters"]
        ]
        _show("clusters", rows, as_json=False)
        sentences = {"Its replicas now": "now_on", "Placed afresh": "would_be_on", "That preempts": "preempts"}
        say("\n".join(["", *(f"{words}: {_cell(found[key])}" for words, key in sentences.items() if found[key])]))
    raise typer.Exit(0 if found["would_be_on"] else 1)


@fleet.command()
def policy(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="In place of all the hub's policies.")],
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: flags.Json = False,
) -> None:
    """Try Cedar policies on every endpoint, and change nothing. Exits 1 if they would refuse one that is admitted."""
    from forebay.fleet.reports import dry_runs

    rows = _on_hub(kubeconfig, context, lambda kube: dry_runs.policy(kube, files))
    _show("endpoints", rows, as_json)
    raise typer.Exit(int(any(row["now"] == "Admitted" != row["then"] for row in rows)))


@fleet.command()
def logs(
    name: Annotated[str, typer.Argument(metavar="ENDPOINT")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")] = False,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: flags.Json = False,
) -> None:
    """Show the last 200 lines of each of an endpoint's servers. They take a few heartbeats to come."""
    from forebay.fleet.reports.listings import lines

    async def show(kube: "Kube") -> None:
        async for each in lines(kube, namespace or kube.namespace, name, follow=follow):
            if as_json:
                say_json(each)
            elif "problem" in each:
                note(f"{each['pod']} has no logs: {each['problem']}")
            else:
                say(f"{each['pod']} {each['line']}")

    _on_hub(kubeconfig, context, show)


@fleet.command()
def access(cluster: Cluster, as_json: flags.Json = False) -> None:
    """Print the account and roles on the hub for a cluster's agent, to pipe into `kubectl apply -f -`."""
    from forebay.fleet.reports.access import as_yaml, manifests

    objects = manifests(cluster)
    if as_json:
        say_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        say(as_yaml(*objects))


@fleet.command()
def credentials(
    cluster: Cluster,
    hub_url: Annotated[str | None, typer.Option(metavar="URL", help="If the agent reaches the hub at another.")] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: flags.Json = False,
) -> None:
    """Print the kubeconfig with which a cluster's agent calls the hub."""
    from forebay.fleet.reports import access

    config = _on_hub(kubeconfig, context, lambda kube: access.kubeconfig(kube, cluster, hub_url))
    if as_json:
        say_json(config)
    else:
        say(access.as_yaml(config))


@fleet.command()
def operator(
    host: Annotated[str, typer.Option(help="The address of the webhook, which the API server calls.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Its port.")] = 9443,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Run the hub's operator. Its standard output is the audit log."""
    from forebay.fleet.hub.operator import operate
    from forebay.settings import load_settings
    from forebay.telemetry.logs import set_up_logs

    settings = load_settings(redis_url=redis_url)
    set_up_logs(settings.log_format, "INFO")
    _on_hub(kubeconfig, context, lambda kube: operate(kube, settings, host, port), "forebay-operator")


@fleet.command()
def agent(
    cluster: Cluster,
    hub_kubeconfig: Annotated[Path, typer.Option(metavar="FILE", help="What `credentials` printed.")],
    kubeconfig: Annotated[Path | None, typer.Option(metavar="FILE", help="Its own cluster's, outside a pod.")] = None,
) -> None:
    """Run a cluster's agent."""
    import asyncio

    from forebay.fleet.agent.main import serve
    from forebay.settings import load_settings
    from forebay.telemetry.logs import set_up_logs

    settings = load_settings()
    set_up_logs(settings.log_format, "INFO")
    asyncio.run(serve(cluster, hub_kubeconfig, kubeconfig, settings))


def _on_hub(
    kubeconfig: Path | None, context: str | None, work: "Callable[[Kube], Awaitable[T]]", manager: str = "forebay"
) -> T:
    import asyncio

    from forebay.fleet.kube import connect

    async def run() -> T:
        return await work(await connect(manager, kubeconfig, context))

    return asyncio.run(run())


def _show(what: str, rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        say_json({what: rows})
    elif rows:
        say(
            table(
                [name.upper().replace("_", " ") for name in rows[0]], (list(map(_cell, row.values())) for row in rows)
            )
        )
    else:
        say(f"There are no {what}.")


def _cell(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"used", "limit"}:
        return "{used}/{limit}".format_map(value)
    if isinstance(value, dict):
        return ", ".join(f"{name} {each}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(value)
    return f"{value:,.2f}" if isinstance(value, float) else value
