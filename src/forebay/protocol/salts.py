"""The values by which the gateway keeps one tenant out of another's caches at a server."""

import hashlib
import json
from typing import Any

from forebay.protocol.requests import Body

SALT = "cache_salt"
_MARK = "forebay-"


def scoped_to_tenant(tenant: str, value: Any = None) -> str:
    """Return what stands for a tenant's own salt or id. No value of another tenant's gives the same."""
    return _MARK + hashlib.sha256(json.dumps([tenant, value]).encode()).hexdigest()[:32]


def has_tenants_salt(body: Body) -> bool:
    return isinstance(salt := body.get(SALT), str) and salt.startswith(_MARK)
