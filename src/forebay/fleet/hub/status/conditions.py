"""Conditions, which keep the time at which they last changed."""

from datetime import datetime
from typing import Literal, NamedTuple

from forebay.fleet.resources.base import Condition
from forebay.fleet.resources.cache import ModelCache
from forebay.fleet.resources.cluster import GPUCluster
from forebay.fleet.resources.endpoint import InferenceEndpoint
from forebay.fleet.resources.pool import GPUPool
from forebay.fleet.resources.quota import GPUTenantQuota

Subject = GPUCluster | GPUPool | InferenceEndpoint | ModelCache | GPUTenantQuota


class Fact(NamedTuple):
    type: str
    holds: bool
    reason: str
    message: str = ""


def conditions_of(subject: Subject, now: datetime, *facts: Fact) -> list[Condition]:
    before = {each.type: each for each in (subject.status and subject.status.conditions) or ()}
    conditions = []
    for kind, holds, reason, message in facts:
        status: Literal["True", "False"] = "True" if holds else "False"
        since = before[kind].last_transition_time if kind in before and before[kind].status == status else now
        conditions.append(
            Condition(
                type=kind,
                status=status,
                reason=reason,
                message=message,
                last_transition_time=since.replace(microsecond=0),
                observed_generation=subject.metadata.generation,
            )
        )
    return conditions
