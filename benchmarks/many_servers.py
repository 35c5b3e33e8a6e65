"""Runs simulated servers on one event loop, until it is killed. Arguments: their options as JSON, and their ports."""

import asyncio
import json
import sys

import uvloop

from forebay.simulator.options import Options
from forebay.simulator.server import SimulatorServer


async def serve(options: Options, ports: list[int]) -> None:
    servers = [SimulatorServer(options, "127.0.0.1", port) for port in ports]
    for server in servers:
        await server.configure(fault="none")
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(serve(Options(**json.loads(sys.argv[1])), list(map(int, sys.argv[2:]))))
