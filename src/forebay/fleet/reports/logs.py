"""An endpoint's logs. No cluster takes connections, so they are asked for on the endpoint and come in its status."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator

from forebay.fleet.kube import Kind, Kube, KubeError, KubeUnreachable
from forebay.fleet.resources.endpoint import LOGS_ANNOTATION, InferenceEndpoint
from forebay.fleet.resources.report import LogTail

_KIND = Kind.of(InferenceEndpoint)
_PATIENCE_SECONDS = 60
_ASK_AGAIN_SECONDS = 30
_LOOK_SECONDS = 0.5


async def lines(kube: Kube, namespace: str, name: str, *, follow: bool) -> AsyncIterator[dict[str, str | None]]:
    last_heard, ask_at = time.monotonic(), 0.0
    shown: set[tuple[str, str]] = set()
    while True:
        if time.monotonic() >= ask_at:
            ask = {"metadata": {"annotations": {LOGS_ANNOTATION: secrets.token_hex(4)}}}
            await kube.merge(_KIND, name, namespace, ask)
            ask_at = time.monotonic() + _ASK_AGAIN_SECONDS
        if (tails := await _tails(kube, namespace, name, follow=follow)) is not None:
            last_heard = time.monotonic()
            there = [
                (tail.pod, line) for tail in tails for line in tail.lines or [f" {tail.problem}"] * bool(tail.problem)
            ]
            for pod, line in sorted(
                (each for each in there if each not in shown), key=lambda each: each[1].partition(" ")[0]
            ):
                stamp, _, text = line.partition(" ")
                yield {"pod": pod, "time": stamp or None, "line" if stamp else "problem": text}
            if not follow:
                return
            shown = set(there) or shown
        elif time.monotonic() - last_heard > _PATIENCE_SECONDS:
            raise KubeUnreachable(f"No logs came in {_PATIENCE_SECONDS} s. See whether the operator and the agent run.")
        await asyncio.sleep(_LOOK_SECONDS)


async def _tails(kube: Kube, namespace: str, name: str, *, follow: bool) -> list[LogTail] | None:
    found = await kube.get(_KIND, name, namespace)
    if found is None:
        raise KubeError(f"The endpoint {name} has been deleted")
    status = InferenceEndpoint.model_validate(found).status
    if status and not status.placed_on:
        if not follow:
            raise KubeError(f"The endpoint {name} has no replica. `forebay fleet endpoints` says why.")
        return []
    return status.logs if status else None
