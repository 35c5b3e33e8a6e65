"""The example notebook in a real kernel, and the example web app's own tests."""

import itertools
import sys
from collections import Counter

import pandas as pd
import psutil
import pytest

from tests.batches.test_run import are_gone
from tests.support.kernel import CELLS, Kernel
from tests.support.processes import ROOT, eventually, run

pytestmark = pytest.mark.slow


def test_the_notebook_resumes_after_an_interrupt_and_after_a_dead_kernel(forebay_mock, tmp_path):
    setup, generate, judge, keep = CELLS
    for topic, sample in itertools.product(["rivers", "planets", "metals", "birds", "bread", "chess"], "12"):
        forebay_mock.reply({"question": f"{topic} {sample}?", "answer": "x"}, when=f"about {topic}", times=1)
    forebay_mock.reply({"correct": True}, when="Is this answer")
    forebay_mock.reply({"correct": False}, when="metals 1?")
    forebay_mock.reply({"correct": True}, when="birds 1?", times=1, seconds=2)
    forebay_mock.reply({"correct": True}, when="chess 1?", times=1, seconds=600)

    with Kernel(tmp_path) as kernel:
        assert '<progress value="6" max="6"' in kernel.run(setup, generate)
        children = psutil.Process(kernel.manager.provisioner.pid).children(recursive=True)
        kernel.start(judge)
        kernel.until('<progress value="4" max="6"')
        kernel.manager.interrupt_kernel()
        stopped = kernel.until()
        assert "raised KeyboardInterrupt" in stopped
        assert "The same call resumes" in stopped

        kernel.start(judge)
        assert "Resuming" in kernel.until('<progress value="5" max="6"')
        assert psutil.Process(kernel.manager.provisioner.pid).children(recursive=True) == children
    eventually(lambda: are_gone(children))

    with Kernel(tmp_path) as kernel:
        said = kernel.run(setup, generate, judge, keep)
        assert "a process that stopped in a later call" in said
        assert "Resuming: 5 of 6" in said
        sent = Counter(request.prompt for request in forebay_mock.requests)
        # Only the request that was open when the kernel died was sent twice.
        assert (len(sent), [prompt[-10:] for prompt, count in sent.items() if count > 1]) == (12, ["chess 1? x"])
        kept = pd.read_parquet(tmp_path / "quiz.parquet")
        assert list(kept["quiz.question"]) == ["rivers 1?", "planets 1?", "birds 1?", "bread 1?", "chess 1?"]
        assert list(kept.index) == [0, 1, 3, 4, 5]

        assert "rivers 2?" in kernel.run(generate)


def test_the_web_app_passes_its_own_tests():
    status, output = run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"], cwd=ROOT / "examples" / "web"
    )

    assert (status, "4 passed" in output) == (0, True), output
