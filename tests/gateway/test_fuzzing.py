"""Requests made from the gateway's own OpenAPI document, both those that fit it and those that do not."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.gateway import ask, rows
from tests.support.processes import run

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "6")


@pytest.mark.slow
def test_no_request_draws_a_500_or_a_reply_that_the_document_does_not_describe(site, me, tmp_path):
    batch = me.run_batch(rows(1))
    known = {"file_id": batch.output_file_id, "job_id": me.submit().json()["id"]}
    known["response_id"] = me.post("/v1/responses", {"input": "a", "background": True}).json()["id"]
    known["batch_id"] = me.post("/v1/messages/batches", {"requests": [{"custom_id": "a", "params": ask("a")}]}).json()[
        "id"
    ]
    # With ids that exist, so that it gets further than a 404.
    config = "".join(f'[dictionaries.{name}]\nvalues = ["{value}"]\n' for name, value in known.items())
    bound = {f"path.{name}": name for name in known} | {
        "body.input_file_id": "file_id",
        "body.previous_response_id": "response_id",
    }
    config += "[parameters]\n"
    config += "".join(f'"{place}" = {{dictionary = "{name}", probability = 0.5}}\n' for place, name in bound.items())
    (tmp_path / "schemathesis.toml").write_text(config)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{site.url}/openapi.json", "--mode", "all"]
    command += ["--checks", "not_a_server_error,response_schema_conformance", "--phases", "coverage,fuzzing"]
    command += ["--header", f"Authorization: Bearer {me.key}", "--max-examples", EXAMPLES, "--seed", 1]

    status, output = run(command, cwd=tmp_path, env={"NO_PROXY": "127.0.0.1"}, timeout=3000)

    assert status == 0, output
    assert "Tested: 83" in output
    for each in me.sdk.batches.list():
        me.ended(each)
