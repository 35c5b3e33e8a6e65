"""Whether a model's weights can fit the memory of the GPUs that an endpoint asks for. A doubt lets it through."""

import re
from typing import NamedTuple

from forebay.fleet.hub.snapshot import Snapshot, devices_in
from forebay.fleet.resources.base import size_in_bytes
from forebay.fleet.resources.endpoint import EndpointSpec
from forebay.fleet.resources.pool import GPUPool
from forebay.humanize import counted

_GIB = 2**30
# The A3B of a mixture of experts counts only those that are active, so no letter may come before the number.
_BILLIONS = re.compile(r"(?<![a-z0-9.])(?:\d+x)?(\d{1,4}(?:[._]\d)?\d?)b(?![a-z0-9])")
_FOUR_BITS = re.compile(r"awq|gptq|gguf|bnb|bitsandbytes|gpt-oss|exl\d|fp4|int[2-6]|w[2-6]a|[1-6]-?bit|q[2-6]_")
_EIGHT_BITS = re.compile(r"fp8|int8|w8a|8-?bit|q8_")
_QUANTIZED = re.compile(r"quant| -q\b")
_CACHE_TYPE = re.compile(r"--kv.cache.dtype[= ]\S+")


class _Weights(NamedTuple):
    size: float
    basis: str


def why_too_large(snapshot: Snapshot, pool: GPUPool, spec: EndpointSpec) -> str | None:
    """Return why the weights cannot fit, with the figures, or None if they may."""
    weights, each, gpus = _weights(spec), _largest_gpu(snapshot, pool), spec.resources.gpu_count
    if not (weights and each) or weights.size <= each * gpus or any("offload" in arg for arg in spec.engine.args):
        return None
    return (
        f"Its weights take {weights.size / _GIB:,.1f} GiB ({weights.basis}), and {counted(gpus, 'GPU')} of "
        f"{each / _GIB:,.1f} GiB in {pool.name} hold {each * gpus / _GIB:,.1f} GiB. Raise gpuCount, or if the weights "
        "are smaller, give their size as model.weightsSize"
    )


def _weights(spec: EndpointSpec) -> _Weights | None:
    model = spec.model
    if model.weights_size:
        return _Weights(size_in_bytes(model.weights_size), "by model.weightsSize")
    # The first, since a later one may count the tokens that it was trained on.
    found = _BILLIONS.search(model.name.rpartition("/")[2].lower())
    billions = float(found[1].replace("_", ".")) if found else 0
    words = _CACHE_TYPE.sub("", " ".join([model.name, model.revision, *spec.engine.args]).lower())
    if model.source != "huggingface" or _FOUR_BITS.search(words):
        # Only on Hugging Face is the name that of the files.
        bits = 4
    else:
        bits = 8 if _EIGHT_BITS.search(words) else 4 if _QUANTIZED.search(words) else 16
    basis = f"{billions:g} billion parameters by its name, at {bits} bits"
    return _Weights(billions * 10**9 * bits / 8, basis) if billions else None


def _largest_gpu(snapshot: Snapshot, pool: GPUPool) -> float:
    """Return the memory in bytes, or 0 if that of some GPU is not known."""
    hardware = pool.spec.hardware
    if hardware.mig_profile:
        return _named_memory(hardware.mig_profile)
    declared = size_in_bytes(hardware.gpu_memory) if hardware.gpu_memory else 0
    sizes = [
        node.gpu_memory_bytes or declared or _named_memory(node.gpu_model)
        for cluster in snapshot.members[pool.name]
        for node, _ in devices_in(pool, cluster)
    ]
    return max(sizes, default=declared) if all(sizes) else 0


def _named_memory(name: str) -> float:
    found = re.search(r"(\d{1,4})gb", name.lower())
    return int(found[1]) * _GIB if found else 0
