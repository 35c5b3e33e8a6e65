"""The keys that `forebay tenant` makes. Redis has only their digests."""

import hashlib
import secrets
from datetime import UTC, datetime

from pydantic import BaseModel

from forebay.queue.connection import Redis

_API_KEYS = "forebay:v1:api_keys"
_ID_LENGTH = 11


class ApiKey(BaseModel):
    id: str
    """The start of the key, by which its holder can tell which it is."""
    tenant: str
    created: datetime
    revoked: datetime | None = None


def key_digest(key: str) -> str:
    """A made key is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def make_key(client: Redis, tenant: str) -> tuple[str, ApiKey]:
    key = f"fb-{secrets.token_hex(4)}{secrets.token_urlsafe(32)}"
    made = ApiKey(id=key[:_ID_LENGTH], tenant=tenant, created=_now(client))
    client.durably("HSET", _API_KEYS, key_digest(key), made.model_dump_json(exclude_none=True))
    return key, made


def list_keys(client: Redis) -> list[ApiKey]:
    return sorted(_by_digest(client).values(), key=lambda key: (key.tenant, key.created))


def revoke_key(client: Redis, key_or_id: str) -> ApiKey | None:
    for digest, key in _by_digest(client).items():
        if key.id == key_or_id or digest == key_digest(key_or_id):
            key.revoked = key.revoked or _now(client)
            client.durably("HSET", _API_KEYS, digest, key.model_dump_json())
            return key
    return None


def _by_digest(client: Redis) -> dict[str, ApiKey]:
    return {digest.decode(): ApiKey.model_validate_json(facts) for digest, facts in client.hscan_iter(_API_KEYS)}


def _now(client: Redis) -> datetime:
    return datetime.fromtimestamp(client.time()[0], UTC)
