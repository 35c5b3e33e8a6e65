"""A real Jupyter kernel, and the cells of the example notebook."""

import json
import os
import sys

from tests.support.processes import ROOT

NOTEBOOK = json.loads((ROOT / "examples" / "pipeline.ipynb").read_text())
CELLS = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


class Kernel:
    def __init__(self, folder, **variables):
        from jupyter_client import KernelManager
        from jupyter_client.kernelspec import KernelSpec

        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "k.json"))
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=command, language="python")
        self.manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder / "ipython")} | variables)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.shown = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def start(self, code):
        self.shown, self._cell = [], self.client.execute(code)

    def until(self, text=None, timeout=60):
        """Read the cell's output until it has the text, or else until the cell ends. Returns all of it so far."""
        while text is None or text not in "".join(self.shown):
            message = self.client.get_iopub_msg(timeout=timeout)
            content = message["content"]
            if content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == self._cell:
                assert text is None, self.shown
                break
            error = f"raised {content['ename']}: {content['evalue']}" if "ename" in content else ""
            self.shown.append(content.get("text", "") + content.get("data", {}).get("text/html", "") + error)
        return "".join(self.shown)

    def run(self, *cells, timeout=60):
        outputs = []
        for code in cells:
            self.start(code)
            outputs.append(self.until(timeout=timeout))
            assert "raised " not in outputs[-1], outputs[-1]
        return "".join(outputs)
