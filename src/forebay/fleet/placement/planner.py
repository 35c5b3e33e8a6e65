"""One plan for the whole fleet, so that no two endpoints can be given the same GPUs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from forebay.fleet.placement.capacity import FleetCapacity
from forebay.fleet.placement.models import Cluster, EndpointPlan, GpuRequest, Loss, ReplicaRange
from forebay.fleet.placement.scoring import LOST, STUCK, choose_victims, exclusion_of, score_clusters


def plan(sites: Iterable[Cluster], claims: Sequence[GpuRequest], quotas: Mapping[str, int]) -> dict[str, EndpointPlan]:
    """Place all endpoints without moving what runs well. `claims` are in order of admission; `quotas` are by
    account."""
    planner = _Planner(FleetCapacity(sites), claims, quotas)
    by_rank = sorted(claims, key=lambda claim: claim.rank, reverse=True)
    # Pods are facts, so they come before any replica that is still a promise.
    promised = [(claim, cluster) for claim in by_rank for cluster in planner.assign_pods(claim)]
    for claim, cluster in sorted(promised, key=lambda each: -each[0].gpus):
        planner.keep_promise(claim, cluster)
    # A victim has a lower rank, so its own turn to be placed is still to come.
    for claim in by_rank:
        planner.complete(claim)
    growing = [claim for claim in by_rank if claim.most > claim.needed]
    while growing:
        growing = [claim for claim in growing if planner.add_spare(claim)]
    return {claim.key: planner.outcome(claim) for claim in claims}


class _Planner:
    def __init__(self, capacity: FleetCapacity, claims: Sequence[GpuRequest], quotas: Mapping[str, int]) -> None:
        self._capacity = capacity
        self._outcomes = {claim.key: EndpointPlan({}, [], [], [], set()) for claim in claims}
        # A needed replica keeps its quota while it has no place, or it could not be moved.
        self._quota_left = dict(quotas)
        for claim in claims:
            self._quota_left[claim.account] -= claim.needed * claim.gpus

    def assign_pods(self, claim: GpuRequest) -> list[str]:
        """Assign the running pods to their nodes, and return a cluster for each granted replica that has no pod yet."""
        capacity, losses = self._capacity, self._outcomes[claim.key].losses
        promised, unmet, extras = [], claim.needed, claim.most - claim.needed
        for cluster, held in claim.held.items():
            floor = min(held.floor, unmet)
            if excluded := exclusion_of(capacity.sites.get(cluster), claim):
                staying = min(floor, len(held.pods)) if excluded.reason == STUCK else 0
                if staying < floor:
                    losses.append(Loss(cluster, *excluded))
                floor = staying
            unmet -= floor
            hosts = capacity.hosts[cluster, claim.pool]
            for number, pod in enumerate(held.pods[: held.ceiling if floor else 0]):
                host = hosts.get(pod.node)
                if pod.fault or host is None or host.free < claim.gpus:
                    losses.append(Loss(cluster, "NodeFailed", pod.fault or f"{pod.node} has lost GPUs", pod.name))
                elif number < floor:
                    capacity.assign(claim, cluster, host, pod.name, is_needed=True)
                elif extras and self._take_quota(claim):
                    extras -= 1
                    capacity.assign(claim, cluster, host, pod.name, is_needed=False)
            promised += [cluster] * (floor - len(held.pods))
        return promised

    def keep_promise(self, claim: GpuRequest, cluster: str) -> None:
        if host := self._capacity.tightest(cluster, claim):
            self._capacity.assign(claim, cluster, host, is_needed=True)
            if claim.held[cluster].has_preempted:
                self._capacity.clear(cluster, claim)
                self._outcomes[claim.key].preempted_at.add(cluster)
        else:
            self._outcomes[claim.key].losses.append(Loss(cluster, "NoRoom", "it no longer has the GPUs"))

    def complete(self, claim: GpuRequest) -> None:
        replicas = self._capacity.replicas[claim.key]
        for _ in range(claim.needed - sum(replica.is_needed for replica in replicas)):
            if extra := next((replica for replica in replicas if not replica.is_needed), None):
                extra.is_needed = True
                self._quota_left[claim.account] += claim.gpus
            elif not self._place(claim):
                return

    def add_spare(self, claim: GpuRequest) -> bool:
        """Add room for one more replica where the endpoint has a floor. Elsewhere KEDA would never start a first
        pod."""
        replicas = self._capacity.replicas[claim.key]
        if len(replicas) >= claim.most:
            return False
        counts = Counter(replica.cluster for replica in replicas)
        for cluster in sorted(
            {replica.cluster for replica in replicas if replica.is_needed}, key=lambda name: (counts[name], name)
        ):
            is_closed = cluster in claim.barred_at or self._capacity.why_closed(cluster, claim)
            host = None if is_closed else self._capacity.tightest(cluster, claim)
            if host and self._take_quota(claim):
                self._capacity.assign(claim, cluster, host, is_needed=False)
                return True
        return False

    def outcome(self, claim: GpuRequest) -> EndpointPlan:
        outcome, missing = self._outcomes[claim.key], claim.needed
        for replica in self._capacity.replicas[claim.key]:
            floor, ceiling = outcome.grants.get(replica.cluster, (0, 0))
            outcome.grants[replica.cluster] = ReplicaRange(floor + replica.is_needed, ceiling + 1)
            missing -= replica.is_needed
        # With nowhere to go, a replica is better left on a silent cluster, where it may well be serving.
        for loss in [loss for loss in outcome.losses if loss.reason == LOST]:
            if staying := min(missing, claim.held[loss.cluster].floor):
                missing -= staying
                outcome.grants[loss.cluster] = ReplicaRange(staying, staying)
                if staying == claim.held[loss.cluster].floor:
                    outcome.losses.remove(loss)
        return outcome

    def _place(self, claim: GpuRequest) -> bool:
        capacity, outcome = self._capacity, self._outcomes[claim.key]
        verdicts = score_clusters(capacity, claim)
        cluster = verdicts[0].cluster if verdicts and verdicts[0].parts else None
        host = capacity.tightest(cluster, claim) if cluster else None
        if host is None and (choice := choose_victims(capacity, claim)):
            host, victims = choice
            cluster = victims[0].cluster
            capacity.clear(cluster, claim)
            outcome.preempted_at.add(cluster)
            for replica in victims:
                capacity.unassign(replica)
                self._quota_left[replica.claim.account] += 0 if replica.is_needed else replica.claim.gpus
                loss = Loss(cluster, "Preempted", "work of a higher priority needs its GPUs", replica.pod)
                self._outcomes[replica.claim.key].losses.append(loss)
        if host is None or not outcome.verdicts:
            outcome.verdicts[:] = verdicts
        if host is None or cluster is None:
            return False
        capacity.assign(claim, cluster, host, is_needed=True)
        outcome.gains.append(cluster)
        return True

    def _take_quota(self, claim: GpuRequest) -> bool:
        if self._quota_left[claim.account] < claim.gpus:
            return False
        self._quota_left[claim.account] -= claim.gpus
        return True
