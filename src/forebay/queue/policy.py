"""The settings as the scripts read them."""

from functools import cache
from typing import Any

from forebay.admission.marks import FIRST_LEVEL, allowed_by, up_to
from forebay.queue.records import encode_name
from forebay.settings import AdmissionSettings, Settings


def policy_of(settings: Settings) -> dict[str, Any]:
    """What a worker stores in Redis when it joins, so that it also holds for producers that have no settings."""
    scheduling, shares = settings.scheduling, settings.scheduling.shares.model_dump()
    policy = {
        "sizer": scheduling.sizer,
        "prompt_cost": scheduling.prompt_token_cost,
        "output_cost": scheduling.output_token_cost,
        "shares": shares,
        "guarded": sum(shares.values()),
        "capacity": settings.capacity.model_dump(exclude_none=True),
        "lanes": {encode_name(model): lane for model, lane in settings.model_lanes.items()},
    }
    weights = {encode_name(name): tenant.weight for name, tenant in settings.tenants.items()}
    return {"policy": policy, "weights": weights, "declared": [encode_name(name) for name in settings.models]}


@cache
def bounds_of(admission: AdmissionSettings) -> dict[str, Any]:
    first = admission.find_limit and up_to(FIRST_LEVEL, admission.headroom)._asdict()
    return {"first": first, "cap": allowed_by(admission)}
