"""What an endpoint's status says after a pass."""

from datetime import datetime
from statistics import fmean

from forebay.fleet.hub.decide import Decision
from forebay.fleet.hub.ledger import Entry
from forebay.fleet.hub.snapshot import Snapshot
from forebay.fleet.hub.status.conditions import Fact, conditions_of
from forebay.fleet.resources.cluster import Traffic
from forebay.fleet.resources.endpoint import EndpointSpec, EndpointStatus, InferenceEndpoint, Phase, PlacedOn
from forebay.humanize import counted

_CLUSTERS_NAMED = 10


class EndpointStatuses:
    def __init__(self, snapshot: Snapshot, decision: Decision, now: datetime, logs: set[str]) -> None:
        self._snapshot = snapshot
        self._ledger = decision.ledger
        self._decision = decision
        self._now = now
        self._logs = logs

    def placed_on(self, key: str, entry: Entry) -> list[PlacedOn]:
        placed = []
        for cluster, share in sorted(entry.shares.items()):
            seen = self._snapshot.sighting(key, cluster)
            pods = [pod for pod in seen.pods if pod.name not in share.evict][: share.ceiling]
            placed.append(
                PlacedOn(
                    cluster=cluster,
                    replicas=max(len(pods), share.floor),
                    ready_replicas=0 if cluster in self._ledger.lost else sum(pod.ready for pod in pods),
                    max_replicas=share.ceiling,
                    gpu_utilization=seen.traffic.gpu_utilization,
                )
            )
        return placed

    def of(self, endpoint: InferenceEndpoint) -> EndpointStatus:
        key, entry = endpoint.key, self._ledger.entries.get(endpoint.key)
        admitted = Fact("Admitted", True, "Admitted")
        if refusal := self._decision.refusals.get(key):
            admitted = Fact(
                "Admitted", False, refusal.reason, f"{refusal}" + (". The earlier spec stays." * bool(entry))
            )
        if entry is None:
            conditions = conditions_of(endpoint, self._now, admitted, admitted._replace(type="EndpointReady"))
            owner = self._snapshot.owner.get(endpoint.metadata.namespace)
            return EndpointStatus(phase="Failed", tenant=owner.tenant if owner else None, conditions=conditions)

        placed, seen = self.placed_on(key, entry), [self._snapshot.sighting(key, cluster) for cluster in entry.shares]
        ready, total = sum(each.ready_replicas for each in placed), sum(each.replicas for each in placed)
        room = self._room(key, entry)
        phase, readiness = self._readiness(key, entry, ready, total, room)
        is_cached = bool(entry.shares) and all(share.cache for share in entry.shares.values())
        cached = Fact("ModelCached", is_cached, "Cached" if is_cached else "NotCached")
        ingress = entry.spec.ingress
        return EndpointStatus(
            phase=phase,
            tenant=entry.tenant,
            ready_replicas=ready,
            total_replicas=total,
            placed_on=placed,
            endpoint=entry.spec.hostname and f"{'https' if ingress.tls else 'http'}://{entry.spec.hostname}",
            model_loaded=ready > 0,
            traffic=_together([each.traffic for each in seen]),
            moves=entry.moves,
            logs=[tail for each in seen for tail in each.logs or ()]
            if key in self._logs and any(each.logs is not None for each in seen)
            else None,
            conditions=conditions_of(endpoint, self._now, admitted, room, cached, readiness, _applied(entry.spec)),
        )

    def _room(self, key: str, entry: Entry) -> Fact:
        live = sum(share.floor for cluster, share in entry.shares.items() if cluster not in self._ledger.lost)
        if (missing := entry.spec.scaling.needed - live) <= 0:
            return Fact("Placed", True, "Placed")
        members = {cluster.name for cluster in self._snapshot.members[entry.account.pool]}
        reasons = [
            f"{each.cluster}: {each.why_not}"
            for each in self._decision.outcomes[key].verdicts
            if each.cluster in members
        ]
        why = "; ".join(reasons[:_CLUSTERS_NAMED]) or "the pool has no cluster"
        return Fact("Placed", False, "NoRoom", f"No place for {counted(missing, 'replica')} ({why})")

    def _readiness(self, key: str, entry: Entry, ready: int, total: int, room: Fact) -> tuple[Phase, Fact]:
        seen = {cluster: self._snapshot.sighting(key, cluster) for cluster in entry.shares}
        problem = next((f"{cluster}: {each.problem}" for cluster, each in seen.items() if each.problem), "")
        has_pods = any(each.pods for each in seen.values())
        if ready:
            phase: Phase = "Running" if ready == total and room.holds else "Scaling"
            return phase, Fact("EndpointReady", True, "Serving", problem)
        if not room.holds:
            return "Pending", room._replace(type="EndpointReady")
        if problem:
            return "Failed", Fact("EndpointReady", False, "ClusterProblem", problem)
        if has_pods:
            return "Downloading", Fact("EndpointReady", False, "Loading", "Its pods are loading the model")
        return "Pending", Fact(
            "EndpointReady", False, "ScaledToZero" if entry.spec.scaling.scale_to_zero else "Starting"
        )


def _applied(spec: EndpointSpec) -> Fact:
    """Say whether all of the spec is applied. An endpoint stored under format 1 can have fields that are now
    refused."""
    ignored = ["ingress.rateLimit, which needs a policy of your Gateway's own"] * bool(spec.ingress.rate_limit)
    ignored += ["routing.strategy, which is the workers' setting"] * (spec.routing.strategy != "least-loaded")
    if ignored:
        return Fact("FullyApplied", False, "FieldsIgnored", f"Not applied: {'; '.join(ignored)}")
    return Fact("FullyApplied", True, "FullyApplied")


def _together(parts: list[Traffic]) -> Traffic:
    def combined(name: str) -> float | None:
        values = [value for part in parts if (value := getattr(part, name)) is not None]
        if name in ("first_token_seconds", "gpu_utilization"):
            return round(fmean(values), 3) if values else None
        return round(float(sum(values)), 3)

    return Traffic.model_validate({name: combined(name) for name in Traffic.model_fields})
