"""Stand-ins for what only a machine with a GPU has. They show our logic, and nothing about the real driver."""

TORCH = """
import os, types

gpus = int(os.environ["STAND_IN_GPUS"])
__version__ = "2.0"
version = types.SimpleNamespace(cuda="13.0", hip=None)
cuda = types.SimpleNamespace(
    is_available=lambda: gpus > 0,
    device_count=lambda: gpus,
    get_device_properties=lambda n: types.SimpleNamespace(name="Stand-in", total_memory=24 * 2**30, uuid=f"id{n}"),
)
"""
NVML = """
import pathlib, time, types

class NVMLError(Exception): pass
class NVMLError_NotFound(NVMLError): pass
class NVMLError_NotSupported(NVMLError): pass
class NVMLError_NoPermission(NVMLError): pass

def nvmlInit(): pass

def nvmlDeviceGetHandleByUUID(uuid):
    if uuid not in ("GPU-a", "MIG-b"):
        raise NVMLError_NotFound(uuid)
    return uuid

def nvmlDeviceGetMemoryInfo(handle):
    state = pathlib.Path(__file__).with_name("gpu-state")
    while state.read_text() == "wedged":
        time.sleep(0.05)
    if state.read_text() == "lost":
        raise NVMLError("GPU is lost")
    return types.SimpleNamespace(used=int(9.25 * 2**30), total=16 * 2**30)
"""


def stand_in_gpus(folder):
    """A GPU and a slice of one. Write "lost" or "wedged" to the file that is returned, to break them."""
    (folder / "pynvml.py").write_text(NVML)
    state = folder / "gpu-state"
    state.write_text("well")
    return state, {"INFERENCE_SERVER_GPUS": "a,b"}
