"""A user's tasks, for the workers that tests start."""

import asyncio
import logging
import os
import sys
import threading

import pydantic
import redis
from celery import shared_task
from celery.exceptions import Reject, SoftTimeLimitExceeded

from forebay import create_app, current_client, errors
from forebay.tasks import chat

app = create_app("samples")
notes = redis.Redis.from_url(app.settings.shared_redis_url, socket_timeout=None, max_connections=1000)


def started(mark):
    runs = notes.incr(f"runs:{mark}")
    notes.rpush(f"started:{mark}", os.getpid())
    return runs


async def held(mark):
    while not notes.lpop(f"go:{mark}"):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@app.task(name="ask")
async def ask(prompt):
    started(prompt)
    return (await current_client().chat(prompt)).text


@app.task(name="ask_blocking")
def ask_blocking(prompt):
    started(prompt)
    return current_client().chat(prompt).text


@app.task(name="ask_in_own_loop")
def ask_in_own_loop(prompt):
    async def work():
        return (await current_client().complete(prompt)).text

    return asyncio.run(work())


@app.task(name="ask_many")
async def ask_many(prompts):
    return [reply.text for reply in await asyncio.gather(*map(current_client().chat, prompts))]


@app.task(name="catch_refusal")
async def catch_refusal():
    try:
        await current_client().chat("hot", temperature=-1)
    except errors.InvalidParameters as error:
        return error.message


@app.task(name="add")
async def add(a, b):
    return a + b


@shared_task(name="shared_total")
async def shared_total(numbers):
    await asyncio.sleep(0)
    return sum(numbers)


@app.task(name="hold")
async def hold(mark):
    """Runs until the test lets it go."""
    started(mark)
    await held(mark)
    return os.getpid()


@app.task(name="hold_thread")
def hold_thread(mark):
    started(mark)
    notes.blpop([f"go:{mark}"])
    return threading.current_thread().name


@app.task(name="note")
def note(_result, mark):
    return started(mark)


@app.task(name="whoami", bind=True)
async def whoami(self):
    async def in_child_task():
        await asyncio.sleep(0.01)
        return self.request.id

    before = self.request.id
    from_child = await asyncio.create_task(in_child_task())
    request = self.request
    return {"ids": [before, from_child, request.id], "parent": request.parent_id, **request.headers}


@app.task(name="parent")
async def parent():
    return await (await whoami.submit()).wait(timeout=30)


@app.task(name="parent_of_chat")
async def parent_of_chat(prompt):
    return await (await chat.submit(prompt)).wait(timeout=30)


@app.task(name="calls_another")
async def calls_another():
    return await add(1, 2)


@app.task(name="flaky", bind=True)
async def flaky(self, mark):
    if started(mark) < 3:
        raise self.retry(countdown=0.05)
    return self.request.retries


@app.task(name="autoretried", autoretry_for=(KeyError,), retry_kwargs={"countdown": 0})
async def autoretried(mark):
    await asyncio.sleep(0)
    return {2: "second run"}[started(mark)]


@app.task(name="requeued")
async def requeued(mark):
    if started(mark) == 1:
        raise Reject("not yet", requeue=True)
    return "second run"


@app.task(name="replaced", bind=True)
async def replaced(self):
    return self.replace(add.s(1, 1) | add.s(3))


@app.task(name="reports_progress", bind=True)
async def reports_progress(self, mark):
    self.update_state(state="PROGRESS", meta={"done": 1})
    await held(mark)
    return "done"


@app.task(name="fails")
async def fails(how):
    if how == "exit":
        sys.exit(1)
    if how == "result":
        return object()
    raise {"value": ValueError("bad value"), "cancel": asyncio.CancelledError(), "reject": Reject("no", False)}[how]


@app.task(name="fails_in_thread")
def fails_in_thread(how):
    raise ValueError(how)


@app.task(name="async_errback")
async def async_errback(request, error, traceback):
    started((await current_client().chat("async_errback")).text.split()[1])


@app.task(name="plain_errback")
def plain_errback(request, error, traceback):
    started(current_client().chat("plain_errback").text.split()[1])


@app.task(name="waits_on_many")
async def waits_on_many(count):
    if count:
        child = await hold.submit("many")
        await asyncio.gather(*(app.AsyncResult(child.id).wait() for _ in range(count)))
    return count


@app.task(name="tidies_up")
async def tidies_up():
    try:
        await asyncio.Event().wait()
    except SoftTimeLimitExceeded:
        await asyncio.sleep(0)
        return "tidied"


@app.task(name="limited", rate_limit="20/s")
async def limited():
    return "ran"


class Point(pydantic.BaseModel):
    x: int


@app.task(name="doubled", pydantic=True)
async def doubled(point: Point) -> Point:
    await asyncio.sleep(0)
    return Point(x=point.x * 2)


@app.task(name="parses_badly")
def parses_badly(answer):
    try:
        return Point.model_validate_json(answer).x
    except pydantic.ValidationError as error:
        raise RuntimeError("not a point") from error


class ClassBased(app.Task):
    name = "class_based"

    async def run(self):
        await asyncio.sleep(0)
        return threading.current_thread().name


app.register_task(ClassBased)


@app.task(name="loaded_modules")
def loaded_modules(depth=1):
    return sorted({".".join(name.split(".")[:depth]) for name in list(sys.modules)})


@app.task(name="logs")
async def logs():
    logging.getLogger("samples").warning("two\nlines")


@app.task(name="wraps_the_error")
async def wraps_the_error(prompt):
    try:
        await current_client().chat(prompt)
    except errors.InferenceError as error:
        raise RuntimeError("no answer") from error


@app.task(name="gives_up", bind=True, max_retries=0)
async def gives_up(self, prompt):
    raise self.retry()


@app.task(name="blocks_the_loop")
async def blocks_the_loop(mark):
    started(mark)
    notes.blpop([f"go:{mark}"])
