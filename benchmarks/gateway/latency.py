"""What the gateway adds to a live request at an idle server, beside LiteLLM's proxy. Exits 1 if a target is missed."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import httpx

from benchmarks.gateway.rig import KEY, gateway
from benchmarks.rig import fresh_rig, running, wait_until
from forebay.local.process import free_port
from forebay.protocol.audio import as_file, silence
from forebay.protocol.routes import CHAT, MESSAGE, RERANK, RESPOND, TRANSCRIBE, Route

MOST_ADDED_MS = {"p50": 5, "p99": 15}
_REPLY_SECONDS = 0.01
_REST_SECONDS = 0.01
"""So that one's work after its reply is not counted against the next."""
_WARM_UP = 30
_AUDIO_SECONDS = 5
_CASES: list[tuple[Route, bool]] = [(route, stream) for route in (CHAT, RESPOND, MESSAGE) for stream in (False, True)]
_CASES += [(RERANK, False), (TRANSCRIBE, False)]
_WITH_THE_PEER = (CHAT,)
_LIMITED_KEY = f"{KEY}-with-limits"
_LITELLM_KEY = f"sk-{KEY}-of-some-length-0123456789"


@contextmanager
def litellm_proxy(program: str, server: str, folder: Path) -> Iterator[str]:
    """With no database, and so with less to do than the gateway: one key, no limits and no record of usage."""
    port, target = free_port(), {"model": "hosted_vllm/simulator", "api_base": f"{server}/v1"}
    config = {
        "model_list": [{"model_name": "simulator", "litellm_params": target}],
        "general_settings": {"master_key": _LITELLM_KEY},
        "litellm_settings": {"telemetry": False},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    variables = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_LOG": "ERROR",
        "LITELLM_MODE": "PRODUCTION",
        "NO_PROXY": "127.0.0.1",
    }
    command = [program, "--config", str(folder / "litellm.yaml"), "--host", "127.0.0.1", "--port", str(port)]
    with running(command, variables):
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: httpx.get(f"{url}/health/liveliness", trust_env=False).is_success, "LiteLLM")
        yield url


async def measure(
    ways: dict[str, tuple[str, str]], count: int, route: Route, *, stream: bool
) -> dict[str, list[float]]:
    """To the end of a whole reply, or to a stream's first token. The ways take turns, in a shuffled order."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    chance = random.Random(1)
    body: dict[str, Any] = route.canary | {"model": "simulator", "stream": stream}
    if not route.takes_audio:
        prompt = [{"role": "user", "content": "word " * 200}] if route.takes_messages else "word " * 200
        # A response is stored, as it is by default.
        body |= {route.request.content_field: prompt} | ({"store": True} if route.can_store else {})
    sent = httpx.Request("POST", "", json=body)
    if route.takes_audio:
        sent = httpx.Request("POST", "", data={"model": "simulator"}, files={"file": as_file(silence(_AUDIO_SECONDS))})
    content, kind = sent.read(), {"content-type": sent.headers["content-type"]}
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for _ in range(_WARM_UP + count):
            for name, (url, key) in chance.sample(list(ways.items()), len(ways)):
                start = time.perf_counter()
                headers = kind | {"authorization": f"Bearer {key}"}
                async with session.post(url + route.path, data=content, headers=headers) as reply:
                    first = b"" if stream else await reply.read()
                    while stream and b"simulated" not in first and not reply.content.at_eof():
                        first = await reply.content.readline()
                    times[name].append(1000 * (time.perf_counter() - start))
                    await reply.content.read()
                    if not (b"simulated" in first if route.generates else route.decode(first)):
                        raise SystemExit(f"{name} gave no answer: {first!r}")
                await asyncio.sleep(_REST_SECONDS)
    return {name: all_[_WARM_UP:] for name, all_ in times.items()}


def report(title: str, times: dict[str, list[float]]) -> bool:
    cuts = {name: statistics.quantiles(all_, n=100) for name, all_ in times.items()}
    direct = cuts.pop("Direct")
    print(f"{title}: directly {direct[49]:.2f} ms at p50 and {direct[98]:.2f} at p99")
    added = {name: {"p50": own[49] - direct[49], "p99": own[98] - direct[98]} for name, own in cuts.items()}
    for name, own in added.items():
        print(f"  {name} adds {own['p50']:.2f} and {own['p99']:.2f}")
    if peer := added.pop("LiteLLM", None):
        print(f"  Forebay adds {added['Forebay']['p50'] / peer['p50']:.2f} of what LiteLLM does at p50")
    return all(own[cut] <= most for own in added.values() for cut, most in MOST_ADDED_MS.items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateway.latency", description=__doc__)
    parser.add_argument("litellm", help="its program")
    parser.add_argument("--requests", type=int, default=300)
    options, port = parser.parse_args(), free_port()
    with tempfile.TemporaryDirectory() as folder, fresh_rig(_REPLY_SECONDS) as rig:
        variables = {
            "FOREBAY_REDIS_URL": rig.redis_url,
            "FOREBAY_SERVERS": rig.server_url,
            "FOREBAY_GATEWAY__FILES_URL": folder,
            "FOREBAY_TENANTS__LIMITED__API_KEY": _LIMITED_KEY,
            # High enough to refuse nothing.
            **{f"FOREBAY_TENANTS__LIMITED__{limit}_PER_MINUTE": str(10**9) for limit in ("REQUESTS", "TOKENS")},
        }
        with gateway(port, variables), litellm_proxy(options.litellm, rig.server_url, Path(folder)) as peer:
            ways = {"Direct": (rig.server_url, KEY), "Forebay": (f"http://127.0.0.1:{port}", KEY)}
            ways["Forebay with rate limits"] = ways["Forebay"][0], _LIMITED_KEY
            are_met = []
            for route, stream in _CASES:
                beside = {"LiteLLM": (peer, _LITELLM_KEY)} if route in _WITH_THE_PEER else {}
                times = asyncio.run(measure(ways | beside, options.requests, route, stream=stream))
                are_met.append(report(f"{route.path}, {'the first token' if stream else 'whole'}", times))
    print(
        f"The targets of {MOST_ADDED_MS['p50']} and {MOST_ADDED_MS['p99']} ms are {'met' if all(are_met) else 'missed'}"
    )
    sys.exit(0 if all(are_met) else 1)


if __name__ == "__main__":
    main()
