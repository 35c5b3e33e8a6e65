"""The check that comes before anything is loaded."""

import logging
import os
from typing import Any

logger = logging.getLogger("inference_server")

REFUSAL = "GPU not available, refusing to start"


class NoGpu(Exception):
    pass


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
        "the host's driver is missing or too old for this CUDA: try `nvidia-smi` there",
    ]
