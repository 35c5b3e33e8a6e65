"""Every setting, with its default and its limits."""

import base64
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SecretStr,
)

from forebay.errors import ConfigurationError
from forebay.redis_url import parse_redis_url

DNS_PREFIX = "dns+"
LOCAL_REDIS = "redis://localhost:6379/0"
SIZERS = ("tokens", "bytes", "requests")
_WITH_SECRETS = "with secrets"
_SHORTEST_KEY = 8

Lane = Literal["critical", "default", "batch", "sheddable"]
LANES: tuple[Lane, ...] = get_args(Lane)


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _server_entries(value: Any) -> Any:
    """URLs and tables, in a list or in a variable's text: JSON, or URLs with commas between them."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("it starts like JSON, and is not valid JSON") from None
    value = [value] if isinstance(value, dict) else _split_commas(value)
    if isinstance(value, list | tuple):
        return [{"url": entry} if isinstance(entry, str) else entry for entry in value]
    return value


def _has_host(url: str, *schemes: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _server_url(url: str) -> str:
    url = url.strip()
    if (
        not _has_host(url, "http", "https", f"{DNS_PREFIX}http")
        or not url.isprintable()
        or any(mark in url for mark in " ?#")
    ):
        raise ValueError("expected a URL such as http://gpu-1:8000 or dns+http://vllm:8000")
    if urlsplit(url).username is not None:
        raise ValueError("a server's URL appears in logs, so its key belongs in server_api_key")
    # OpenAI's SDK wants the /v1, so people paste it.
    return url.rstrip("/").removesuffix("/v1")


def _redis_url(url: str) -> str:
    parse_redis_url(url)
    return url


def _sizer(name: str) -> str:
    if name not in SIZERS and not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        raise ValueError(f"expected {', '.join(SIZERS)}, or a function of yours as MODULE:FUNCTION")
    return name


def _header_safe(key: SecretStr) -> SecretStr:
    # A key read from a mounted secret often ends in a newline.
    text = key.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a key has to be printable ASCII")
    return SecretStr(text)


def _hard_to_guess(key: SecretStr) -> SecretStr:
    if len(key.get_secret_value()) < _SHORTEST_KEY:
        raise ValueError(f"a key has at least {_SHORTEST_KEY} characters")
    return key


def _webhook_secret(secret: SecretStr) -> SecretStr:
    try:
        signing_key(secret)
    except ValueError:
        raise ValueError("a secret that starts with whsec_ goes on in base64") from None
    return secret


def signing_key(secret: SecretStr) -> bytes:
    """As OpenAI's SDK reads a webhook's secret."""
    text = secret.get_secret_value()
    return base64.b64decode(text[6:], validate=True) if text.startswith("whsec_") else text.encode()


def _host_and_port(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d{1,5})?", text.lower()):
        raise ValueError("expected HOST or HOST:PORT, such as hooks.example.com")
    return text.lower()


Seconds = Annotated[float, Field(ge=0, le=10**7, allow_inf_nan=False)]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]
Count = Annotated[int, Field(ge=1, le=10**6)]
Amount = Annotated[int, Field(ge=1, le=10**13)]
Share = Annotated[float, Field(ge=0, le=0.25)]
Cost = Annotated[float, Field(ge=0, le=1000)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Weight = Annotated[float, Field(ge=0.001, le=1000)]
Key = Annotated[
    SecretStr,
    AfterValidator(_header_safe),
    PlainSerializer(lambda key, info: key.get_secret_value() if info.context == _WITH_SECRETS else str(key)),
]
CallersKey = Annotated[Key, AfterValidator(_hard_to_guess)]
WebhookSecret = Annotated[CallersKey, AfterValidator(_webhook_secret)]
Price = Annotated[float, Field(ge=0, le=10**6)]
Port = Annotated[int, Field(ge=1, le=65535)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_split_commas), Field(min_length=1)]
Strategy = Literal["least_loaded", "round_robin", "weighted", "prefix_affinity"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ServerSettings(Section):
    url: Annotated[str, AfterValidator(_server_url)]
    weight: Weight = 1
    """Its share of the requests. With `dns+`, that of each address."""
    api_key: Key | None = None
    """In place of `server_api_key`. Empty sends none."""


class RoutingSettings(Section):
    strategy: Strategy = "least_loaded"
    load_factor: Annotated[float, Field(ge=1, le=100)] = 1.25
    """How far over its share prefix affinity may load a server. Higher hits the cache more, and queues more."""


class HttpSettings(Section):
    connect_seconds: PositiveSeconds = 3
    read_seconds: PositiveSeconds | None = None
    """The longest silence. A server is silent while a request queues, and to the end unless it streams."""
    keepalive_seconds: Seconds = 2
    """vLLM closes an idle connection after 5 s, and reusing one at that moment fails the request."""
    ca_file: Path | None = None
    """The authorities to trust, in place of the public ones."""
    cert_file: Path | None = None
    key_file: Path | None = None
    verify: bool = True


class LimitSettings(Section):
    """For a client that is used alone. A worker's requests wait in Redis."""

    requests_per_second: Annotated[float, Field(ge=0.001, le=10**6)] | None = None
    burst: Count = 1
    """Requests that may go at once after a quiet time."""
    max_connections: Count | None = None
    """At each server. An open request has a connection to itself."""
    max_waiting: Annotated[int, Field(ge=0, le=10**7)] = 10_000
    wait_seconds: PositiveSeconds | None = None


