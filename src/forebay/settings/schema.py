"""Every setting, with its default and its limits. The reference is made from the docstrings under them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from forebay.errors import ConfigurationError
from forebay.settings.values import (
    WITH_SECRETS,
    Amount,
    CallersKey,
    Cost,
    Count,
    Hosts,
    Image,
    Key,
    Lane,
    Name,
    Names,
    Port,
    PositiveSeconds,
    Price,
    RedisUrl,
    Seconds,
    ServerUrl,
    Share,
    SizerName,
    Strategy,
    Waits,
    WebhookSecret,
    WebhookUrl,
    Weight,
    server_entries,
)
from forebay.system.limits import memory_limit

LOCAL_REDIS = "redis://localhost:6379/0"
_ASSUMED_MEMORY = 2**30


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ServerSettings(Section):
    url: ServerUrl
    weight: Weight = 1
    """This server's share of the requests. With `dns+`, each address gets this weight."""
    api_key: Key | None = None
    """This server's own key, in place of `server_api_key`. An empty one sends none."""


class RoutingSettings(Section):
    strategy: Strategy = "prefix_affinity"
    """How a server is chosen: `prefix_affinity`, `least_loaded`, `round_robin` or `weighted`."""
    load_factor: Annotated[float, Field(ge=1, le=100)] = 1.25
    """How far over its share a common prefix may load a server. Higher hits the cache more, and queues more."""


class HttpSettings(Section):
    connect_seconds: PositiveSeconds = 3
    """The longest wait for a connection, TLS included."""
    read_seconds: PositiveSeconds | None = None
    """The longest that a server may be silent. It is so while a request queues, and to the end unless it streams."""
    keepalive_seconds: Seconds = 2
    """How long an idle connection is kept. vLLM closes it after 5 s, and reusing it then fails the request."""
    ca_file: Path | None = None
    """A PEM file of the authorities to trust, in place of the public ones."""
    cert_file: Path | None = None
    """A PEM certificate to show to servers."""
    key_file: Path | None = None
    """The certificate's key, with no password, if that is not in `cert_file`."""
    verify: bool = True
    """Whether to check a server's certificate. False trusts any."""


class LimitSettings(Section):
    requests_per_second: Annotated[float, Field(ge=0.001, le=10**6)] | None = None
    """The rate over all servers, retries included. `limits` are for a `Client` alone; workers have `admission`."""
    burst: Count = 1
    """How many requests may go at once after a quiet time."""
    max_connections: Count | None = None
    """The most connections to each server. An open request has one to itself."""
    max_waiting: Annotated[int, Field(ge=0, le=10**7)] = 10_000
    """How many requests may wait for these limits. As many urgent ones may wait too."""
    wait_seconds: PositiveSeconds | None = None
    """How long a request may wait for these limits."""


class RecordSettings(Section):
    path: Path | None = None
    """The file to record calls in."""
    bodies: bool = False
    """Also record requests and replies, with what looks like personal data removed."""


class RetrySettings(Section):
    waits: Waits = (4, 16, 64)
    """Seconds before each retry, jittered by up to 25% either way. `[]` is no retries."""


class BreakerSettings(Section):
    failures: Count = 5
    """How many failures in a row open a server's breaker. Only those that a canary confirms are counted. A server is
    also taken out after as many that its peers do not share."""
    reset_seconds: PositiveSeconds = 60
    """The wait before each probe of a server whose breaker is open, unless critical work waits. A shorter one resumes
    work sooner after an outage, and sends more probes during one."""
    successes: Count = 2
    """Probes in a row that must succeed to close the breaker."""


class AdmissionSettings(Section):
    max_requests: Count | None = None
    """Hard cap on the requests in flight at each server, over all workers and lanes, canaries included. A request
    counts once for each of its prompts and answers, and one with over half of the cap may pass it."""
    max_size: Amount | None = None
    """A hard cap on their total size, in the sizer's units. Critical jobs may pass it, and a larger job runs alone."""
    find_limit: bool = True
    """Whether to find what each server runs at once, and hold the rest back. If not, only the caps limit it."""
    headroom: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """The slots at each server that only critical jobs may use. More absorb their bursts, and stand idle otherwise. By
    default it follows the critical jobs that come, from 1 slot up to 3 of 32 or 256, and 10 of 1,024."""


class ShareSettings(Section):
    default: Share = 0.05
    """The share of the work that this lane gets while higher ones could take it all, up to 0.25. At 0 it may starve."""
    batch: Share = 0.02
    """The same share for the `batch` lane."""
    sheddable: Share = 0.01
    """The same share for the `sheddable` lane."""


