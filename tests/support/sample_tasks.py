"""A user's tasks, for the workers that tests start."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading

import pydantic
import redis
from billiard.einfo import Traceback
from celery import group, shared_task
from celery.exceptions import Reject, SoftTimeLimitExceeded

from forebay import create_app, current_client, emit, errors
from forebay.task_context.job import RunningJob
from forebay.tasks import chat
from tests.support.own_error import OverBudget

app = create_app("samples")
notes = redis.Redis.from_url(
    os.environ.get("SAMPLE_NOTES_URL", app.settings.shared_redis_url), socket_timeout=None, max_connections=1000
)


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


@app.task(name="fan_out")
def fan_out(count, *, base):
    return [job.get() for job in add.delay_many(range(count), b=base)]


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


class Unpicklable(Exception):
    def __init__(self, text, *, more):
        super().__init__(text)
        self.lock = threading.Lock()


@app.task(name="quotes", bind=True, max_retries=1, default_retry_delay=0, throws=(KeyError,))
async def quotes(self, text, way="plain"):
    """Fails in one of many ways, each of which quotes `text`."""

    async def convert():
        return float(text)

    try:
        await convert()
    except ValueError as error:
        error.add_note(text)
        if way == "retry":
            raise self.retry(exc=error) from None
        if way == "retry ours":
            raise self.retry(exc=errors.InvalidOutput(text)) from None
        if way == "orphan":
            asyncio.ensure_future(convert())  # noqa: RUF006
            await asyncio.sleep(0.01)
        raise {  # noqa: B904
            "cause": RuntimeError("no number"),
            "group": ExceptionGroup(text, [error]),
            "ours": errors.InvalidOutput(text),
            "expected": KeyError(text),
            "reject": Reject(text, requeue=False),
            "exit": SystemExit(text),
            "unpicklable": Unpicklable(text, more=1),
        }.get(way, error)


@app.task(name="quotes_in_a_hook", on_failure=lambda self, error, job_id, args, *_: int(args[0]))
def quotes_in_a_hook(text):
    return float(text)


@app.task(name="blocks_the_loop")
async def blocks_the_loop(mark):
    started(mark)
    notes.blpop([f"go:{mark}"])


@app.task(name="spins_in_a_child_task")
async def spins_in_a_child_task(mark):
    async def spin():
        started(mark)
        while not notes.exists(f"go:{mark}"):
            sum(range(100_000))

    await asyncio.create_task(spin())


@app.task(name="stuck_in_a_helper_thread")
async def stuck_in_a_helper_thread(mark):
    if started(mark) == 1:
        await asyncio.to_thread(threading.Event().wait)


@app.task(name="kills_its_worker")
async def kills_its_worker(mark, after_a_child=False):
    if after_a_child:
        await (await add.submit(1, 1)).wait()
    started(mark)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="outlives")
async def outlives(mark, runs):
    """Goes on until the job with that mark has run so often."""
    while int(notes.get(f"runs:{mark}") or 0) < runs:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@app.task(name="waits_for")
async def waits_for(job_id):
    return type(await app.AsyncResult(job_id).wait(propagate=False)).__name__


@app.task(name="hold_then_fail")
async def hold_then_fail(mark):
    await hold(mark)
    raise ValueError(mark)


@app.task(name="note_error")
def note_error(request, error, traceback, mark):
    notes.rpush(f"errors:{mark}", f"{request.id} {type(error).__name__}")
    started(mark)


@app.task(name="ask_then_retry", bind=True)
async def ask_then_retry(self, prompt):
    await current_client().chat(prompt)
    if not self.request.retries:
        raise self.retry(countdown=0)
    return "retried"


@app.task(name="ask_then_send")
async def ask_then_send(prompt):
    await current_client().chat(prompt)
    return await (await add.submit(1, 1)).wait()


@app.task(name="tree")
async def tree(depth, width):
    if not depth:
        return 1
    children = [await tree.submit(depth - 1, width) for _ in range(width)]
    return sum(await asyncio.gather(*(child.wait() for child in children)))


@app.task(name="tree_of_threads")
def tree_of_threads(depth, in_own_loop=False):
    if not depth:
        return len(current_client().chat("leaf").choices)
    children = group(tree_of_threads.s(depth - 1, in_own_loop) for _ in range(2)).delay()
    return sum(asyncio.run(child.wait()) for child in children) if in_own_loop else sum(children.get())


@app.task(name="gets_on_the_loop")
async def gets_on_the_loop():
    return (await add.submit(1, 1)).get()


@app.task(name="tidies_up_in_a_thread")
def tidies_up_in_a_thread(how):
    try:
        while how == "spin":
            sum(range(1000))
        current_client().chat("too slow")
    except SoftTimeLimitExceeded:
        return "tidied"


@app.task(name="spins_in_a_thread")
def spins_in_a_thread(mark):
    try:
        while True:
            sum(range(1000))
    finally:
        started(mark)


@app.task(name="silent", ignore_result=True)
async def silent(mark):
    return started(mark)


@app.task(name="mended")
async def mended(mark):
    """Fails until the test lets it go."""
    if not notes.exists(f"go:{mark}"):
        raise ValueError("not yet")
    return 1


@app.task(name="raises_its_own")
async def raises_its_own():
    raise OverBudget("support", spent=12)


@app.task(name="grows_its_chord", bind=True)
async def grows_its_chord(self, mark):
    self.add_to_chord(add.s(10, 10))
    await hold(mark)
    return 1


@app.task(name="slowly_limited", rate_limit="1/h")
async def slowly_limited(mark):
    return started(mark)


if "SAMPLE_RESULT_EXPIRES" in os.environ:
    app.conf.result_expires = int(os.environ["SAMPLE_RESULT_EXPIRES"])
app.conf.beat_schedule = {"tick": {"task": "silent", "args": ["tick"], "schedule": 0.2, "options": {"lane": "batch"}}}


@app.task(name="resists_its_time_limit")
async def resists_its_time_limit(fails):
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        if fails:
            raise ValueError("in the tidying up") from None


@app.task(name="tree_by_to_thread")
async def tree_by_to_thread(depth):
    return await asyncio.to_thread((await tree_by_to_thread.submit(depth - 1)).get) if depth else 1


@app.task(name="stream_awaited")
async def stream_awaited(prompt):
    child = await chat.submit(prompt, stream=True, max_tokens=2)
    streams = (current_client().stream(prompt, max_tokens=2), child.stream())
    texts = ["".join([chunk.text async for chunk in stream]) for stream in streams]
    return texts + [reply.text for reply in await current_client().many([prompt] * 2, max_tokens=2)]


@app.task(name="stream_blocking")
def stream_blocking(prompt):
    streams = (current_client().stream(prompt, max_tokens=2), chat.delay(prompt, stream=True, max_tokens=2).stream())
    texts = ["".join(chunk.text for chunk in stream) for stream in streams]
    return texts + [reply.text for reply in current_client().many([prompt] * 2, max_tokens=2)]


@app.task(name="dawdle_over_a_stream")
def dawdle_over_a_stream(mark):
    for _ in current_client().stream(mark):
        started(mark)
        notes.blpop([f"go:{mark}"])


@app.task(name="abandon_a_stream")
async def abandon_a_stream(prompt, chunks):
    async with current_client().stream(prompt) as stream:
        for _ in range(chunks):
            await anext(stream)


@app.task(name="count_held_jobs")
async def count_held_jobs():
    gc.disable()
    return sum(isinstance(each, RunningJob) for each in gc.get_objects())


@app.task(name="count_copied_tracebacks")
async def count_copied_tracebacks():
    gc.disable()
    return sum(type(each) is Traceback for each in gc.get_objects())


@app.task(name="sends_then_holds")
async def sends_then_holds(mark, how):
    """Sends two children, and then runs until the test lets it go."""
    prompts = [f"{mark} child"] * 2
    if how == "one by one":
        children = [await chat.submit(prompt) for prompt in prompts]
    elif how == "many":
        children = await asyncio.to_thread(chat.delay_many, prompts)
    elif how == "group":
        children = (await asyncio.to_thread(group(chat.s(prompt) for prompt in prompts).delay)).results
    elif how == "chain":
        children = [await asyncio.to_thread((chat.si(prompts[0]) | chat.si(prompts[1])).delay)]
    else:
        children = [await asyncio.to_thread((group(chat.s(prompt) for prompt in prompts) | note.s("body")).delay)]
    started(mark)
    await held(mark)
    return [await child.wait(timeout=30) for child in children]


@app.task(name="sends_then_retries", bind=True)
async def sends_then_retries(self, prompt):
    await (await chat.submit(prompt)).wait(timeout=30)
    if not self.request.retries:
        raise self.retry(countdown=0)


@app.task(name="sends_by_its_run")
async def sends_by_its_run(mark):
    """Its chain and chord begin alike in each run, and go on differently."""
    run = int(notes.get(f"runs:{mark}") or 0) + 1
    steps = await asyncio.to_thread((add.s(1, 1) | add.s(100 * run)).delay)
    parts = group(add.s(number, 1) for number in range(run + 1))
    total = await asyncio.to_thread((parts | app.signature("shared_total")).delay)
    started(mark)
    await held(mark)
    return [await steps.wait(timeout=30), await total.wait(timeout=30)]


@app.task(name="sends_then_requeues")
async def sends_then_requeues(prompt):
    await (await chat.submit(prompt)).wait(timeout=30)
    if started(prompt) == 1:
        raise Reject(requeue=True)


@app.task(name="answers_aloud")
async def answers_aloud(mark, question, holds=False):
    run = started(mark)
    emit({"sources": ["a.txt"], "run": run})
    async for chunk in current_client().stream(question):
        emit(chunk)
    if holds and run == 1:
        await asyncio.Future()
    return "done"


@app.task(name="counts_aloud", bind=True)
def counts_aloud(self, count, text="", then=None):
    for number in range(0 if then == "retry silently" and self.request.retries else count):
        emit(text or f"{number} ")
    if then == "fail":
        raise ValueError("after the chunks")
    if then and not self.request.retries:
        raise self.retry(countdown=0)
    return "counted"


@app.task(name="calls_a_builtin")
def calls_a_builtin(prompt):
    return chat(prompt)
