"""One plan for the whole fleet, so that no two endpoints can be given the same GPUs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from forebay.fleet.placement.room import Room
from forebay.fleet.placement.scoring import LOST, STUCK, bar, judge, least_harm
from forebay.fleet.placement.terms import Claim, Grant, Loss, Outcome, Site


def plan(sites: Iterable[Site], claims: Sequence[Claim], quotas: Mapping[str, int]) -> dict[str, Outcome]:
    """`claims` are in the order of their admission, and `quotas` are GPUs by account. What runs well is not moved."""
    planner = _Planner(Room(sites), claims, quotas)
    by_rank = sorted(claims, key=lambda claim: claim.rank, reverse=True)
    # Pods are facts, so they come before any replica that is still a promise.
    promised = [(claim, cluster) for claim in by_rank for cluster in planner.seat_pods(claim)]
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
    def __init__(self, room: Room, claims: Sequence[Claim], quotas: Mapping[str, int]) -> None:
        self._room = room
        self._outcomes = {claim.key: Outcome({}, [], [], [], set()) for claim in claims}
        # A needed replica keeps its quota while it has no place, or it could not be moved.
        self._quota_left = dict(quotas)
        for claim in claims:
            self._quota_left[claim.account] -= claim.needed * claim.gpus

    def seat_pods(self, claim: Claim) -> list[str]:
        """Returns a cluster for each replica that was granted and has no pod yet."""
        room, losses = self._room, self._outcomes[claim.key].losses
        promised, unmet, extras = [], claim.needed, claim.most - claim.needed
        for cluster, held in claim.held.items():
            floor = min(held.floor, unmet)
            if barred := bar(room.sites.get(cluster), claim):
                staying = min(floor, len(held.pods)) if barred.reason == STUCK else 0
                if staying < floor:
                    losses.append(Loss(cluster, *barred))
                floor = staying
            unmet -= floor
            benches = room.benches[cluster, claim.pool]
            for number, pod in enumerate(held.pods[: held.ceiling if floor else 0]):
                bench = benches.get(pod.node)
                if pod.fault or bench is None or bench.free < claim.gpus:
                    losses.append(Loss(cluster, "NodeFailed", pod.fault or f"{pod.node} has lost GPUs", pod.name))
                elif number < floor:
                    room.sit(claim, cluster, bench, pod.name, is_needed=True)
                elif extras and self._take_quota(claim):
                    extras -= 1
                    room.sit(claim, cluster, bench, pod.name, is_needed=False)
            promised += [cluster] * (floor - len(held.pods))
        return promised

    def keep_promise(self, claim: Claim, cluster: str) -> None:
        if bench := self._room.tightest(cluster, claim):
            self._room.sit(claim, cluster, bench, is_needed=True)
            if claim.held[cluster].has_preempted:
                self._room.clear(cluster, claim)
                self._outcomes[claim.key].preempted_at.add(cluster)
        else:
            self._outcomes[claim.key].losses.append(Loss(cluster, "NoRoom", "it no longer has the GPUs"))

    def complete(self, claim: Claim) -> None:
        seats = self._room.seats[claim.key]
        for _ in range(claim.needed - sum(seat.is_needed for seat in seats)):
            if extra := next((seat for seat in seats if not seat.is_needed), None):
                extra.is_needed = True
                self._quota_left[claim.account] += claim.gpus
            elif not self._place(claim):
                return

    def add_spare(self, claim: Claim) -> bool:
        """Only where it has a floor, since KEDA there sees no reason to start a first pod."""
        seats = self._room.seats[claim.key]
        if len(seats) >= claim.most:
            return False
        counts = Counter(seat.cluster for seat in seats)
        for cluster in sorted(
            {seat.cluster for seat in seats if seat.is_needed}, key=lambda name: (counts[name], name)
        ):
            is_shut = cluster in claim.barred_at or self._room.why_shut(cluster, claim)
            bench = None if is_shut else self._room.tightest(cluster, claim)
            if bench and self._take_quota(claim):
                self._room.sit(claim, cluster, bench, is_needed=False)
                return True
        return False

    def outcome(self, claim: Claim) -> Outcome:
        outcome, missing = self._outcomes[claim.key], claim.needed
        for seat in self._room.seats[claim.key]:
            floor, ceiling = outcome.grants.get(seat.cluster, (0, 0))
            outcome.grants[seat.cluster] = Grant(floor + seat.is_needed, ceiling + 1)
            missing -= seat.is_needed
        # With nowhere to go, a replica is better left on a silent cluster, where it may well be serving.
        for loss in [loss for loss in outcome.losses if loss.reason == LOST]:
            if staying := min(missing, claim.held[loss.cluster].floor):
                missing -= staying
                outcome.grants[loss.cluster] = Grant(staying, staying)
                if staying == claim.held[loss.cluster].floor:
                    outcome.losses.remove(loss)
        return outcome

    def _place(self, claim: Claim) -> bool:
        room, outcome = self._room, self._outcomes[claim.key]
        verdicts = judge(room, claim)
        cluster = verdicts[0].cluster if verdicts and verdicts[0].parts else None
        bench = room.tightest(cluster, claim) if cluster else None
        if bench is None and (choice := least_harm(room, claim)):
            bench, victims = choice
            cluster = victims[0].cluster
            room.clear(cluster, claim)
            outcome.preempted_at.add(cluster)
            for seat in victims:
                room.unseat(seat)
                self._quota_left[seat.claim.account] += 0 if seat.is_needed else seat.claim.gpus
                loss = Loss(cluster, "Preempted", "work of a higher priority needs its GPUs", seat.pod)
                self._outcomes[seat.claim.key].losses.append(loss)
        if bench is None or not outcome.verdicts:
            outcome.verdicts[:] = verdicts
        if bench is None or cluster is None:
            return False
        room.sit(claim, cluster, bench, is_needed=True)
        outcome.gains.append(cluster)
        return True

    def _take_quota(self, claim: Claim) -> bool:
        if self._quota_left[claim.account] < claim.gpus:
            return False
        self._quota_left[claim.account] -= claim.gpus
        return True