class SchedulingSettings(Section):
    sizer: SizerName = "tokens"
    """How a request is measured: `tokens`, `bytes`, `requests`, or a `MODULE:FUNCTION` from its body to a number."""
    image_tokens: Count = 1000
    """The first estimate of the tokens in an image, a sound or a video."""
    prompt_token_cost: Cost = 1
    """What a tenant is charged for each token of a prompt, up to 1,000."""
    cached_token_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    """What a prompt token from the server's cache counts for, in shares, budgets, rates and prices. At 1 it counts
    like any other."""
    output_token_cost: Cost = 1
    """What a tenant is charged for each token of an answer, up to 1,000."""
    shares: ShareSettings = ShareSettings()


class CapacitySettings(Section):
    """Limits on the jobs that have no outcome yet. A flow is one tenant in one lane."""

    jobs: Amount | None = None
    """The most jobs that may be without an outcome."""
    bytes: Amount | None = None
    """The most bytes that their messages may take."""
    flow_jobs: Amount | None = None
    """The same limit as `jobs`, for each tenant in each lane."""
    flow_bytes: Amount | None = None
    """The same limit as `bytes`, for each tenant in each lane."""


class DeadLetterSettings(Section):
    keep_seconds: PositiveSeconds = 7 * 86_400
    """How long a failed job, and so its prompt, is kept. The newest worker's `dead_letters` settings hold for all."""
    max_jobs: Annotated[int, Field(ge=0, le=10**6)] = 10_000
    """The most dead letters to keep. The oldest go first, and 0 keeps none."""
    max_bytes: Annotated[int, Field(ge=2**16, le=2**40)] = 256 * 2**20
    """The most bytes of all together. A message of over half of this is kept without its text, and cannot be
    retried."""


class DocumentSettings(Section):
    volume: Annotated[str, Field(min_length=1)] | None = None
    """Where this process sees a folder that commands and workers share. Files in it are not copied through Redis."""
    decoders: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many processes decode pages in a worker. By default one a core, up to 8, within a container's limits."""


class GatewaySettings(Section):
    files_url: Annotated[str, Field(min_length=1)] | None = Field(default=None, repr=False)
    """A folder or an fsspec URL that all replicas share. By default it is `forebay/files` in the user's data folder."""
    keep_seconds: Annotated[int, Field(ge=1, le=10**9)] = 30 * 86_400
    """How long a file or a response is kept, and a batch after its end."""
    operator_key: CallersKey | None = None
    """The key that opens the whole console, its routes and `/metrics`."""
    wait_seconds: PositiveSeconds = 10
    """A live request's longest wait for a server. Longer refuses fewer, and keeps callers from trying elsewhere."""
    stall_seconds: PositiveSeconds = 20
    """How long a body may pause before its sender is cut off. One slower than 4 KiB a second uses this up too."""
    max_body_bytes: Annotated[int, Field(ge=1024, le=2**27)] = 32 * 2**20
    """The largest body of a live request or a job, up to 128 MiB."""
    max_file_bytes: Amount = 5 * 2**30
    """The largest file that may be uploaded."""
    max_rows: Annotated[int, Field(ge=1, le=10**8)] = 5_000_000
    """The most rows in a batch."""
    plan_bytes: Annotated[int, Field(ge=2**20, le=2**44)] = 8 * 2**30
    """The most room in TMPDIR for the plans of all batches. One may have half of what the others leave, and is made a
    stretch at a time if it needs more."""
    max_items: Amount = 100_000
    """How many uploads one tenant may keep, and as many batches and responses. Redis has a record of each, however
    small. Past it, the oldest response lapses."""
    max_batches: Annotated[int, Field(ge=1, le=1000)] = 32
    """For how many batches at once one replica reads or writes its store. It feeds all open batches, in turns."""
    media_hosts: Hosts = ()
    """The hosts, as `HOST` or `HOST:PORT`, from which a tenant may have a server fetch media. Data URLs always work."""
    allowed_fields: Names | None = None
    """Fields of a request that tenants may send although they can get round a limit, such as `priority`."""
    share_prefix_cache: bool = False
    """Give requests no `cache_salt` of their tenant. Common prompts are then cached once, and one tenant can tell by
    the time of an answer what another has asked."""
    webhook_hosts: Hosts = ()
    """The only hosts that webhooks may go to, as `HOST` or `HOST:PORT`."""
    webhook_secret: WebhookSecret | None = None
    """The secret that signs webhooks: any text of 8 characters or more, or `whsec_` and base64."""
    metrics_port: Port | None = None
    """A second port, on `metrics_host`, where the metrics need no key."""


