"""Reading the GPUs through NVML, which unlike torch takes no GPU memory and notices a GPU that has gone."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

GPUS_VARIABLE = "INFERENCE_SERVER_GPUS"
"""The ids that the launcher found. Unset, as in vLLM's CPU image, no GPU is watched."""

_PATIENCE_SECONDS = 3


class GpuLost(Exception):
    pass


class Memory(NamedTuple):
    used: int
    total: int


class Gpus:
    def __init__(self) -> None:
        self._ids = [gpu_id for gpu_id in os.environ.get(GPUS_VARIABLE, "").split(",") if gpu_id]
        # A wedged driver blocks for good, and must cost one thread and not one for each probe.
        self._thread = ThreadPoolExecutor(1, "nvml")
        self._nvml: Any = None

    async def memory(self) -> list[Memory]:
        """In bytes, for each GPU that can tell. Raises GpuLost."""
        if not self._ids:
            return []
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._thread.submit(self._read)), _PATIENCE_SECONDS)
        except asyncio.TimeoutError:  # noqa: UP041 (vLLM's images can have Python 3.10)
            raise GpuLost("the GPU driver does not answer") from None

    def _read(self) -> list[Memory]:
        nvml = self._nvml or _import_nvml()
        try:
            if self._nvml is None:
                nvml.nvmlInit()
                self._nvml = nvml
            return [memory for gpu_id in self._ids if (memory := self._read_one(gpu_id))]
        except nvml.NVMLError as error:
            raise GpuLost(f"the GPU is lost: {error}") from None

    def _read_one(self, gpu_id: str) -> Memory | None:
        nvml = self._nvml
        try:
            try:
                handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu_id}")
            except nvml.NVMLError_NotFound:
                # torch gives the id without the prefix that tells a GPU from a slice of one.
                handle = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{gpu_id}")
            info = nvml.nvmlDeviceGetMemoryInfo(handle)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
            # Unified memory and some slices are there but do not say.
            return None
        return Memory(info.used, info.total)


def _import_nvml() -> Any:
    try:
        import pynvml
    except ImportError:
        from vllm.third_party import pynvml
    return pynvml
