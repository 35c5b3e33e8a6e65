"""A real vision model. Each page takes it many seconds on the CPU."""

import io
import json
import os

import pytest
from PIL import Image

import forebay
from examples.make_documents import make
from forebay import BlockingClient
from tests.real.conftest import KEY, needs_vllm, vllm
from tests.support.processes import FOREBAY, run, variables

pytestmark = [
    *needs_vllm,
    pytest.mark.skipif(not os.environ.get("VLLM_VISION"), reason="starts a third model: set VLLM_VISION=1"),
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("vision")


@pytest.fixture(scope="module")
def server(home):
    with vllm("vision", home, "--allowed-local-media-path", str(home)) as server:
        yield server.url


def test_an_image_reaches_the_model(server):
    with BlockingClient(server, server_api_key=KEY) as client:
        for color in ("red", "blue"):
            Image.new("RGB", (128, 128), color).save(image := io.BytesIO(), "PNG")
            reply = client.chat("What color is this image?", images=[image.getvalue()], max_tokens=8, temperature=0)
            assert color in reply.text.lower()


def test_a_png_by_path_a_pdf_and_a_turned_photo_are_read_under_a_constraint(server, home):
    truth = make(folder := home / "my #1 scans", 3)
    schema = '{"properties": {"total": {"type": "number"}}, "required": ["total"], "additionalProperties": false}'
    command = ["extract", folder, "--schema", schema, "--server-folder", folder, "--max-tokens", "40"]

    status, said = run(
        [*FOREBAY, *command, "-o", home / "out.jsonl"], env=variables(servers=server, server_api_key=KEY), timeout=600
    )

    known, found = (
        [json.loads(line)["data"]["total"] for line in path.read_text().splitlines()]
        for path in (truth, home / "out.jsonl")
    )
    assert (status, found) == (0, known), said


def test_a_column_of_pictures_reaches_the_model(server):
    rows = [{"photo": Image.new("RGB", (128, 128), color)} for color in ("red", "blue")]

    red, blue = forebay.run(
        rows, "What color is this image?", image="photo", max_tokens=8, temperature=0, server=server, server_api_key=KEY
    )

    assert ("red" in red["answer"].lower(), "blue" in blue["answer"].lower()) == (True, True)