class FleetSettings(Section):
    interval_seconds: Annotated[float, Field(ge=0.1, le=600)] = 5
    """The time between an agent's heartbeats, and between the operator's passes. Less reacts sooner, and loads the
    hub."""
    lost_seconds: PositiveSeconds = 90
    """How long a cluster may be silent before its endpoints are moved. Each move loads its model again."""
    unscheduled_seconds: PositiveSeconds = 300
    """A replica's longest wait for a node, before it tries another cluster. A preempted pod takes 105 s to go."""
    image: Image = "forebay-vllm:0.1.0"
    """The GPU image that an agent runs."""
    dcgm_namespace: Name = "gpu-operator"
    """The namespace in which an agent looks for DCGM's exporters."""
    billing_url: WebhookUrl | None = Field(default=None, repr=False)
    """The URL that gets the statements and the budget alerts."""
    billing_secret: WebhookSecret | None = None
    """The secret that signs them, in the same form as `gateway.webhook_secret`."""
    billing_seconds: PositiveSeconds = 3600
    """The time between statements."""


class ModelSettings(Section):
    target: Name | None = None
    """The name that the servers know, which makes NAME an alias. Any entry under `models` declares a model."""
    lane: Lane | None = None
    """The lane of jobs that ask for this model and name no lane."""
    input_price: Price | None = None
    """The price of a million input tokens, in any one currency. A model with none takes that of an alias for it."""
    output_price: Price | None = None
    """The price of a million output tokens."""


class TenantLimits(Section):
    """What a tenant may do at the gateway. None is no limit."""

    max_lane: Lane | None = None
    """The tenant's highest lane at the gateway. By default live requests may be `critical`, and jobs `default`."""
    models: Names | None = None
    """The models that the tenant may ask the gateway for."""
    requests_per_minute: Amount | None = None
    """The limit on the tenant's live requests and jobs at the gateway."""
    tokens_per_minute: Amount | None = None
    """The limit on the tenant's tokens in the two highest lanes."""
    max_stored_bytes: Amount | None = None
    """The limit on the size of all the tenant's files."""
    token_budget: Amount | None = None
    """The tokens that the tenant may use in a calendar month, in UTC. After that the gateway refuses it."""


class TenantSettings(TenantLimits):
    weight: Weight = 1
    """This tenant's share of the tokens in a lane, against the other tenants that have work."""
    api_key: CallersKey | None = None
    """The tenant's key for the gateway, of at least 8 characters."""
    webhook_secret: WebhookSecret | None = None
    """The tenant's own secret for webhooks. With the gateway's, any tenant that knows it can sign for another."""


