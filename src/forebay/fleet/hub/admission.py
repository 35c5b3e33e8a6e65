"""Which endpoints may run: by their tenant, pool, policy, quota and budget."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from forebay.fleet.hub.ledger import Account, Entry, Ledger, Requester, spare_bytes
from forebay.fleet.hub.model_size import why_too_large
from forebay.fleet.hub.policy import Policy, PolicyRequest
from forebay.fleet.hub.snapshot import Snapshot
from forebay.fleet.resources.endpoint import EndpointSpec, InferenceEndpoint
from forebay.fleet.resources.quota import QuotaSpec
from forebay.humanize import counted


class Rejection(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Admitted(NamedTuple):
    entries: dict[str, Entry]
    refusals: dict[str, Rejection]
    """Why endpoints are refused. One that is also admitted runs as it was before its last change."""


def admit(
    snapshot: Snapshot,
    ledger: Ledger,
    policy: Policy,
    over_budget: Collection[str],
    requester_of: Callable[[InferenceEndpoint], Requester | None],
) -> Admitted:
    """Decide which endpoints may run. Running ones are checked first, so a new one never takes their quota."""
    admitter, refusals = _Admitter(snapshot, policy), {}
    uids = {endpoint.key: endpoint.metadata.uid for endpoint in snapshot.endpoints}
    for key, entry in ledger.entries.items():
        if uids.get(key) == entry.uid:
            try:
                admitter.enter(key, admitter.checked(key, entry, is_running=True))
            except Rejection as refusal:
                refusals[key] = refusal
    room: int | None = None
    for endpoint in snapshot.endpoints:
        key, running = endpoint.key, admitter.entries.get(endpoint.key)
        if running and running.generation == endpoint.metadata.generation:
            continue
        try:
            entry = admitter.checked(key, _wanted(endpoint, running, requester_of(endpoint)), is_running=False)
            _check_new(snapshot, entry, running)
            if entry.tenant in over_budget and (running is None or _may_cost_more(entry, running)):
                raise Rejection("BudgetExceeded", f"The tenant {entry.tenant} has spent its budget for this month")
            # A ledger that could not be written would stop every move and every charge.
            room = (spare_bytes(ledger) if room is None else room) - len(entry.model_dump_json())
            if room < 0:
                raise Rejection("HubFull", "The hub's ledger has no room for it at the moment")
        except Rejection as refusal:
            refusals[key] = refusal
        else:
            refusals.pop(key, None)
            admitter.enter(key, entry)
    return Admitted(admitter.entries, refusals)


def _wanted(endpoint: InferenceEndpoint, running: Entry | None, requester: Requester | None) -> Entry:
    if requester is None:
        raise Rejection(
            "NoIdentity", "The operator's webhook did not see who wrote this. Delete it and apply it again."
        )
    asked = {"generation": endpoint.metadata.generation, "spec": endpoint.spec, "requester": requester}
    if running:
        return running.model_copy(update=asked | {"barred_until": {}})
    return Entry.model_validate(asked | {"uid": endpoint.metadata.uid, "tenant": "", "regions": [], "price": 0})


def _check_new(snapshot: Snapshot, entry: Entry, running: Entry | None) -> None:
    """Raise the refusals that hold only for a new endpoint or a change, and never stop what runs."""
    pool, quota = snapshot.pool[entry.account.pool], snapshot.quota[entry.tenant]
    if pool.metadata.deletion_timestamp and not (running and running.account.pool == pool.name):
        raise Rejection("BeingDeleted", f"The pool {pool.name} is being deleted")
    if quota.metadata.deletion_timestamp and not running:
        raise Rejection("BeingDeleted", f"The quota {quota.name} is being deleted")
    if reason := why_too_large(snapshot, pool, entry.spec):
        raise Rejection("ModelTooLarge", reason)


def _may_cost_more(new: Entry, old: Entry) -> bool:
    def hourly(entry: Entry) -> tuple[float, float]:
        price, scaling = entry.price * entry.spec.resources.gpu_count, entry.spec.scaling
        return price * scaling.needed, price * scaling.most

    return any(now > then for now, then in zip(hourly(new), hourly(old), strict=True))


class _Admitter:
    """Checks each endpoint against the policy, and against the quota that those before it have left."""

    def __init__(self, snapshot: Snapshot, policy: Policy) -> None:
        self._snapshot = snapshot
        self._policy = policy
        self._used: Counter[Account] = Counter()
        self._hostnames: dict[str | None, str] = {}
        self.entries: dict[str, Entry] = {}

    def enter(self, key: str, entry: Entry) -> None:
        if old := self.entries.get(key):
            self._used[old.account] -= old.spec.needed_gpus
            self._hostnames.pop(old.spec.hostname, None)
        self._used[entry.account] += entry.spec.needed_gpus
        self._hostnames[entry.spec.hostname] = key
        self.entries[key] = entry

    def checked(self, key: str, entry: Entry, *, is_running: bool) -> Entry:
        """Return the entry with its tenant, price and regions as they are now, or raise a Rejection."""
        namespace, spec, wanted = key.partition("/")[0], entry.spec, entry.spec.resources
        quota = self._snapshot.owner.get(namespace)
        if quota is None:
            raise Rejection("NoTenant", f"No GPUTenantQuota has the namespace {namespace}")
        pool = self._snapshot.pool.get(wanted.gpu_pool)
        if pool is None:
            raise Rejection("UnknownPool", f"There is no GPUPool {wanted.gpu_pool}")
        tier = pool.spec.tier(wanted.tier)
        if tier is None:
            raise Rejection("UnknownTier", f"The pool {pool.name} has no {wanted.tier} tier")

        account, limit = Account(quota.tenant, pool.name, wanted.tier), quota.limit(pool.name, wanted.tier)
        old = self.entries.get(key)
        left = limit - self._used[account] + (old.spec.needed_gpus if old and old.account == account else 0)
        # A slip in a policy file must not stop what runs.
        is_excused = is_running and self._policy.problem
        regions = entry.regions if is_excused else self._allowed_regions(key, spec, entry.requester, quota, left)
        if spec.needed_gpus > left:
            raise Rejection(
                "QuotaExceeded",
                f"It needs {counted(spec.needed_gpus, 'GPU')}, and the quota of {quota.tenant} for {wanted.tier} "
                f"in {pool.name} has {left} of {limit} left",
            )
        if spec.hostname and self._hostnames.get(spec.hostname, key) != key:
            raise Rejection("HostnameTaken", f"Another endpoint has the hostname {spec.hostname}")
        price = float(quota.price(pool.name, wanted.tier) or tier.price_per_gpu_hour)
        return entry.model_copy(update={"tenant": quota.tenant, "regions": regions, "price": price})

    def _allowed_regions(self, key: str, spec: EndpointSpec, who: Requester, quota: QuotaSpec, left: int) -> list[str]:
        if self._policy.problem:
            raise Rejection(
                "PolicyInvalid", f"Nothing new is admitted until the policy is mended: {self._policy.problem}"
            )
        regions = {cluster.spec.region for cluster in self._snapshot.members[spec.resources.gpu_pool]} or {""}
        question = PolicyRequest.about(key, spec, who, quota.tenant, quota.includes(who.groups), left, regions)
        answer = self._policy.ask(question)
        if not answer.regions:
            why = f"by the rule {', '.join(answer.rules)}" if answer.rules else "since no rule permits it"
            raise Rejection("PolicyDenied", f"The policy refuses {who.username} this endpoint, {why}")
        return answer.regions
