"""The tutorial's files, saved and run as it says."""

import re
import signal
import sys

import pytest

from tests.commands.test_serve import Site
from tests.support.processes import FOREBAY, ROOT, run, variables


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says(tmp_path, forebay_simulator):
    page = (ROOT / "docs/tutorial.md").read_text()
    for name, code in re.findall(r"as `(\w+\.py)`.*?```python\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)

    with Site(tmp_path, forebay_simulator) as site:

        def said(*command):
            status, output = run(command, cwd=tmp_path, env=variables(redis_url=site.url))
            assert status == 0, output
            return output

        served = site.start()
        assert said(sys.executable, "first.py").startswith("[simulated]")
        forebay_simulator.set(first_token_seconds=1)
        assert said(sys.executable, "urgent.py").endswith("The last job of the backlog is waiting\n")
        said(*FOREBAY, "cancel", "--tenant", "archive")
        served.signal(signal.SIGINT)
        assert served.wait() == 0

        site.start("--app", "reviews", cwd=tmp_path)
        answer, failure = said(sys.executable, "send.py").splitlines()
        assert ("'is_happy': " in answer, failure) == (True, "It failed: The review is empty.")
        assert "reviews.handle_review" in said(*FOREBAY, "dead", "list")
