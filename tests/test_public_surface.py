"""What is promised for good, and that the docs say the same as the code."""

import re
import sys

import typer.main

import forebay
import forebay.sinks
import forebay.tasks
from forebay import errors
from forebay.cli import app
from forebay.settings import setting_names
from tests.support.processes import ROOT, run, variables


def doc(name):
    return (ROOT / name).read_text()


def test_every_public_name_exists_and_is_listed():
    assert forebay.__all__ == [
        "BlockingClient",
        "ChatRequest",
        "Client",
        "CompletionRequest",
        "EmbeddingRequest",
        "create_app",
        "create_flower_app",
        "current_client",
        "gather",
    ]
    assert all(getattr(forebay, name) for name in forebay.__all__)
    exceptions = [
        name for name, value in vars(errors).items() if isinstance(value, type) and issubclass(value, Exception)
    ]

    for name in (*forebay.__all__, *forebay.tasks.__all__, *forebay.sinks.__all__, *exceptions):
        assert re.search(rf"`(forebay\.)?{name}\b", doc("docs/python.md") + doc("docs/client.md")), name
    for name in dir(forebay.Client):
        assert name.startswith("_") or f"`{name}" in doc("docs/client.md"), name


def test_every_setting_and_flag_is_documented():
    assert re.findall(r"^\| `([\w.]+)` \|", doc("docs/settings.md"), re.MULTILINE) == list(setting_names())
    commands = typer.main.get_command(app).commands
    for command in (*commands.values(), *commands["dead"].commands.values(), *commands["tenant"].commands.values()):
        for flag in (name for option in command.params for name in option.opts if name.startswith("--")):
            assert f"`{flag}" in doc("docs/commands.md")


def test_the_tests_that_the_docs_name_exist():
    written = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", doc("docs/reliability.md"))

    assert len(named) > 17
    assert [name for name in named if f"def {name}(" not in written] == []


def test_help_loads_neither_celery_nor_httpx():
    status, output = run([sys.executable, "-X", "importtime", "-m", "forebay", "--help"])

    assert status == 0
    assert "forebay.cli.run" in output
    assert not re.search(r"\| +(celery|httpx|redis)$", output, re.MULTILINE)


def test_the_python_examples_in_the_docs_run(cell, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", doc("README.md") + doc("docs/python.md"), re.DOTALL)
    (tmp_path / "myapp.py").write_text(next(example for example in examples if "create_app(" in example))
    settings = variables(redis_url=cell.redis.url, servers=cell.simulator.url) | {"PYTHONPATH": str(tmp_path)}
    cell.start_worker([sys.executable, "-m", "forebay", "worker", "--app", "myapp"], env=settings)

    assert len(examples) >= 5
    for example in examples:
        local = example.replace("redis://localhost:6379/0", cell.redis.url).replace(
            "http://gpu-1:8000", cell.simulator.url
        )
        status, output = run([sys.executable, "-c", local], cwd=tmp_path, env=settings)
        assert status == 0, output
        assert "print(" not in example or "[simulated]" in output


def test_the_examples_of_the_client_run(forebay_mock, simulators, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", doc("docs/client.md") + doc("docs/workloads.md"), re.DOTALL)
    first, second = simulators(2)
    forebay_mock.reply({"name": "Oslo", "people": 7}, when=lambda body: "response_format" in body)

    assert len(examples) >= 7
    for example in examples:
        urls = (first.url if "gpu-2" in example else forebay_mock.url), second.url
        local = example.replace("http://gpu-1:8000", urls[0]).replace("http://gpu-2:8000", urls[1])
        (tmp_path / "test_it.py").write_text(local)
        command = ["-m", "pytest"] if "def test_" in example else ["-W", "error", "test_it.py"]
        status, output = run([sys.executable, *command], cwd=tmp_path, env=variables(model="simulator"))
        assert status == 0, output
        assert ("print(" in example) <= bool(output.strip())
        assert "Warning" not in output
