"""Makes a job's id from its `key`, and a digest that shows when the same key comes with other arguments."""

import hashlib
import json
import uuid
from numbers import Integral
from typing import Any

from kombu.exceptions import EncodeError
from kombu.utils import json as celery_json

from forebay.errors import InvalidJob, KeyConflict
from forebay.queue.records import DEFAULT_TENANT, LONGEST_NAME, check_name

DIGEST_HEADER = "key_digest"

# Stored job ids depend on this.
_NAMESPACE = uuid.UUID("6f1d3a0e-52c7-4b0b-9a55-0d6b7c1f8e24")


def checked_key(key: Any) -> str:
    """Return a key as text. An integer is the same key as its digits, since an id may come either way."""
    if isinstance(key, Integral) and not isinstance(key, bool) and abs(int(key)) < 10**LONGEST_NAME:
        key = str(int(key))
    if not isinstance(key, str):
        raise InvalidJob(f"A job's key is text or an integer of up to {LONGEST_NAME} characters")
    return check_name("key", key)


def id_for(key: str | int, headers: dict[str, Any]) -> str:
    tenant = check_name("tenant", headers.get("tenant", DEFAULT_TENANT))
    return str(uuid.uuid5(_NAMESPACE, json.dumps([tenant, checked_key(key)])))


def digest_of(task: str, args: Any, kwargs: Any, *, sort_keys: bool = True) -> str:
    try:
        content = celery_json.dumps([task, args or [], kwargs or {}], sort_keys=sort_keys)
    except (TypeError, ValueError) as error:
        raise EncodeError(error) from None
    return hashlib.sha256(content.encode()).hexdigest()


def conflict_of(job_id: str) -> KeyConflict:
    return KeyConflict(f"This key already belongs to job {job_id}, which has other arguments")
