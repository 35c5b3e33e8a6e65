"""Shows each tenant its usage, limits and keys, and lets the operator see and change those of all."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date, timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from forebay.gateway.auth import Principal
from forebay.gateway.bodies import report
from forebay.gateway.dependencies import Authorized, Name, Operator, acting, json_body, small_body, state_of
from forebay.gateway.errors import invalid_value, not_found
from forebay.gateway.readings import USAGE_DAYS
from forebay.gateway.state import GatewayState
from forebay.queue.admin.status_models import Backlog
from forebay.queue.admin.tenants import ApiKey, Tenant, doubt_about, list_keys, make_key, read_tenants, revoke_key
from forebay.queue.admin.usage import TokenUsage, spent_this_month, today
from forebay.queue.records import DEFAULT_TENANT
from forebay.settings import Settings, TenantLimits
from forebay.settings.values import Amount, Weight

router = APIRouter(tags=["Tenants"])


class Terms(TenantLimits):
    """A term that is null returns to the settings, and one that is left out stays as it is."""

    weight: Weight | None = None
    max_in_flight: Amount | None = None
    max_backlog: Amount | None = None


class Use(BaseModel):
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: float | None
    """This is None if some of the tokens have no price."""


class Day(Use):
    day: date


class TenantSummary(BaseModel):
    name: str
    is_paused: bool
    backlog: Backlog
    spent_tokens: int
    """What counts against its budget in this month, in UTC. A cached token counts for less."""
    month: Use
    terms: Terms
    """Those that hold, whether from the settings or set since."""


class TenantDetails(TenantSummary):
    days: list[Day]
    keys: list[ApiKey]
    has_key_in_settings: bool


class TenantList(BaseModel):
    tenants: list[TenantSummary]
    total: int


class NewKey(ApiKey):
    key: str
    """It is given only now."""


@router.get("/tenants", response_model=TenantList)
def list_tenants(
    request: Request,
    principal: Authorized,
    search: Annotated[str, Query(max_length=256)] = "",
    start: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Response:
    """List the tenants, with those that have used the most in this month first. A tenant gets only itself."""
    state = state_of(request)
    client, usage = state.blocking_client, _by_tenant(state.readings.usage())
    stored = {each.name: each for each in read_tenants(principal.scope).run(client)}
    known = {DEFAULT_TENANT, *stored, *usage, *state.settings.tenants, *(key.tenant for key in list_keys(client))}
    names = [name for name in (known if principal.is_operator else stored) if search.casefold() in name.casefold()]
    spent, day = spent_this_month(client), today(client)
    page = sorted(names, key=lambda name: (-spent.get(name, 0), name))[start : start + limit]
    found = (stored.get(name) or read_tenants(name).run(client)[0] for name in page)
    tenants = [_summary(state, each, spent, usage[each.name], day) for each in found]
    return report(TenantList(tenants=tenants, total=len(names)))


@router.get("/tenant", response_model=TenantDetails)
def show_tenant(request: Request, principal: Authorized, name: Name | None = None) -> Response:
    """Show a tenant's usage and cost by day, its limits and its keys. With no name it is the caller's own."""
    return report(_details(state_of(request), principal, name or principal.tenant))


@router.patch("/tenant", response_model=TenantDetails, openapi_extra=json_body(Terms, {"token_budget": 50_000_000}))
async def set_terms(request: Request, principal: Operator, name: Name, new: bool = False) -> Response:
    """Change a tenant's terms, as `forebay tenant set` does. One that was never seen needs `new`."""
    terms = await small_body(request, principal, Terms)
    if not terms.model_fields_set:
        raise invalid_value(None, f"Give any of {', '.join(Terms.model_fields)}")
    return await _change(request, principal, name, terms.model_dump(exclude_unset=True), is_new=new)


