"""What is promised for good, and that the docs say the same as the code."""

import re
import sys

import pytest

import forebay
import forebay.sinks
import forebay.tasks
from docs import make_reference
from forebay import errors
from tests.support.processes import ROOT, run, variables


def doc(name):
    return (ROOT / name).read_text()


def test_nothing_that_the_reference_promises_has_gone_and_it_is_up_to_date():
    written, made = make_reference.PAGE.read_text(), make_reference.page()

    assert make_reference.promises(written) - make_reference.promises(made) == set()
    assert written == made, "run `make reference`"


@pytest.mark.parametrize(
    "promised",
    [
        "`delay_many(",
        ", *, propagate=",
        "`KeyConflict`",
        "| `--retry-failed`",
        ", `-Q`",
        "### forebay why",
        " It takes `--json`.",
        "| `breaker.failures`",
        "`GET /v1/batches`",
        "`victim_lane`",
    ],
)
def test_the_loss_of_a_name_of_any_kind_is_noticed(promised):
    written = make_reference.PAGE.read_text()
    renamed = written.replace(promised, re.sub(r"(\w)(\W*)$", r"\1x\2", promised))

    assert make_reference.promises(written) - make_reference.promises(renamed)


@pytest.mark.parametrize("changed", ["(items, /, *, keys,", "(items, more, /, *, keys=,"])
def test_a_parameter_that_becomes_required_is_noticed(changed):
    written = make_reference.PAGE.read_text()

    assert make_reference.promises(written) - make_reference.promises(written.replace("(items, /, *, keys=,", changed))


def test_the_manual_explains_each_public_name_and_series():
    exceptions = [name for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, Exception)]

    for name in (*forebay.__all__, *forebay.tasks.__all__, *forebay.sinks.__all__, *exceptions):
        assert re.search(rf"`(forebay\.)?{name}\b", doc("docs/python.md") + doc("docs/client.md")), name
    for name in dir(forebay.Client):
        assert name.startswith("_") or f"`{name}" in doc("docs/client.md"), name
    for series in re.findall(r"^\| (`\w+`)", doc("docs/reference.md").partition("## Metrics")[2], re.MULTILINE):
        assert series in doc("docs/monitoring.md")


def test_the_links_between_the_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page


def test_the_tests_that_the_docs_name_exist():
    written = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", doc("docs/contributing.md"))

    assert len(named) > 17
    assert [name for name in named if f"def {name}(" not in written] == []


def test_help_loads_neither_celery_nor_httpx_nor_opentelemetry():
    status, output = run([sys.executable, "-X", "importtime", "-m", "forebay", "--help"])

    assert status == 0
    assert "forebay.cli.batch.run" in output
    assert not re.search(r"\| +(celery|httpx|opentelemetry|redis)$", output, re.MULTILINE)


@pytest.mark.slow
def test_the_python_examples_in_the_docs_run(cell, tmp_path):
    examples = re.findall(
        r"```python\n(.*?)```", "".join(map(doc, ["README.md", "docs/python.md", "docs/from-celery.md"])), re.DOTALL
    )
    (tmp_path / "myapp.py").write_text(next(example for example in examples if "create_app(" in example))
    settings = variables(redis_url=cell.redis.url, servers=cell.simulator.url) | {"PYTHONPATH": str(tmp_path)}
    cell.start_worker([sys.executable, "-m", "forebay", "worker", "--app", "myapp"], env=settings)

    assert len(examples) >= 5
    for example in examples:
        local = example.replace("redis://localhost:6379/0", cell.redis.url).replace(
            "http://gpu-1:8000", cell.simulator.url
        )
        local = local.replace("redis://other-cell:6379/0", cell.redis.url)
        status, output = run([sys.executable, "-c", local], cwd=tmp_path, env=settings)
        assert status == 0, output
        assert "print(" not in example or "[simulated]" in output


def test_a_program_that_has_waited_for_a_job_exits_without_a_word(cell):
    cell.start_worker()
    # The last line lets the thread that hears results fall idle, as it does in all but the shortest programs.
    program = f"""
import asyncio
from forebay.celery_app.waiting import subscription_for
from forebay.tasks import chat
chat.delay("Hi").get(timeout=30)
subscription_for({cell.url!r}).thread.submit(asyncio.sleep(0)).result()
"""

    assert run([sys.executable, "-c", program], env=variables(redis_url=cell.url)) == (0, "")


@pytest.mark.slow
def test_the_example_of_a_dataframe_runs(forebay_simulator):
    (example,) = re.findall(r"```python\n(.*?)```", doc("docs/notebooks.md"), re.DOTALL)

    status, output = run([sys.executable, "-c", example.replace("http://gpu-1:8000", forebay_simulator.url)])

    assert (status, bool(re.search(r"What is 2 \+ 2\? +5 +(True|False)", output))) == (0, True), output


@pytest.mark.slow
def test_the_examples_of_the_client_run(forebay_mock, simulators, tmp_path):
    examples = re.findall(
        r"```python\n(.*?)```", doc("docs/client.md") + doc("docs/workloads.md") + doc("docs/testing.md"), re.DOTALL
    )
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
