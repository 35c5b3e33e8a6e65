"""Telling which clusters are lost, by the operator's own clock."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from forebay.fleet.resources.cluster import GPUCluster


class Liveness:
    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._changes: dict[str, tuple[datetime, float]] = {}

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
        return {
            name: beat
            for name, (beat, seen_at) in changes.items()
            if before.get(name) == beat or now - seen_at > self._patience_seconds
        }
