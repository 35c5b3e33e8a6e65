"""The check that comes before anything is loaded."""

import importlib
import logging
import os
import sys
from contextlib import suppress
from typing import Any

logger = logging.getLogger("inference_server")

REFUSAL = "GPU not available, refusing to start"
_AGAIN = "INFERENCE_SERVER_RESTARTED"


class NoGpu(Exception):
    pass


def use_cuda_compatibility() -> None:
    """Start this program again with the libraries that vLLM picks for an older driver, if it is asked to pick them."""
    if (
        os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() not in ("1", "true")
        or _AGAIN in os.environ
    ):
        return
    environment = {**os.environ, _AGAIN: "1"}
    # The import puts them on LD_LIBRARY_PATH, which the linker reads only when a process starts.
    with suppress(ImportError, OSError):
        importlib.import_module("vllm")
    if libraries := os.environ.get("LD_LIBRARY_PATH"):
        os.execve(sys.executable, sys.orig_argv, environment | {"LD_LIBRARY_PATH": libraries})


def check_gpus(needed: int, *, watch_all: bool = False) -> list[str]:
    """Log the GPUs, and return the ids of those for /health to watch. Raises NoGpu."""
    try:
        import torch
    except (ImportError, OSError) as error:
        raise NoGpu(f"{REFUSAL}: PyTorch cannot be imported ({error})") from None
    if not torch.cuda.is_available():
        raise NoGpu("\n  - ".join([f"{REFUSAL}. Likely causes:", *_causes(torch)]))
    found = torch.cuda.device_count()
    if found < needed:
        raise NoGpu(
            f"{REFUSAL}: the parallel sizes need {needed} GPUs here, and this container sees {found}. "
            "Give it more, or lower --tensor-parallel-size."
        )
    try:
        devices = [torch.cuda.get_device_properties(index) for index in range(found if watch_all else needed)]
    except RuntimeError as error:
        raise NoGpu(f"{REFUSAL}: the driver lists a GPU that does not answer ({error})") from None
    for index, device in enumerate(devices):
        logger.info("GPU %d: %s, %.1f GiB", index, device.name, device.total_memory / 2**30)
    # AMD's GPUs answer to torch.cuda too, but not to NVIDIA's management library.
    return [] if torch.version.hip else [str(device.uuid) for device in devices]


def _causes(torch: Any) -> list[str]:
    causes = []
    if not (torch.version.cuda or torch.version.hip):
        causes.append(f"PyTorch {torch.__version__} is a build for the CPU alone")
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        causes.append(f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}, which may hide every GPU")
    return [
        *causes,
        "the container was given no GPU: `--gpus all` in Docker, or an `nvidia.com/gpu` limit in Kubernetes",
        "the host lacks the NVIDIA Container Toolkit, or the cluster its device plugin",
        "the host's driver is missing or too old: CUDA 13 needs 580 or later, and `nvidia-smi` there shows it. "
        "On a data centre GPU, VLLM_ENABLE_CUDA_COMPATIBILITY=1 may make an older one do",
    ]
