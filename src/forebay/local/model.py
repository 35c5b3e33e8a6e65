"""A small real model on the CPU, served in a process of its own, for a first run without a GPU."""

import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from forebay.errors import ServerUnreachable
from forebay.local.process import Child, child, free_port
from forebay.system.extras import require_extra

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONCURRENCY = 2
"""It answers one request at a time, so more would only wait there and run into the timeout."""


@asynccontextmanager
async def local_model(model: str) -> AsyncIterator[tuple[str, Child]]:
    """Yields the server's URL."""
    require_extra("local-model", ("transformers", "torch", "uvicorn"), "--local-model needs transformers and torch.")
    logger.warning("Starting %s on the CPU. The first start downloads it.", model)
    port = free_port()
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32", "--", model]
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    async with child(command, ready_mark="Uvicorn running on", environment=environment) as server:
        if not await server.until_ready():
            raise ServerUnreachable(f"The local model did not start:\n{server.last_words}")
        yield f"http://127.0.0.1:{port}", server
