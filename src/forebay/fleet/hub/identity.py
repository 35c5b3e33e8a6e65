"""Who asked for an endpoint. The API server tells the operator's webhook, which stamps it on the object.

The stamp is signed, since without the webhook anyone could write the annotation.
"""

import hmac
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from forebay.fleet.hub.keys import Keys
from forebay.fleet.hub.ledger import Requester
from forebay.fleet.resources.endpoint import InferenceEndpoint

REQUESTER = "forebay.dev/requester"
SIGNATURE = "forebay.dev/requester-signature"


def stamp(keys: Keys, user: Mapping[str, Any], old: Mapping[str, Any] | None, new: Mapping[str, Any]) -> dict[str, Any]:
    """Return the annotations that a write must end with. One that leaves the spec alone keeps the old requester."""
    if old and old["spec"] == new.get("spec"):
        return {name: old["metadata"].get("annotations", {}).get(name) for name in (REQUESTER, SIGNATURE)}
    text = Requester(username=user.get("username", ""), groups=user.get("groups", ())).model_dump_json()
    return {REQUESTER: text, SIGNATURE: keys.derive("requester", new["metadata"]["namespace"], text)}


def requester_of(endpoint: InferenceEndpoint, keys: Keys | None) -> Requester | None:
    """Return who last changed the endpoint. A dry run has no keys, and takes the stamp on trust."""
    text, signature = (endpoint.metadata.annotations.get(name, "") for name in (REQUESTER, SIGNATURE))
    expected = keys.derive("requester", endpoint.metadata.namespace, text) if keys else signature
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        return None
    try:
        return Requester.model_validate_json(text)
    except ValidationError:
        return None