class RecordSettings(Section):
    path: Path | None = None
    bodies: bool = False
    """Also record requests and replies, with what looks like personal data removed."""


class RetrySettings(Section):
    waits: Annotated[tuple[Seconds, ...], BeforeValidator(_split_commas)] = (4, 16, 64)
    """Seconds before each retry, jittered by up to 25% either way. The length is the number of retries."""


class BreakerSettings(Section):
    failures: Count = 5
    """Failures in a row that open a server's breaker. Only those that a canary confirms are counted."""
    reset_seconds: PositiveSeconds = 60
    """Rest before a probe. Shorter resumes work sooner after an outage, and knocks more often during one."""
    successes: Count = 2
    """Probes in a row that must succeed to close the breaker."""


class AdmissionSettings(Section):
    max_requests: Count | None = None
    """Hard cap on the requests in flight at each server, over all workers and lanes."""
    max_size: Amount | None = None
    """The same for their size, in the sizer's units. Critical jobs may pass it, and a larger job runs alone."""
    find_limit: bool = True
    """Find what each server runs at once, and hold the rest back. Off, only the two caps and concurrency limit it."""
    headroom: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """Requests at each server that only critical jobs may use. More absorbs their bursts, and idles that many slots."""


class ShareSettings(Section):
    """What each lower lane gets while higher ones could take it all. 0 lets it wait for ever."""

    default: Share = 0.05
    batch: Share = 0.02
    sheddable: Share = 0.01


class SchedulingSettings(Section):
    sizer: Annotated[str, AfterValidator(_sizer)] = "tokens"
    """`tokens`, `bytes`, `requests`, or `MODULE:FUNCTION`, which is given a request's body and returns a number."""
    image_tokens: Count = 1000
    """The first estimate for an image, a sound or a video."""
    prompt_token_cost: Cost = 1
    output_token_cost: Cost = 1
    shares: ShareSettings = ShareSettings()


class CapacitySettings(Section):
    """For the jobs that have no outcome yet. A flow is one tenant in one lane."""

    jobs: Amount | None = None
    bytes: Amount | None = None
    flow_jobs: Amount | None = None
    flow_bytes: Amount | None = None


class DeadLetterSettings(Section):
    """The oldest letters go first. A letter holds its prompt, so these also say how long that stays in Redis."""

    keep_seconds: PositiveSeconds = 7 * 86_400
    max_jobs: Annotated[int, Field(ge=0, le=10**6)] = 10_000
    """0 keeps none."""
    max_bytes: Annotated[int, Field(ge=2**16, le=2**40)] = 256 * 2**20
    """A message of over half of this is recorded without its text, and cannot be retried."""


class DocumentSettings(Section):
    volume: Annotated[str, Field(min_length=1)] | None = None
    """Where this process sees a folder that commands and workers share. Files in it are not copied through Redis."""
    decoders: Annotated[int, Field(ge=1, le=1024)] | None = None
    """A worker's processes for decoding pages. Unset, one for each core, up to 8."""


class GatewaySettings(Section):
    files_url: Annotated[str, Field(min_length=1)] | None = Field(default=None, repr=False)
    """A folder or an fsspec URL that all replicas share. Unset, `forebay/files` in the user's data folder."""
    keep_seconds: Annotated[int, Field(ge=1, le=10**9)] = 30 * 86_400
    """How long a file is kept, and a batch after its end."""
    operator_key: CallersKey | None = None
    wait_seconds: PositiveSeconds = 10
    """A live request's longest wait for a server. Longer refuses fewer, and keeps callers from trying elsewhere."""
    max_body_bytes: Annotated[int, Field(ge=1024, le=2**27)] = 32 * 2**20
    max_file_bytes: Amount = 5 * 2**30
    max_rows: Annotated[int, Field(ge=1, le=10**8)] = 5_000_000
    max_items: Amount = 100_000
    """Uploads that one tenant may keep, and as many batches. Redis has a record of each, however small."""
    max_batches: Annotated[int, Field(ge=1, le=1000)] = 32
    """Batches that one replica feeds at once. Each keeps up to 4,096 rows in its memory and in Redis."""
    webhook_hosts: Annotated[
        tuple[Annotated[str, AfterValidator(_host_and_port)], ...], BeforeValidator(_split_commas)
    ] = ()
    webhook_secret: WebhookSecret | None = None
    metrics_port: Port | None = None
    """A second port, on `metrics_host`, where the metrics need no key."""


