"""Packs a model into one value of a ConfigMap or a Secret, which hold 1 MiB at most."""

import base64
import gzip
import json
from typing import TypeVar

from forebay.errors import ConfigurationError
from forebay.fleet.resources.base import ApiModel

FORMAT = 1

M = TypeVar("M", bound=ApiModel)


def pack(model: ApiModel) -> str:
    text = json.dumps({"format": FORMAT} | model.wire(), separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def unpack(kind: type[M], packed: str, where: str) -> M:
    try:
        fields = json.loads(gzip.decompress(base64.b64decode(packed)))
        if fields["format"] > FORMAT:
            raise ConfigurationError(f"{where} was written by a later release of Forebay. Upgrade this one.")
        return kind.model_validate(fields)
    except (ValueError, OSError, EOFError, LookupError, TypeError):
        raise ConfigurationError(f"{where} is damaged") from None
