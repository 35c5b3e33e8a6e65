import re
import sys

import pytest

from forebay.protocol.audio import as_file
from tests.support.processes import ROOT, run
from tests.support.samples import RECORDING

DOC = (ROOT / "docs/gateway.md").read_text()
CONSOLE_DOC = (ROOT / "docs/console.md").read_text()


def test_the_routes_are_those_that_are_listed(me):
    paths = me.http.get("/openapi.json").json()["paths"]

    served = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}

    assert served == set(re.findall(r"`((?:GET|POST|PATCH|DELETE) /[^`]*)`", DOC + CONSOLE_DOC))


@pytest.mark.slow
def test_the_examples_run(site, me):
    (body,) = re.findall(r"""-d '({"body".*)'""", DOC)
    variables = {"OPENAI_BASE_URL": f"{site.url}/v1", "OPENAI_API_KEY": me.key, "NO_PROXY": "127.0.0.1"}

    status, output = run([sys.executable, "examples/batch.py"], env=variables)

    assert (status, output.count("[simulated]")) == (0, 3)
    assert me.job(me.http.post("/v1/jobs", content=body).json()["id"], wait=30)["status"] == "completed"


def test_the_bodies_that_the_api_page_offers_are_accepted(me):
    paths = me.http.get("/openapi.json").json()["paths"]

    for path in ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/jobs", "/tokenize", "/detokenize"):
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert me.http.post(path, json=example).is_success, path


@pytest.mark.slow
def test_the_examples_for_the_routes_run(site, me, tmp_path):
    (tmp_path / "call.wav").write_bytes(as_file(RECORDING)[1])
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/routes.md").read_text(), re.DOTALL)
    program = "".join(examples).replace("http://127.0.0.1:8080", site.url).replace("KEY", me.key)
    env = {"NO_PROXY": "127.0.0.1", "FOREBAY_REDIS_URL": site.cell.url}

    status, output = run(
        [sys.executable, "-c", program.replace("MODEL", "simulator") + "print(text)"], cwd=tmp_path, env=env
    )

    assert (status, output.count("[simulated]")) == (0, 3), output