@router.post("/tenant/pause", response_model=TenantDetails)
async def pause_tenant(request: Request, principal: Operator, name: Name) -> Response:
    """Hold a tenant's jobs and rows, and refuse its live requests, as `forebay tenant pause` does."""
    return await _change(request, principal, name, {"is_paused": True})


@router.post("/tenant/resume", response_model=TenantDetails)
async def resume_tenant(request: Request, principal: Operator, name: Name) -> Response:
    """End a tenant's pause, as `forebay tenant resume` does."""
    return await _change(request, principal, name, {"is_paused": False})


@router.post("/tenant/keys", response_model=NewKey)
async def make_a_key(request: Request, principal: Operator, name: Name) -> Response:
    """Make a key, as `forebay tenant key` does. From the first one on, the gateways refuse callers who have none."""
    secret, key = await acting(request, lambda: make_key(state_of(request).blocking_client, _checked(name)))
    return report(NewKey(**dict(key), key=secret))


@router.delete("/tenant/keys", response_model=ApiKey)
async def revoke_a_key(request: Request, principal: Operator, key_id: Annotated[Name, Query(alias="id")]) -> Response:
    """Revoke a key by its id, as `forebay tenant revoke` does."""
    if key := await acting(request, lambda: revoke_key(state_of(request).blocking_client, key_id)):
        return report(key)
    raise not_found("key", key_id[:11])


def _checked(name: str) -> str:
    if not name.isprintable():
        raise invalid_value("name", "A tenant's name is printable text")
    return name


async def _change(
    request: Request, principal: Principal, name: str, changes: dict[str, Any], *, is_new: bool = False
) -> Response:
    state = state_of(request)

    def change() -> TenantDetails:
        # A limit on a mistyped name would leave the real tenant with none.
        if not is_new and name not in state.settings.tenants and doubt_about(state.blocking_client, name):
            raise not_found("tenant", name)
        read_tenants(_checked(name), changes).run(state.blocking_client)
        return _details(state, principal, name)

    return report(await acting(request, change))


def _details(state: GatewayState, principal: Principal, name: str) -> TenantDetails:
    if principal.scope not in (None, name):
        raise not_found("tenant", name)
    client, settings = state.blocking_client, state.settings
    usage, last = _by_tenant(state.readings.usage())[name], today(client)
    summary = _summary(state, read_tenants(name).run(client)[0], spent_this_month(client, name), usage, last)
    days = (last - timedelta(back) for back in reversed(range(USAGE_DAYS)))
    return TenantDetails(
        **dict(summary),
        days=[Day(day=day, **dict(_use_of([each for each in usage if each.day == day], settings))) for day in days],
        keys=[key for key in list_keys(client) if key.tenant == name],
        has_key_in_settings=name in settings.tenants and settings.tenants[name].api_key is not None,
    )


def _summary(
    state: GatewayState, tenant: Tenant, spent: dict[str, int], usage: list[TokenUsage], day: date
) -> TenantSummary:
    stored = tenant.model_dump(exclude_none=True)
    own = {name: stored.get(name) for name in Terms.model_fields}
    return TenantSummary(
        name=tenant.name,
        is_paused=tenant.is_paused,
        backlog=state.readings.snapshot().status.backlog_of(tenant.name),
        spent_tokens=spent.get(tenant.name, 0),
        month=_use_of([each for each in usage if each.day >= day.replace(day=1)], state.settings),
        terms=Terms.model_validate(own | dict(state.settings.limits_of(tenant.name, stored))),
    )


def _by_tenant(usage: Iterable[TokenUsage]) -> defaultdict[str, list[TokenUsage]]:
    by_tenant = defaultdict(list)
    for each in usage:
        by_tenant[each.tenant].append(each)
    return by_tenant


def _use_of(usage: list[TokenUsage], settings: Settings) -> Use:
    counts = {name: sum(getattr(each, name) for each in usage) for name in Use.model_fields.keys() - {"cost"}}
    return Use(**counts, cost=settings.total_cost(usage))