class ModelSettings(Section):
    target: Name | None = None
    """The name that the servers know, when this entry is an alias."""
    lane: Lane | None = None
    """The lane of jobs that ask for this model and name no lane."""
    input_price: Price = 0
    output_price: Price = 0
    """Both are for a million tokens, in any one currency."""


class TenantLimits(Section):
    """What a tenant may do at the gateway. None is no limit."""

    max_lane: Lane | None = None
    """Unset, its live requests may be `critical`, and its jobs `default`."""
    models: Names | None = None
    requests_per_minute: Amount | None = None
    tokens_per_minute: Amount | None = None
    max_stored_bytes: Amount | None = None
    token_budget: Amount | None = None
    """For a calendar month in UTC."""


class TenantSettings(TenantLimits):
    weight: Weight = 1
    """This tenant's share of the tokens in a lane, against the other tenants that have work."""
    api_key: CallersKey | None = None
    webhook_secret: WebhookSecret | None = None
    """In place of the gateway's, with which any tenant that knows it can sign."""


class Settings(Section):
    redis_url: Annotated[str, AfterValidator(_redis_url)] | None = Field(default=None, repr=False)
    """Unset, `forebay run` starts a private Redis, and everything else uses the one on localhost."""
    servers: Annotated[
        tuple[ServerSettings, ...],
        BeforeValidator(_server_entries),
        AfterValidator(lambda servers: tuple({server.url: server for server in servers}.values())),
    ] = ()
    server_api_key: Key | None = None
    model: Name | None = None
    """For requests that name none. Unset, it is the only base model that serves the request's route."""
    models: dict[Name, ModelSettings] = {}
    """Declared models and aliases. Their jobs wait for a server, where those of an unknown model fail."""
    tenants: dict[Name, TenantSettings] = {}
    request_timeout_seconds: PositiveSeconds = 300
    """Limit on one whole request, the wait inside the server included."""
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
    lease_seconds: Annotated[Seconds, Field(ge=0.5)] = 30
    """Silence tolerated from a worker. Shorter recovers sooner but reruns jobs after a long stall."""
    drain_seconds: Seconds = 25
    """Time that running jobs get to finish at shutdown. Keep it below the supervisor's grace period."""
    startup_wait_seconds: Annotated[float, Field(ge=0)] = 0
    """How long a starting worker waits for Redis and a server before it gives up; `inf` waits for ever."""
    probe_on_demand: bool = False
    """Send the servers nothing, not even at the start, unless a job needs one. For servers that scale to zero."""
    metrics_port: Port | None = None
    metrics_host: Name = "127.0.0.1"
    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal and JSON elsewhere."""

    @property
    def shared_redis_url(self) -> str:
        return self.redis_url or LOCAL_REDIS

    @property
    def model_lanes(self) -> dict[str, str]:
        """The default lane by requested model, with "" for a request that names none."""
        lanes: dict[str, str] = {name: entry.lane for name, entry in self.models.items() if entry.lane}
        return lanes | ({"": lanes[self.model]} if self.model in lanes else {})

    def target_of(self, model: str) -> str:
        """The name that the servers know, which differs if `model` is an alias."""
        return (model in self.models and self.models[model].target) or model

    def cost_of(self, model: str, input_tokens: int, output_tokens: int) -> float:
        """`model` is as the servers know it. If it has no price of its own, that of an alias for it counts."""
        entries = [self.models.get(model), *(entry for entry in self.models.values() if entry.target == model)]
        priced = next((entry for entry in entries if entry and (entry.input_price or entry.output_price)), None)
        return (input_tokens * priced.input_price + output_tokens * priced.output_price) / 10**6 if priced else 0.0

    def limits_of(self, tenant: str, stored: Mapping[str, Any]) -> TenantLimits:
        """`stored` is what `forebay tenant` has set, which wins."""
        own = self.tenants.get(tenant)
        return TenantLimits.model_construct(
            **{name: stored.get(name, getattr(own, name, None)) for name in TenantLimits.model_fields}
        )

    def with_secrets(self) -> dict[str, Any]:
        """As JSON values, to hand to another process."""
        return self.model_dump(mode="json", context=_WITH_SECRETS)

    def require_servers(self) -> None:
        if not self.servers:
            raise ConfigurationError("No inference server is set. Pass --server URL or set FOREBAY_SERVERS.")
