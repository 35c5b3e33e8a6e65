"""A Redis, a simulated server, a producer's app, and as many real workers as a test starts."""

import json
from contextlib import ExitStack

import kombu.pools

from forebay import create_app
from forebay.queue.admin.dead_letters import all_dead_letters
from tests.support.processes import FOREBAY, Process, eventually, run, variables

IDLE_KEYS = {
    "sequence",
    "workers",
    "records",
    "idle_workers",
    "blocked_workers",
    "models",
    "live",
    "servers",
    "planner",
}
IDLE_KEYS |= {"batches", "batches:ended"}
IDLE_KEYS |= {"reports", "totals", "samples", "keeping", "graced", "dead", "dead:facts", "dead:messages", "dead:bytes"}
IDLE_KEYS |= {"policy", "weights", "tenants", "events", "asking", "api_keys", "directory"}
IDLE_KEYS |= {"policies", "unlimited", "overdrawn", "holding", "prefixes", "prefixes:old", "unsettled"}
IDLE_KEYS |= {"problems", "history:10", "history:600"}
_KEPT_A_WHILE = (
    "digest:",
    "step:",
    "loads:",
    "ended:",
    "trace:",
    "pieces:",
    "usage:",
    "gateway:",
    "batch:",
    "batches:of:",
    "run:",
    "retry:",
    # Format 1 has left these.
    "account:",
    "pool:",
    "server:",
)


def leftovers(redis_server):
    """Keys that an idle queue must not have: jobs, lines, leases, permits and stock."""
    keys = (key for key in redis_server.queue_keys() if key not in IDLE_KEYS)
    return [key for key in keys if key.endswith((":started", ":lines")) or not key.startswith(_KEPT_A_WHILE)]


class Cell(ExitStack):
    def __init__(self, redis_server, simulator, url=None, *, has_app=True):
        super().__init__()
        self.url = url or redis_server.url
        self.redis = redis_server
        self.simulator = simulator
        self.workers = []
        if not has_app:
            return
        self.app = self.enter_context(create_app("tests", redis_url=self.url))
        self.callback(lambda: self.app.backend.client.close())
        # kombu keeps pools by URL, and a later Redis can get the same port.
        self.callback(kombu.pools.reset)

    def launch(self, command=None, *, concurrency=32, flags=(), env=None, **settings):
        """Keywords are settings, with `__` to nest."""
        command = command or [*FOREBAY, "worker", "--app", "tests.support.sample_tasks"]
        settings = {"redis_url": self.url, "servers": self.simulator.url} | settings
        arguments = [*command, "--concurrency", concurrency, "--loglevel", "INFO", *flags]
        env = variables(**settings) | {"SAMPLE_NOTES_URL": self.redis.url} | (env or {})
        self.workers.append(self.enter_context(Process(arguments, env=env)))
        return self.workers[-1]

    def start_worker(self, *args, **options):
        worker = self.launch(*args, **options)
        worker.wait_for(r" ready\.")
        return worker

    def command(self, *arguments, **settings):
        """An operator's command: its exit status and what it printed."""
        return run([*FOREBAY, *arguments], env=variables(**{"redis_url": self.url} | settings))

    def report(self, *arguments):
        return json.loads(self.command(*arguments, "--json")[1])

    def letters(self):
        return {letter.id: letter for letter in all_dead_letters(self.redis.client)}

    def until_idle(self):
        eventually(lambda: not self.leftovers())

    def task(self, name, /, *args, **kwargs):
        """The signature of one of the sample tasks."""
        return self.app.signature(name, args, kwargs)

    def runs(self, mark):
        """How often a sample task's body has started with this mark."""
        return int(self.redis.client.get(f"runs:{mark}") or 0)

    def wait_for_start(self, mark):
        eventually(lambda: self.redis.client.blpop([f"started:{mark}"], 1))

    def let_go(self, mark, times=1):
        self.redis.client.rpush(f"go:{mark}", *[1] * times)

    def sent(self, prompt):
        """The requests in which the server saw this prompt."""
        return [request for request in self.simulator.requests if request.prompt == prompt]

    def leftovers(self):
        return leftovers(self.redis)


def text_of(reply):
    """The prompt that a simulated answer echoes."""
    choice = reply["choices"][0]
    return (choice.get("text") or choice["message"]["content"]).removeprefix("[simulated] ").rstrip(" .")
