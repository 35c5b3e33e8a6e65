"""Finds the tenant that an API key belongs to, and enforces its budget, rates, lanes and models."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from forebay.errors import ConfigurationError
from forebay.gateway.errors import ApiError, invalid_value
from forebay.gateway.isolation import TrustLevel, isolated
from forebay.protocol.routes import Route
from forebay.queue.admin.tenants import key_digest
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis
from forebay.queue.records import DEFAULT_TENANT, decode_name, encode_name
from forebay.queue.scripts import ScriptCall
from forebay.settings import LANES, Settings, TenantLimits

BUDGET_WARNING_SHARE = 0.8


@dataclass
class Principal:
    tenant: str
    limits: TenantLimits
    spent_tokens: int
    """The tokens that the tenant has used in this month."""
    sender: TrustLevel
    headers: dict[str, str] = field(default_factory=dict)
    """Headers to add to the reply."""
    charge: dict[str, Any] | None = None
    """The call that has counted this request's tokens against the tenant's rate."""
    is_paused: bool = False
    paused_at: datetime | None = None

    @property
    def scope(self) -> str | None:
        """The tenant whose batches the caller may see and control, or None for all."""
        return None if self.is_operator else self.tenant

    @property
    def is_operator(self) -> bool:
        return self.sender is not TrustLevel.TENANT

    def may_read(self, tenant: str | None) -> bool:
        """Return whether the caller may see that tenant's prompts and answers. The operator may see only its own."""
        return tenant == self.tenant

    @property
    def is_keyless(self) -> bool:
        return self.sender is TrustLevel.KEYLESS

    @property
    def budget_warning(self) -> str | None:
        budget = self.limits.token_budget
        if budget is None or self.spent_tokens < BUDGET_WARNING_SHARE * budget:
            return None
        return f"{self.spent_tokens:,} of this month's {budget:,} tokens are used"

    @property
    def is_over_budget(self) -> bool:
        return self.limits.token_budget is not None and self.spent_tokens >= self.limits.token_budget

    def check_budget(self) -> None:
        if self.is_over_budget:
            raise ApiError(429, "insufficient_quota", f"The token budget is spent: {self.budget_warning}")

    def check_not_paused(self) -> None:
        if self.is_paused:
            message = "The operator has paused this tenant. Jobs and batches are kept until it goes on."
            raise ApiError(429, "tenant_paused", message)

    def lane(self, asked: str | None, usual: str, highest: str) -> str:
        """Return the lane for a request, or refuse the one asked for. `highest` holds unless the tenant has its own
        limit."""
        allowed = LANES[LANES.index(self.limits.max_lane or highest) :]
        if asked is None:
            return usual if usual in allowed else allowed[0]
        if asked not in LANES:
            raise invalid_value("lane", f"Unknown lane {asked[:100]!r}. The lanes are {', '.join(LANES)}.")
        if asked not in allowed:
            raise ApiError(403, "lane_not_allowed", f"The highest lane for this key is {allowed[0]}", param="lane")
        return asked

    @property
    def batch_lanes(self) -> list[str]:
        """The lanes that its batches may have. Its rates hold in the highest two, and do not count rows."""
        highest = "critical" if self.is_operator else self.limits.max_lane or "batch"
        lanes: list[str] = list(LANES[LANES.index(highest) :])
        return lanes[-2:] if self.limits.tokens_per_minute and not self.is_operator else lanes

    def check_batch_lane(self, lane: str) -> None:
        if lane not in self.batch_lanes:
            message = f"The highest lane for this key's batches is {self.batch_lanes[0]}"
            raise ApiError(403, "lane_not_allowed", message, param="lane")

    def may_use(self, model: str) -> bool:
        return self.limits.models is None or model in self.limits.models

    def allowed_body(self, route: Route, body: dict[str, Any], settings: Settings) -> dict[str, Any]:
        """Return a checked body as this caller may send it to a server, or raise an ApiError."""
        return isolated(route, self.with_model(body), self.tenant, self.sender, settings)

    def with_model(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the body if the tenant may use its model, and else raise. A tenant's only model is its default."""
        models, named = self.limits.models, body.get("model")
        if models is None or named in models:
            return body
        if named in (None, "") and len(models) == 1:
            return body | {"model": models[0]}
        allowed = f"The models for this key are: {', '.join(models)}"
        if named in (None, ""):
            raise invalid_value("model", f"The request names no model. {allowed}")
        raise ApiError(404, "model_not_found", f"No such model: {str(named)[:100]!r}. {allowed}", param="model")


class Authenticator:
    def __init__(self, settings: Settings, client: AsyncRedis, *, is_on_loopback: bool) -> None:
        self._settings = settings
        self._client = client
        self._tenants = configured_keys(settings)
        self._may_be_keyless = is_on_loopback and not self._tenants

    async def with_key(self, key: str) -> Principal:
        # Looked up by digest, so the time taken says nothing of how much of a key is right.
        digest = key_digest(key)
        configured = self._tenants.get(digest)
        fields = {
            "tenant": digest in self._tenants and encode_name(configured or DEFAULT_TENANT),
            "digest": digest,
            "keyless_tenant": self._may_be_keyless and DEFAULT_TENANT,
        }
        name, has_made_keys, terms, spent = await ScriptCall("authenticate", fields, list).send(self._client)
        if name is None:
            reason = (
                "The API key is wrong or revoked"
                if key
                else "Send an API key, as Authorization: Bearer KEY or in x-api-key"
            )
            raise ApiError(401, "invalid_api_key", reason)
        tenant, sender = decode_name(name), TrustLevel.TENANT
        if self._may_be_keyless and not has_made_keys:
            sender = TrustLevel.KEYLESS
        elif digest in self._tenants and configured is None:
            sender = TrustLevel.OPERATOR
        terms = json.loads(terms)
        principal = Principal(tenant, self._settings.limits_of(tenant, terms), spent, sender)
        principal.is_paused = "is_paused" in terms
        principal.paused_at = datetime.fromtimestamp(terms["paused_at"], UTC) if "paused_at" in terms else None
        if principal.budget_warning:
            principal.headers["x-forebay-warning"] = principal.budget_warning
        return principal

    async def admit(self, principal: Principal, lane: str, prompt_tokens: int) -> None:
        """Count one request against the tenant's budget and rates, or refuse it."""
        principal.check_budget()
        most = {
            "requests": principal.limits.requests_per_minute or 0,
            "tokens": principal.limits.tokens_per_minute or 0,
        }
        if not any(most.values()):
            return
        tokens = max(prompt_tokens, 1) if lane in ("critical", "default") else 0
        fields = {"tenant": encode_name(principal.tenant), "most": most, "tokens": tokens}
        used_up, wait_ms, *left = await ScriptCall("rate_limit", fields, list).send(self._client)
        for (kind, limit), remaining in zip(most.items(), left, strict=True):
            if limit:
                principal.headers[f"x-ratelimit-limit-{kind}"] = str(limit)
                principal.headers[f"x-ratelimit-remaining-{kind}"] = str(remaining)
        if kind := used_up.decode():
            message = f"The limit of {most[kind]:,} {kind} a minute is reached"
            raise ApiError(429, "rate_limit_exceeded", message, retry_after=wait_ms / 1000)
        principal.charge = fields if tokens and most["tokens"] else None

    async def refund(self, principal: Principal) -> None:
        """Return a refused request's tokens to the rate, or waiting for a GPU to start would use them all up."""
        if principal.charge:
            with suppress(*REDIS_ERRORS):
                await ScriptCall("rate_limit", principal.charge | {"is_refund": True}, list).send(self._client)


def configured_keys(settings: Settings) -> dict[str, str | None]:
    """Return the tenant for the digest of each key in the settings, with None for the operator's."""
    keys = {None: settings.gateway.operator_key} | {name: own.api_key for name, own in settings.tenants.items()}
    tenants: dict[str, str | None] = {}
    for name, key in keys.items():
        if key and tenants.setdefault(key_digest(key.get_secret_value()), name) != name:
            raise ConfigurationError(f"Bad setting tenants.{name}.api_key: another tenant or the operator has it too")
    return tenants
