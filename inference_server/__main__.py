"""python -m inference_server MODEL [vLLM flags]"""

import logging
import os
import shutil
import sys
from pathlib import Path

from inference_server.command import UsageError, plan
from inference_server.gpu_check import NoGpu, check_gpus, use_cuda_compatibility
from inference_server.gpu_memory import GPUS_VARIABLE

logger = logging.getLogger("inference_server")


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(f"{__doc__}\n\nChecks the GPUs, then runs `vllm serve`. `vllm serve --help` lists the flags.")
        return
    use_cuda_compatibility()
    try:
        launch = plan(sys.argv[1:], os.environ)
        gpu_ids = check_gpus(launch.gpus, watch_all=launch.picks_devices)
    except UsageError as error:
        logger.error("%s", error)
        sys.exit(2)
    except NoGpu as error:
        logger.error("%s", error)
        sys.exit(1)
    program = shutil.which("vllm", path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]))
    if program is None:
        logger.error("vLLM is not installed: there is no `vllm` on PATH")
        sys.exit(2)
    # vLLM imports the middleware by name, from whatever folder it is in.
    home = str(Path(__file__).resolve().parents[1])
    import_path = os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **launch.variables, GPUS_VARIABLE: ",".join(gpu_ids), "PYTHONPATH": import_path}
    # vLLM takes this process's place, so SIGTERM reaches it directly and the check leaves no CUDA context behind.
    os.execve(program, ["vllm", "serve", *launch.arguments], environment)


if __name__ == "__main__":
    main()