class Settings(Section):
    redis_url: RedisUrl | None = Field(default=None, repr=False)
    """`redis://`, `rediss://` or `redis+sentinel://`, of Redis 6.2 or later or Valkey. Unset, `forebay run` and
    `extract` start a private one, `forebay serve` starts one on localhost, and everything else uses that."""
    servers: Annotated[
        tuple[ServerSettings, ...],
        BeforeValidator(server_entries),
        AfterValidator(lambda servers: tuple({server.url: server for server in servers}.values())),
    ] = ()
    """OpenAI-compatible servers that answer `/v1/models`, with or without the `/v1`. `dns+http://NAME:PORT` is every
    address of a name, and `fleet://TENANT` every ready server of a tenant's endpoints. An entry can be a table with
    `url`, `weight` and `api_key`; in a variable the list is then JSON."""
    server_api_key: Key | None = None
    """The bearer token of every server that has no `api_key`."""
    model: Name | None = None
    """The model for requests that name none. By default it is the only base model that serves the request's route."""
    models: dict[Name, ModelSettings] = {}
    """Declared models and aliases. Their jobs wait for a server, where those of an unknown model fail."""
    tenants: dict[Name, TenantSettings] = {}
    request_timeout_seconds: PositiveSeconds = 300
    """The longest time that a request may show no sign of progress. An answer that is still being written, or that
    queues in a working server, may take far longer. Celery's `time_limit` is the hard cap."""
    retry: RetrySettings = RetrySettings()
    breaker: BreakerSettings = BreakerSettings()
    routing: RoutingSettings = RoutingSettings()
    http: HttpSettings = HttpSettings()
    limits: LimitSettings = LimitSettings()
    record: RecordSettings = RecordSettings()
    admission: AdmissionSettings = AdmissionSettings()
    scheduling: SchedulingSettings = SchedulingSettings()
    capacity: CapacitySettings = CapacitySettings()
    dead_letters: DeadLetterSettings = DeadLetterSettings()
    documents: DocumentSettings = DocumentSettings()
    gateway: GatewaySettings = GatewaySettings()
    fleet: FleetSettings = FleetSettings()
    memory_bytes: Annotated[int, Field(ge=2**27, le=2**44)] | None = None
    """The memory that one worker or gateway process may use. A worker's jobs at work come to a twelfth of that, and a
    gateway's bodies to a sixth. Unset, its share of the container's limit, or 1 GiB where there is none."""
    cache_bytes: Annotated[int, Field(ge=2**20, le=2**44)] = 2**30
    """The size of the file in which `forebay run --cache` keeps answers. Those that were used longest ago go first."""
    lease_seconds: Annotated[Seconds, Field(ge=0.5)] = 30
    """Silence tolerated from a worker or a gateway, at least 0.5. Shorter recovers sooner but reruns jobs after a long
    stall."""
    drain_seconds: Seconds = 25
    """Time that running jobs get to finish at shutdown. Keep it below the supervisor's grace period."""
    startup_wait_seconds: Annotated[float, Field(ge=0)] = 0
    """How long a starting worker waits for Redis and a server before it gives up; `inf` waits for ever."""
    probe_on_demand: bool = False
    """Send the servers nothing, not even at the start, unless a job needs one. For servers that scale to zero."""
    metrics_port: Port | None = None
    """A worker's port for metrics, probes and demand. With `--processes`, the first of as many."""
    metrics_host: Name = "127.0.0.1"
    """The address on which `metrics_port` listens."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """The form of log lines, `json` or `text`. `auto` is text on a terminal and JSON elsewhere."""
    show_exception_text: bool = False
    """Put the text of a task's exception into logs, events, spans and `forebay dead`. It may quote a prompt."""

    @property
    def shared_redis_url(self) -> str:
        return self.redis_url or LOCAL_REDIS

    @property
    def usable_memory(self) -> int:
        """The bytes of memory that a process plans with: the setting, or its container's limit, or a modest guess."""
        return self.memory_bytes or memory_limit() or _ASSUMED_MEMORY

    @property
    def held_bytes(self) -> int:
        """The size of the jobs or bodies that a process may hold at once. Each is in memory several times over."""
        return self.usable_memory // 12

    @property
    def model_lanes(self) -> dict[str, str]:
        """The default lane by requested model, with "" for a request that names none."""
        lanes: dict[str, str] = {name: entry.lane for name, entry in self.models.items() if entry.lane}
        return lanes | ({"": lanes[self.model]} if self.model in lanes else {})

    def target_of(self, model: str) -> str:
        """Return the name that the servers know, which differs if `model` is an alias."""
        return (model in self.models and self.models[model].target) or model

    def cost_of(self, model: str, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> float | None:
        """Return the cost of the tokens by the price of the model or of an alias, or None if some have no price."""
        charged = input_tokens - cached_tokens * (1 - self.scheduling.cached_token_share)
        for entry in (self.models.get(model), *(entry for entry in self.models.values() if entry.target == model)):
            if entry and (entry.input_price, entry.output_price) != (None, None):
                parts = (charged, entry.input_price), (output_tokens, entry.output_price)
                is_known = not any(tokens and price is None for tokens, price in parts)
                return sum(tokens * (price or 0) for tokens, price in parts) / 10**6 if is_known else None
        return None

    def total_cost(self, usage: Iterable[Any]) -> float | None:
        """Return the cost of some counts of a model's tokens. With no counts it is 0, if anything has a price."""
        costs = [self.cost_of(each.model, each.input_tokens, each.output_tokens, each.cached_tokens) for each in usage]
        has_prices = any(self.cost_of(model, 0, 0) is not None for model in self.models)
        return None if None in costs or not (costs or has_prices) else round(sum(filter(None, costs)), 9)

    def limits_of(self, tenant: str, stored: Mapping[str, Any]) -> TenantLimits:
        """Return a tenant's limits. `stored` is what `forebay tenant` has set, which wins over the settings."""
        own = self.tenants.get(tenant)
        return TenantLimits.model_construct(
            **{name: stored.get(name, getattr(own, name, None)) for name in TenantLimits.model_fields}
        )

    def with_secrets(self) -> dict[str, Any]:
        """Return the settings as JSON values with their secrets, to hand to another process."""
        return self.model_dump(mode="json", context=WITH_SECRETS)

    def require_servers(self) -> None:
        if not self.servers:
            raise ConfigurationError("No inference server is set. Pass --server URL or set FOREBAY_SERVERS.")
