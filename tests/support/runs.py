"""Files of prompts, and `forebay run` on a cell's Redis."""

import json

from tests.support.processes import FOREBAY, Process, eventually, variables


class Runs:
    def __init__(self, cell, folder):
        self.cell, self.folder = cell, folder

    def write(self, name, prompts):
        """A number stands for that many prompts, each of which is its own id."""
        prompts = [f"{name}{n}" for n in range(prompts)] if isinstance(prompts, int) else prompts
        (self.folder / f"{name}.in").write_text(
            "".join(json.dumps({"id": each, "prompt": each}) + "\n" for each in prompts)
        )

    def start(self, name, *flags):
        command = [*FOREBAY, "run", f"{name}.in", "--format", "jsonl", "-o", f"{name}.jsonl", "--name", name, *flags]
        return self.cell.enter_context(Process(command, cwd=self.folder, env=variables(redis_url=self.cell.url)))

    def results(self, name):
        return [json.loads(line) for line in (self.folder / f"{name}.jsonl").read_text().splitlines()]

    def listed(self):
        return {batch["name"]: batch for batch in reversed(self.cell.report("batch", "list")["batches"])}

    def until(self, name, condition):
        return eventually(lambda: (batch := self.listed().get(name)) and condition(batch) and batch, every=0.05)
