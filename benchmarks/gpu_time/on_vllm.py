"""The cases on real vLLM on the CPU."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.gpu_time import work
from benchmarks.gpu_time.contenders import Contender, check, seconds_of
from benchmarks.rig import running, wait_until
from benchmarks.scheduling.player import fresh_cell
from forebay.local.process import free_port
from forebay.protocol.server_metrics import ServerMetrics, parse_metrics

_FLAGS = {
    "chat": ("--max-num-seqs", "8", "--kv-cache-memory-bytes", "200M", "--enable-prompt-tokens-details"),
    "embed": ("--gpu-memory-utilization", "0.2"),
}


class Vllm:
    def __init__(self, url: str) -> None:
        self.url = url
        self.model: str = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["id"]

    def metrics(self) -> ServerMetrics:
        return parse_metrics(httpx.get(f"{self.url}/metrics", trust_env=False).content)

    def run(
        self, contender: Contender, rows: list[work.Row], note: str = "", *, embeds: bool = False, redis_url: str = ""
    ) -> float:
        before = self.metrics()
        seconds = seconds_of(contender, rows, [self.url], self.model, embeds=embeds, redis_url=redis_url)
        after = self.metrics()
        hits = (after.prefix_cache_hits or 0) - (before.prefix_cache_hits or 0)
        share = hits / ((after.prompt_tokens or 0) - (before.prompt_tokens or 0))
        print(f"  {contender + note:<28}{seconds:7.1f} s, {share:4.0%} of prompt tokens from the cache", flush=True)
        return seconds


@contextmanager
def vllm(launcher: Path, kind: str) -> Iterator[Vllm]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with running(["bash", str(launcher), kind, str(port), *_FLAGS[kind]]):
        wait_until(lambda: httpx.get(f"{url}/health", trust_env=False).is_success, "vLLM")
        server = Vllm(url)
        # Its first requests are slow.
        seconds_of("Script", work.unrelated(8), [url], server.model, embeds=kind == "embed")
        yield server


def documents(server: Vllm) -> None:
    print("16 documents, 5 questions each, ordered by question")
    curator, script, ours = (server.run(each, list(work.questions(16))) for each in ("Curator", "Script", "Forebay"))
    by_hand = server.run("Script", work.by_prompt(work.questions(16)), ", sorted by hand")
    check("Forebay's time over the script's", ours / script, most=0.4)
    check("Forebay's time over that of the sorted file", ours / by_hand, most=1.1)
    print(f"         Forebay's time over Curator's: {ours / curator:.3f}")


def nothing_shared(server: Vllm) -> None:
    print("80 rows that share nothing")
    times = _in_turns(4, lambda each: server.run(each, work.unrelated(80)))
    server.run("Curator", work.unrelated(80))
    check("Forebay's tokens/s over the script's", times["Script"] / times["Forebay"], least=0.97)


def embeddings(server: Vllm) -> None:
    print("Embeddings of 2,000 short texts. Curator has none")
    times = _in_turns(4, lambda each: server.run(each, work.short_texts(2000), embeds=True))
    check("Forebay's time over the script's", times["Forebay"] / times["Script"], most=1)
    with fresh_cell([server.url]) as cell:
        times = _in_turns(
            4, lambda each: server.run(each, work.short_texts(2000), embeds=True, redis_url=cell.redis_url)
        )
    check("The same with a Redis and a worker that are running", times["Forebay"] / times["Script"], most=1)


def _in_turns(rounds: int, run: Callable[[Contender], float]) -> dict[Contender, float]:
    """Return the median times. The order alternates, since the machine's speed drifts."""
    times: dict[Contender, list[float]] = {"Forebay": [], "Script": []}
    for number in range(rounds):
        for contender in sorted(times, reverse=number % 2 == 1):
            times[contender].append(run(contender))
    return {contender: statistics.median(each) for contender, each in times.items()}
