"""A real gateway process, and callers of it."""

import json
import os
import re
import signal
import uuid
from contextlib import suppress
from functools import cached_property

import httpx
import openai
import psutil

from forebay.protocol.audio import as_file
from forebay.queue.admin.tenants import make_key, read_tenants
from forebay.queue.admin.usage import read_usage, today
from tests.support.processes import FOREBAY, Process, eventually, variables

CHAT = "/v1/chat/completions"
OPERATOR = "the-operators-key"
_ENDS = ("completed", "failed", "expired", "cancelled")


class Gateway:
    """Keywords are settings. It stops with the cell."""

    def __init__(self, cell, files_url, *, flags=(), env=None, **settings):
        self.cell = cell
        settings = {"redis_url": cell.url, "servers": cell.simulator.url, "gateway__files_url": files_url} | settings
        command = [*FOREBAY, "gateway", "--port", 0, "--loglevel", "INFO", *flags]
        self.process = cell.enter_context(Process(command, env=variables(**settings) | (env or {})))
        cell.workers.append(self.process)

    @property
    def url(self):
        return re.sub("0.0.0.0", "127.0.0.1", self.process.wait_for(r"browser at (\S+)/")[1])

    def caller(self, key="none"):
        return Caller(self, key)

    def tenant(self, name=None, **terms):
        """A new one, with a key."""
        name = name or f"t-{uuid.uuid4().hex[:8]}"
        caller = Caller(self, make_key(self.cell.redis.client, name)[0], name)
        caller.set(**terms)
        return caller

    def signal_all(self, number):
        os.killpg(self.process.pid, number)

    def stop(self):
        self.process.signal(signal.SIGTERM)
        return self.process.wait()

    def feeding_process(self):
        assert self.url
        (child,) = psutil.Process(self.process.pid).children()
        return child


class Caller:
    def __init__(self, gateway, key, name="default"):
        self.name, self.key, self._cell = name, key, gateway.cell
        headers = {"authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=gateway.url, headers=headers, trust_env=False, timeout=30, verify=False)
        self.sdk = openai.OpenAI(
            base_url=f"{gateway.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=True,
        )
        gateway.cell.callback(self.http.close)
        gateway.cell.callback(self.sdk.close)

    @cached_property
    def anthropic(self):
        # Imported here, since it takes a second.
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        self._cell.callback(http.close)
        url = str(self.http.base_url)
        return anthropic.Anthropic(
            base_url=url, api_key=self.key, max_retries=0, http_client=http, _strict_response_validation=True
        )

    def post(self, path, body, **options):
        """A body with `file` goes as a form."""
        return self.http.post(path, **as_sent(body), **options)

    def response_at_its_end(self, response_id, timeout=60):
        def ended():
            response = self.sdk.responses.retrieve(response_id)
            return response.status not in ("queued", "in_progress") and response

        return eventually(ended, timeout, every=0.05)

    def used(self):
        """The input and output tokens that `forebay usage` has for this tenant."""
        day = today(client := self._cell.redis.client)
        own = [each for each in read_usage(client, day, day) if each.tenant == self.name]
        return sum(each.input_tokens for each in own), sum(each.output_tokens for each in own)

    def set(self, **terms):
        read_tenants(self.name, terms).run(self._cell.redis.client)

    def chat(self, prompt="hello", headers=None, **fields):
        return self.http.post(CHAT, json=ask(prompt, **fields), headers=headers)

    def submit(self, prompt="hello", headers=None, **fields):
        return self.http.post("/v1/jobs", json={"body": ask(prompt)} | fields, headers=headers)

    def job(self, job_id, wait=0):
        return self.http.get(f"/v1/jobs/{job_id}", params={"wait": wait}).json()

    def upload(self, content, **options):
        return self.sdk.files.create(file=content, purpose="batch", **options)

    def start_batch(self, content, endpoint=CHAT, window="24h", **options):
        file_id = self.upload(content).id
        return self.sdk.batches.create(input_file_id=file_id, endpoint=endpoint, completion_window=window, **options)

    def until(self, batch, condition, timeout=60):
        def reached():
            now = self.sdk.batches.retrieve(batch.id)
            return condition(now) and now

        return eventually(reached, timeout, every=0.05)

    def ended(self, batch, timeout=60):
        return self.until(batch, lambda now: now.status in _ENDS, timeout)

    def show(self, batch):
        return self.http.get(f"/batches/{batch.id}").json()

    def cancel_everything(self):
        def is_empty():
            for batch in self.http.get("/batches?open=true").json()["batches"]:
                self.http.post(f"/batches/{batch['id']}/cancel")
            for stage in ("waiting", "delayed", "running"):
                if ids := [job["id"] for job in self.http.get(f"/jobs?stage={stage}").json()["jobs"]]:
                    self.http.post("/jobs/cancel", json={"ids": ids})
            return not self._cell.leftovers()

        eventually(is_empty, every=0.2)

    def run_batch(self, content, **options):
        return self.ended(self.start_batch(content, **options))

    def lines(self, file_id):
        return [json.loads(line) for line in self.sdk.files.content(file_id).iter_lines()] if file_id else []


def ask(prompt, **fields):
    return {"messages": [{"role": "user", "content": prompt}]} | fields


def as_sent(body):
    fields = {name: value for name, value in body.items() if name != "file"}
    return {"data": fields, "files": {"file": as_file(body["file"])}} if "file" in body else {"json": body}


def events_in(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def line(custom_id, body, url=CHAT):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode() + b"\n"


def rows(count, **fields):
    """Each row's prompt is its id."""
    return b"".join(line(f"r{number}", ask(f"r{number}", **fields)) for number in range(count))


def refusal(reply):
    """The status and code of a reply that has to be an error in OpenAI's shape."""
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return reply.status_code, error["code"]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
