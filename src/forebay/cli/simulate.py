"""`forebay simulate` serves a stand-in for vLLM."""

from typing import TYPE_CHECKING, Annotated

import typer

from forebay.errors import ConfigurationError

if TYPE_CHECKING:
    from forebay.simulator.server import SimulatorServer


def simulate(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    model: Annotated[str, typer.Option(help="The name that it serves.")] = "simulator",
    kind: Annotated[str, typer.Option(help="Its routes: generate, embed, transcribe, or both for all.")] = "both",
    profile: Annotated[
        str, typer.Option(help="quick, or cpu or gpu-like, in which requests share steps and a cache as in vLLM.")
    ] = "quick",
    slots: Annotated[int | None, typer.Option(help="Requests that run at once, by default 256. Others queue.")] = None,
    memory_tokens: Annotated[int | None, typer.Option(help="The tokens that fit its memory at once.")] = None,
    max_waiting: Annotated[int | None, typer.Option(help="Requests that may queue; any more draw a 429.")] = None,
    no_metrics: Annotated[bool, typer.Option("--no-metrics", help="Serve no /metrics.")] = False,
    first_token_seconds: Annotated[float | None, typer.Option(help="Time before the first token; 0.02.")] = None,
    token_seconds: Annotated[float | None, typer.Option(help="Time for each token; 0.002.")] = None,
    prefill_token_seconds: Annotated[
        float | None, typer.Option(help="Time for each prompt token that is not cached.")
    ] = None,
    cache_tokens: Annotated[int, typer.Option(help="The size of the quick profile's prefix cache.")] = 0,
    max_model_len: Annotated[int | None, typer.Option(help="The length of its context; 32768.")] = None,
    output_tokens: Annotated[int, typer.Option(help="Tokens in an answer that max_tokens does not cut.")] = 16,
    poison: Annotated[str | None, typer.Option(help="A prompt that holds this text always draws a 500.")] = None,
) -> None:
    """Serve a stand-in for vLLM. It is no model: its answers only echo the prompt.

    The defaults of the timing flags are those of the profile quick. A flag wins over the profile.

    POST JSON to /simulator to change an option or switch a fault while it runs, as in {"fault": "hang"}. The faults
    are closed, hang, error, dead, overloaded, rate_limited, refuse, lie, asleep and none. With "seconds" the change
    is undone after that.
    """
    import uvloop
    from pydantic import ValidationError

    from forebay.simulator.options import PROFILES, Options
    from forebay.simulator.server import SimulatorServer

    if profile not in PROFILES:
        raise ConfigurationError(f"Bad flag --profile: it is one of {', '.join(PROFILES)}")
    given = {
        "model": model,
        "kind": kind,
        "slots": slots,
        "memory_tokens": memory_tokens,
        "max_waiting": max_waiting,
        "metrics": not no_metrics,
        "first_token_seconds": first_token_seconds,
        "token_seconds": token_seconds,
        "prefill_token_seconds": prefill_token_seconds,
        "cache_tokens": cache_tokens,
        "max_model_len": max_model_len,
        "output_tokens": output_tokens,
        "poison": poison,
    }
    try:
        changes = {name: value for name, value in given.items() if value is not None}
        options = Options.model_validate(PROFILES[profile] | changes)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigurationError(f"Bad flag --{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}") from None

    async def start() -> None:
        await _serve(SimulatorServer(options, host, port))

    uvloop.run(start())


async def _serve(server: "SimulatorServer") -> None:
    import asyncio
    import signal

    from forebay.system.limits import raise_open_file_limit

    raise_open_file_limit()
    is_stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, is_stopping.set)
    try:
        await server.configure()
    except OSError as error:
        raise ConfigurationError(f"Cannot listen on {server.host}:{server.port}: {error.strerror}") from None
    print(f"Simulating vLLM, with no real model, at http://{server.host}:{server.port}", flush=True)
    await is_stopping.wait()
    await server.stop()
