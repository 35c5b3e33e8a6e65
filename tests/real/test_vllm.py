"""What Forebay assumes of vLLM, on real vLLM."""

import asyncio
import json
import re

import pandas
import pytest
from pydantic import SecretStr

from forebay import BlockingClient, Client, errors
from forebay.protocol.routes import CHAT, COMPLETE, EMBED
from forebay.servers.discovery import discover
from forebay.servers.health.canary import Canary, CanaryResult, Target
from forebay.servers.http import HttpPool
from forebay.settings import HttpSettings
from forebay.tasks import chat, complete, embed
from tests.real.conftest import CHAT_MODEL, EMBEDDING_MODEL, KEY, needs_vllm
from tests.support.kernel import CELLS, Kernel
from tests.support.processes import CELERY, FOREBAY, run

pytestmark = needs_vllm


def with_http(work, key=KEY):
    async def main():
        http = HttpPool(HttpSettings())
        try:
            return await work(lambda url: http.connection(url, SecretStr(key)))
        finally:
            await http.close()

    return asyncio.run(main())


def test_discovery_finds_each_servers_routes_and_model(chat_server, embedding_server):
    talker = with_http(lambda link_to: discover(link_to(chat_server)))
    embedder = with_http(lambda link_to: discover(link_to(embedding_server)))

    assert (list(talker.models), list(embedder.models)) == ([CHAT_MODEL], [EMBEDDING_MODEL])
    assert [route.name for route in talker.routes] == ["chat", "complete", "respond", "message"]
    assert [route.name for route in embedder.routes] == ["embed", "rerank", "score", "pool", "cohere_embed"]
    with pytest.raises(errors.Unauthorized):
        with_http(lambda link_to: discover(link_to(chat_server)), key="wrong")


def test_the_example_file_runs(chat_server, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_SERVER_API_KEY", KEY)
    output = tmp_path / "answers.jsonl"

    status, said = run([*FOREBAY, "run", "examples/prompts.jsonl", "-o", output, "--server", chat_server], timeout=120)

    answers = {row["custom_id"]: row["answer"] for row in map(json.loads, output.read_text().splitlines())}
    assert (status, len(answers)) == (0, 4), said
    assert "Paris" in answers["capital"]


def test_a_shared_prefix_and_twins_save_what_the_summary_says(chat_server, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_SERVER_API_KEY", KEY)
    (tmp_path / "in.txt").write_text("".join(f"{' river' * 130} Question {n % 2}?\n" for n in range(4)))
    flags = ["--server", chat_server, "--temperature", "0", "--max-tokens", "4"]

    status, said = run([*FOREBAY, "run", "in.txt", "-o", "out.jsonl", *flags], cwd=tmp_path, timeout=120)

    sent = [row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()) if "saved_by" not in row]
    cached = [row["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] for row in sent]
    assert (status, sorted(cached), "2 requests saved" in said) == (0, [0, 128], True), said


def test_packed_rows_get_their_own_vectors_and_a_long_one_can_be_truncated(embedding_server, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_SERVER_API_KEY", KEY)
    texts = ["a river", "the old mill", "word " * 700, "seven swans"]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    command = [*FOREBAY, "run", "in.txt", "-o", "out.jsonl", "--server", embedding_server, "--embed", "--ordered"]

    assert "3 answered, 1 failed" in run(command, cwd=tmp_path, timeout=120)[1]
    assert run([*command, "--truncate", "--retry-failed"], cwd=tmp_path, timeout=120)[0] == 0
    (tmp_path / "out.jsonl").unlink()
    assert "3 requests saved" in run([*command, "--truncate"], cwd=tmp_path, timeout=120)[1]

    with BlockingClient(embedding_server) as client:
        alone = [client.embed(text, truncate_prompt_tokens=-1).vectors[0] for text in texts]
    for line, vector in zip((tmp_path / "out.jsonl").read_text().splitlines(), alone, strict=True):
        assert json.loads(line)["answer"] == pytest.approx(vector, abs=1e-5)


def test_jobs_run_through_celerys_own_command(cell, chat_server, embedding_server):
    servers = f"{chat_server},{embedding_server}"
    cell.start_worker([*CELERY, "-A", "workers.app", "worker"], servers=servers, server_api_key=KEY)

    reply = chat.delay("What is the capital of France?", max_tokens=12, temperature=0).get(timeout=60)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert complete.delay("Hello", max_tokens=2).get(timeout=60)["choices"][0]["text"]
    assert len(embed.delay("hi").get(timeout=60)["data"][0]["embedding"]) == 384
    with pytest.raises(errors.InvalidParameters, match="temperature must be non-negative"):
        chat.delay("x", temperature=-1).get(timeout=60)
    with pytest.raises(errors.PromptTooLong):
        chat.delay("word " * 3000).get(timeout=60)


def test_each_canary_fits_its_server(chat_server, embedding_server):
    def verdict(url, model, route):
        return with_http(lambda link_to: Canary(link_to(url), 30)._try(Target(route, model)))

    assert verdict(chat_server, CHAT_MODEL, CHAT) is CanaryResult.HEALTHY
    assert verdict(chat_server, CHAT_MODEL, COMPLETE) is CanaryResult.HEALTHY
    assert verdict(embedding_server, EMBEDDING_MODEL, EMBED) is CanaryResult.HEALTHY
    assert verdict(embedding_server, EMBEDDING_MODEL, CHAT) is None


def test_a_canary_that_queues_behind_a_long_answer_finds_the_server_well(chat_server):
    async def work(link_to):
        async with Client(chat_server, server_api_key=KEY) as someone_else:
            long = asyncio.create_task(someone_else.complete("Once", max_tokens=100, ignore_eos=True))
            while (
                b'num_requests_running{engine="0",model_name="%b"} 1' % CHAT_MODEL.encode()
                not in (await link_to(chat_server).send("/metrics", None, 5)).content
            ):
                assert not long.done()
            verdict = await Canary(link_to(chat_server), request_timeout=2).send([Target(CHAT, CHAT_MODEL)])
            return verdict, long.done(), await long

    verdict, had_queued, _ = with_http(work)

    assert (verdict, had_queued) == (CanaryResult.HEALTHY, True)


def test_the_example_notebook_runs_and_samples_and_fields_reach_the_server(chat_server, tmp_path):
    more = """
ideas = forebay.run(topics[:1], "Name a {{ topic }}.", n=2, set={"ignore_eos": True}, max_tokens=3, server=SERVER)
print("checked", len(ideas["answer"][0]), ideas["completion_tokens"][0])
print(judged["error"].isna().sum() + generated["error"].notna().sum(), judged["verdict.correct"].dtype)
"""
    with Kernel(tmp_path, FOREBAY_SERVERS=chat_server, FOREBAY_SERVER_API_KEY=KEY) as kernel:
        said = kernel.run(*CELLS, more, timeout=200)

    assert "checked 2 6\n6 boolean" in said
    # A model this small now and then writes blanks until its limit, and such a row fails.
    assert int(re.search(r"(\d) answered", said)[1]) >= 4
    assert list(pandas.read_parquet(tmp_path / "quiz.parquet").columns) == ["topic", "quiz.question", "quiz.answer"]
