"""What the operator would decide, by its own code and with nothing written."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from forebay.errors import ConfigurationError, InputError
from forebay.files.text import read_text
from forebay.fleet.hub.admission import admit
from forebay.fleet.hub.decide import decide
from forebay.fleet.hub.identity import requester_of
from forebay.fleet.hub.ledger import read_ledger
from forebay.fleet.hub.metering import over_budget
from forebay.fleet.hub.policy import Policy
from forebay.fleet.hub.snapshot import read_snapshot
from forebay.fleet.kube import Kube
from forebay.fleet.resources.base import API_VERSION
from forebay.fleet.resources.endpoint import InferenceEndpoint

_MOST_BYTES = 2**20

_stamped = partial(requester_of, keys=None)


async def placement(kube: Kube, namespace: str, name: str | None, file: Path | None) -> dict[str, Any]:
    """Return the clusters' scores as if the endpoint had no place yet, and all else stayed where it is."""
    ledger = (await read_ledger(kube)).ledger
    snapshot = await read_snapshot(kube, ledger)
    if file:
        # The API server checks it and fills its defaults, and the webhook says who is asking.
        endpoint = InferenceEndpoint.model_validate(await kube.apply(_read_endpoint(file, namespace), dryRun="All"))
    elif found := [each for each in snapshot.endpoints if each.key == f"{namespace}/{name}"]:
        endpoint = found[0]
    else:
        raise ConfigurationError(f"There is no InferenceEndpoint {name} in the namespace {namespace}")
    key, entries = endpoint.key, dict(ledger.entries)
    now_on = {cluster: share.floor for cluster, share in entries[key].shares.items()} if key in entries else {}
    if key in entries:
        entries[key] = entries[key].model_copy(update={"shares": {}})
    others = [each for each in snapshot.endpoints if each.key != key]
    snapshot = replace(snapshot, endpoints=[*others, endpoint])
    # Its own pods would count as a cache.
    snapshot.sightings.pop(key, None)
    ledger = ledger.model_copy(update={"entries": entries})
    decision = decide(snapshot, ledger, Policy(snapshot.policies), _stamped, datetime.now(UTC), float("inf"))
    answer: dict[str, Any] = {"endpoint": key, "now_on": now_on, "refusal": None, "would_be_on": {}, "preempts": []}
    if refusal := decision.refusals.get(key):
        ruled_out = [
            {"cluster": name, "score": None, "parts": None, "ruled_out": str(refusal)} for name in snapshot.cluster
        ]
        return answer | {"refusal": {"reason": refusal.reason, "message": str(refusal)}, "clusters": ruled_out}
    outcome = decision.outcomes[key]
    losers = [
        other for other, each in decision.outcomes.items() if any(loss.reason == "Preempted" for loss in each.losses)
    ]
    verdicts = [
        {
            "cluster": each.cluster,
            "score": each.score,
            "parts": each.parts and each.parts._asdict(),
            "ruled_out": each.why_not or None,
        }
        for each in outcome.verdicts
    ]
    would_be_on = {cluster: grant.floor for cluster, grant in outcome.grants.items()}
    return answer | {"would_be_on": would_be_on, "preempts": losers, "clusters": verdicts}


async def policy(kube: Kube, files: list[Path]) -> list[dict[str, Any]]:
    """Return whether each endpoint is admitted under the hub's policies, and under these in their place."""
    proposed = Policy({str(path): _read(path) for path in files})
    if proposed.problem:
        raise InputError(f"Bad policy in {proposed.problem}")
    ledger = (await read_ledger(kube)).ledger
    snapshot = await read_snapshot(kube, ledger)
    blocked = over_budget(snapshot, ledger, datetime.now(UTC))
    now, then = (admit(snapshot, ledger, each, blocked, _stamped) for each in (Policy(snapshot.policies), proposed))
    return [
        {
            "endpoint": key,
            "now": now.refusals[key].reason if key in now.refusals else "Admitted",
            "then": then.refusals[key].reason if key in then.refusals else "Admitted",
            "regions": then.entries[key].regions if key in then.entries else [],
            "why": str(then.refusals[key]) if key in then.refusals else None,
        }
        for key in (endpoint.key for endpoint in snapshot.endpoints)
    ]


def _read(path: Path) -> str:
    text = read_text(path)
    if len(text.encode()) > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, which is all that Kubernetes stores in one object")
    return text


class _Loader(yaml.SafeLoader):
    """Reads YAML with dates as text, since JSON has no other form, and without aliases, which can blow a file up."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases are not read")
        return super().compose_node(parent, index)


for _tag in ("timestamp", "binary"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _read_endpoint(path: Path, namespace: str) -> dict[str, Any]:
    try:
        documents = list(yaml.load_all(_read(path), _Loader))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    found = [each for each in documents if isinstance(each, dict) and each.get("kind") == "InferenceEndpoint"]
    if len(found) != 1 or found[0].get("apiVersion") != API_VERSION:
        raise InputError(f"{path} has to hold one InferenceEndpoint of {API_VERSION}")
    metadata = found[0].get("metadata")
    place = (
        {"name": metadata.get("name"), "namespace": metadata.get("namespace") or namespace}
        if isinstance(metadata, dict)
        else {}
    )
    if not place or not all(isinstance(name, str) and name for name in place.values()):
        raise InputError(f"The InferenceEndpoint in {path} needs a metadata.name")
    return {"apiVersion": API_VERSION, "kind": "InferenceEndpoint", "metadata": place, "spec": found[0].get("spec")}
