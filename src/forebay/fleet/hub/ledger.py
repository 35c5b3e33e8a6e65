"""The operator's one record: who holds which GPUs, what has been charged, and what the billing webhook is owed.

It is written whole, and only over the version that the pass read. So a crash leaves all of a pass's decisions or none,
and of two operators at once one loses. The agents' orders and every status follow from it.
"""

from datetime import date, datetime
from typing import Any, NamedTuple

from forebay.fleet.kube import CONFIG_MAP, NAMESPACE, Json, Kube
from forebay.fleet.packing import pack, unpack
from forebay.fleet.resources.base import ApiModel, Tier
from forebay.fleet.resources.endpoint import EndpointSpec, Move

_NAME = "ledger"
_FIELD = "ledger.json.gz"
_MOST_BYTES = 800_000
"""No endpoint is admitted past this part of a ConfigMap's 1 MiB. The rest is for charges and moves."""


class Requester(ApiModel):
    """A user as the API server knew them when they last changed an endpoint's spec."""

    username: str
    groups: tuple[str, ...] = ()


class Share(ApiModel):
    """An endpoint's part in one cluster."""

    floor: int
    ceiling: int
    cache: str | None = None
    evict: list[str] = []
    has_preempted: bool = False


class Entry(ApiModel):
    """An endpoint as it was last admitted, which goes on running while a later change is refused."""

    uid: str
    generation: int
    spec: EndpointSpec
    requester: Requester
    tenant: str
    regions: list[str]
    price: float
    shares: dict[str, Share] = {}
    barred_until: dict[str, datetime] = {}
    """The clusters in which this spec has found no node."""
    moves: list[Move] = []

    @property
    def account(self) -> "Account":
        return Account(self.tenant, self.spec.resources.gpu_pool, self.spec.resources.tier)


class Account(NamedTuple):
    tenant: str
    pool: str
    tier: Tier


class Charge(NamedTuple):
    day: date
    account: Account
    gpu_hours: float
    cost: float


class BillingEvent(ApiModel):
    """An event that is waiting to be sent to the billing webhook."""

    id: str
    type: str
    created_at: int
    data: dict[str, Any]


class Ledger(ApiModel):
    entries: dict[str, Entry] = {}
    """The admitted endpoints by NAMESPACE/NAME, in the order of their admission."""
    lost: dict[str, datetime] = {}
    """Each lost cluster's last heartbeat."""
    metered_until: dict[str, datetime] = {}
    """The time up to which each cluster has been charged for."""
    days: list[Charge] = []
    """The daily charges of this month and the last."""
    unbilled: list[Charge] = []
    billed_at: datetime | None = None
    alerts: dict[str, list[int]] = {}
    """The budget thresholds that have been reported, by YYYY-MM/TENANT."""
    letters: list[BillingEvent] = []


def spare_bytes(ledger: Ledger) -> int:
    return _MOST_BYTES - len(pack(ledger)) * 3 // 4


class Stored(NamedTuple):
    ledger: Ledger
    version: Json | None


async def read_ledger(kube: Kube) -> Stored:
    found = await kube.get(CONFIG_MAP, _NAME, NAMESPACE)
    if found is None:
        return Stored(Ledger(), None)
    packed = found.get("binaryData", {}).get(_FIELD, "")
    return Stored(unpack(Ledger, packed, f"The ConfigMap {_NAME} in {NAMESPACE}"), found)


async def commit(kube: Kube, stored: Stored, ledger: Ledger) -> None:
    if ledger != stored.ledger:
        await kube.swap(stored.version, CONFIG_MAP.new(_NAME, NAMESPACE, binaryData={_FIELD: pack(ledger)}))
