"""Defines the GPUTenantQuota resource, which holds a tenant's limits and budget."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forebay.fleet.resources.base import (
    ApiModel,
    Conditions,
    Gpus,
    Money,
    Name,
    NamespaceName,
    Resource,
    Text,
    condition_column,
    keyed_by,
)


class Reserved(ApiModel):
    gpus: Gpus = 0
    price_per_gpu_hour: Money | None = None
    """This tenant's price, in place of the pool's."""


class Burst(ApiModel):
    max_gpus: Gpus = 0
    price_per_gpu_hour: Money | None = None
    """This tenant's price, in place of the pool's."""


class PoolQuota(ApiModel):
    pool_ref: Name
    reserved: Reserved = Reserved()
    on_demand: Burst = Burst()
    spot: Burst = Burst()


class Threshold(ApiModel):
    percent: Annotated[int, Field(ge=1, le=1000)]
    action: Literal["alert-only", "block"] = "alert-only"
    notify_email: Text | None = None
    """An address that is passed to the billing webhook. Forebay sends no mail."""


class Budget(ApiModel):
    max_monthly_spend: Money
    """The budget for a calendar month, in UTC."""
    alert_thresholds: Annotated[list[Threshold], keyed_by("percent", least=1, most=16)] = [
        Threshold(percent=80),
        Threshold(percent=100, action="block"),
    ]

    def passed_at(self, spend: float) -> list[Threshold]:
        return [each for each in self.alert_thresholds if spend >= float(self.max_monthly_spend) * each.percent / 100]


class QuotaSpec(ApiModel):
    tenant: Name
    namespaces: Annotated[list[NamespaceName], Field(min_length=1, max_length=256)]
    groups: Annotated[list[Text], Field(max_length=64)] = []
    """The groups that act for the tenant, besides forebay:tenant:TENANT and its namespaces' service accounts."""
    pools: Annotated[list[PoolQuota], keyed_by("poolRef")] = []
    budget: Budget | None = None
    priority: Annotated[int, Field(ge=0, le=10**6)] = 0
    """Within a tier that can be preempted, a higher one takes the GPUs of a lower."""

    def limit(self, pool: str, tier: str) -> int:
        terms = self._terms(pool, tier)
        return terms.gpus if isinstance(terms, Reserved) else terms.max_gpus

    def price(self, pool: str, tier: str) -> str | None:
        return self._terms(pool, tier).price_per_gpu_hour

    def includes(self, groups: tuple[str, ...]) -> bool:
        own = {f"forebay:tenant:{self.tenant}", *self.groups}
        return not own.union(f"system:serviceaccounts:{name}" for name in self.namespaces).isdisjoint(groups)

    def _terms(self, pool: str, tier: str) -> Reserved | Burst:
        for quota in self.pools:
            if quota.pool_ref == pool:
                return quota.reserved if tier == "reserved" else quota.spot if tier == "spot" else quota.on_demand
        return Burst()


class PoolUsage(ApiModel):
    reserved_gpus: int = 0
    on_demand_gpus: int = 0
    spot_gpus: int = 0


class QuotaStatus(ApiModel):
    current_usage: dict[str, PoolUsage] = {}
    """By pool: what the tenant's endpoints need, or run if that is more."""
    current_month_spend: str = "0.00"
    projected_month_spend: str = "0.00"
    """The month's spend if the replicas that run now go on to its end."""
    conditions: Conditions = []


class GPUTenantQuota(Resource):
    """A tenant's namespaces, its limits by pool and tier, and its budget."""

    plural = "gputenantquotas"
    columns: ClassVar[dict[str, tuple[str, str]]] = {
        "Tenant": ("string", ".spec.tenant"),
        "Spend": ("string", ".status.currentMonthSpend"),
        "Budget": ("string", ".spec.budget.maxMonthlySpend"),
        "Accepted": condition_column("Accepted"),
        "Within budget": condition_column("WithinBudget"),
    }

    spec: QuotaSpec
    status: QuotaStatus | None = None
