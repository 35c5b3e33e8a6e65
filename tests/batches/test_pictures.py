"""`--image`: what a cell may hold, and that only the command reads it."""

import base64
import io
import json

import pyarrow
import pyarrow.parquet
from PIL import Image

from tests.documents.pages import BLUE, RED, corners, page, saved
from tests.support.processes import FOREBAY, run


def images_in(body):
    urls = (part["image_url"]["url"] for part in body["messages"][-1]["content"] if "image_url" in part)
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def colors_in(body):
    return [corners(image)[0] for image in images_in(body)]


def requests_in(output):
    return {
        line["custom_id"]: line["body"] for line in map(json.loads, filter(lambda x: x[:1] == "{", output.splitlines()))
    }


def test_each_kind_of_cell_is_decoded_and_a_bad_one_fails_its_row_alone(tmp_path):
    (folder := tmp_path / "set").mkdir()
    exif = Image.Exif()
    exif[274] = 6
    (folder / "turned.jpg").write_bytes(saved(page(RED, (4000, 2000)).rotate(90, expand=True), "JPEG", exif=exif))
    (folder / "pages.tiff").write_bytes(saved(page(RED), "TIFF", page(BLUE)))
    (tmp_path / "here.heic.webp").write_bytes(blue := saved(page(BLUE), "WEBP"))
    (folder / "secret.txt").write_text("the password")
    for place in (tmp_path, folder):
        (place / "both.png").write_bytes(blue)
    encoded = base64.b64encode(blue).decode()
    cells = {
        "beside the table": "turned.jpg",
        "in the working folder": " here.heic.webp ",
        "pages": f"file://{folder}/pages.tiff",
        "several": ["here.heic.webp", {"bytes": None, "path": "turned.jpg"}],
        "data": f"data:image/webp;base64,{encoded}",
        "base64": encoded,
        "web": "https://example.invalid/a.png",
    }
    bad = {"gone.png": "no such file", "secret.txt": "is not a PDF", "both.png": "two such files", "": "has no picture"}
    bad |= {"/dev/zero": "no regular file", "ssh://host/a.png": "URL starts with", 7: "has to be a path"}
    rows = [{"id": name, "photo": cell} for name, cell in [*cells.items(), *((f"bad {each}", each) for each in bad)]]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    status, output = run(
        [*FOREBAY, "run", "set/in.jsonl", "--image", "photo", "--template", "What is it?", "--dry-run"], cwd=tmp_path
    )

    bodies = requests_in(output)
    assert bodies.pop("web")["messages"][0]["content"][0]["image_url"] == {"url": cells["web"]}
    assert list(map(colors_in, bodies.values())) == [[RED], [BLUE], [RED, BLUE], [BLUE, RED], [BLUE], [BLUE]]
    assert images_in(bodies["beside the table"])[0].size == (2000, 1000)
    failures = [line for line in output.splitlines() if line.startswith("Would fail")]
    assert [reason in line for reason, line in zip(bad.values(), failures, strict=True)] == [True] * len(bad), failures
    assert (status, "the password" in output) == (1, False)


def test_a_shared_worker_gets_only_content_and_a_changed_file_is_asked_again(cell, tmp_path):
    cell.start_worker(documents__volume="/")
    (tmp_path / "a.png").write_bytes(saved(page(RED), "PNG"))
    images = [
        {"bytes": None, "path": str(tmp_path / "a.png")},
        {"bytes": saved(page(BLUE), "BMP"), "path": "/etc/passwd"},
    ]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["p", "q"], "image": images}), tmp_path / "in.parquet")
    command = [*FOREBAY, "run", "in.parquet", "--image", "image", "-o", "out.jsonl", "--redis-url", cell.url]

    def sent():
        bodies = [
            request.body
            for request in cell.simulator.requests
            if isinstance(request.body["messages"][-1]["content"], list)
        ]
        assert "a.png" not in str(bodies)
        return [colors_in(body) for body in bodies]

    assert run(command, cwd=tmp_path)[0] == 0
    assert sorted(sent()) == [[BLUE], [RED]]
    (tmp_path / "a.png").write_bytes(saved(page(RED), "PNG"))
    assert (run(command, cwd=tmp_path)[0], len(sent())) == (0, 2)
    (tmp_path / "a.png").write_bytes(saved(page(BLUE), "PNG"))
    assert (run(command, cwd=tmp_path)[0], sent()[2:]) == (0, [[BLUE]])
