"""LiteLLM's batch client, in an environment of its own."""

import json

import pytest

from tests.support.cell import text_of
from tests.support.gateway import rows
from tests.support.processes import ROOT, run

PYTHON = ROOT / ".venv-litellm" / "bin" / "python"
PROGRAM = """
import litellm

kind = {"custom_llm_provider": "openai"}
file = litellm.create_file(file=open("rows.jsonl", "rb"), purpose="batch", **kind)
batch = litellm.create_batch(completion_window="24h", endpoint="/v1/chat/completions", input_file_id=file.id, **kind)
while batch.status != "completed":
    batch = litellm.retrieve_batch(batch_id=batch.id, **kind)
open("output.jsonl", "wb").write(litellm.file_content(file_id=batch.output_file_id, **kind).content)
assert [each.id for each in litellm.list_batches(limit=5, **kind)] == [batch.id]
other = litellm.create_batch(completion_window="24h", endpoint="/v1/chat/completions", input_file_id=file.id, **kind)
assert litellm.cancel_batch(batch_id=other.id, **kind).status in ("cancelling", "cancelled")
assert litellm.file_retrieve(file_id=file.id, **kind).bytes == file.bytes
assert litellm.file_delete(file_id=file.id, **kind).deleted
"""


@pytest.mark.skipif(not PYTHON.exists(), reason="a large download: make test-litellm")
def test_litellms_batch_client_works_unchanged(site, me, tmp_path):
    site.cell.simulator.set(first_token_seconds=1)
    (tmp_path / "rows.jsonl").write_bytes(rows(5, model="small"))
    env = {"OPENAI_BASE_URL": f"{site.url}/v1", "OPENAI_API_KEY": me.key, "NO_PROXY": "127.0.0.1"}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}

    status, output = run([PYTHON, "-c", PROGRAM], cwd=tmp_path, env=env, timeout=100)

    assert status == 0, output
    results = map(json.loads, (tmp_path / "output.jsonl").read_text().splitlines())
    answers = {row["custom_id"]: text_of(row["response"]["body"]) for row in results}
    assert answers == {f"r{n}": f"r{n}" for n in range(5)}
    assert [me.ended(batch).status for batch in me.sdk.batches.list()] == ["cancelled", "completed"]
