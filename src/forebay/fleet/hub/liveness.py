"""Telling which clusters are lost, by the operator's own clock."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from forebay.fleet.resources.cluster import GPUCluster


class Liveness:
    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._changes: dict[str, tuple[datetime, float]] = {}
        self._lost_at: dict[str, float] = {}
        self.doubtful: set[str] = set()
        """Late, or only just back. When all agents lose the hub they fall silent and return one by one."""

    def start_again(self) -> None:
        """While the operator could not reach the hub, the agents probably could not either."""
        self._changes = {}

    def lost(self, clusters: Iterable[GPUCluster], before: Mapping[str, datetime], now: float) -> dict[str, datetime]:
        """Each with its last heartbeat. One that was lost `before` stays so until it sends another."""
        changes = {}
        for cluster in clusters:
            if cluster.report:
                last = self._changes.get(cluster.name)
                changes[cluster.name] = last if last and last[0] == cluster.report.time else (cluster.report.time, now)
        self._changes = changes
        lost = {
            name: beat
            for name, (beat, seen_at) in changes.items()
            if before.get(name) == beat or now - seen_at > self._patience_seconds
        }
        margin = self._patience_seconds / 3
        self._lost_at = {name: at for name, at in self._lost_at.items() if now - at < margin} | dict.fromkeys(lost, now)
        self.doubtful = {
            name for name, (_, seen_at) in changes.items() if now - seen_at > margin
        } | self._lost_at.keys()
        return lost
