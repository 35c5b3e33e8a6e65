"""`delay_many`."""

import json
import time
from contextlib import closing

import numpy
import pytest
from celery import signals

from forebay import create_app, errors
from forebay.tasks import chat
from tests.support.cell import text_of
from tests.support.relay import Relay
from tests.support.stored import job_message, job_record


def stored(cell, job):
    return job_record(cell.redis.client, job.id) | {"message": job_message(cell.redis.client, job.id).decode()}


def test_each_item_gets_its_own_answer_in_order(cell):
    jobs = chat.delay_many((f"prompt{number}" for number in range(600)), max_tokens=2)
    cell.start_worker()

    assert [text_of(job.get(timeout=60)) for job in jobs] == [f"prompt{number}" for number in range(600)]
    assert {request.body["max_tokens"] for request in cell.simulator.requests} == {2}
    assert chat.delay_many([]) == []


def test_a_copy_is_stored_as_celery_would_have_stored_it(cell):
    request = {"model": "other", "messages": [{"role": "user", "content": 'é "id": \\ %b ' * 50}]}
    options = {"tenant": "a:b", "lane": "batch", "max_tokens": 7}
    _, copied = chat.delay_many(["first", request], keys=["one", "two"], **options)
    as_copy = stored(cell, copied)
    cell.app.control.purge()
    copied.forget()

    sent = chat.delay(request, key="two", **options)
    as_sent = stored(cell, sent)
    cell.app.control.purge()

    del as_copy["groups"], as_copy["batch"]
    for fields in (as_copy, as_sent):
        fields["message"] = json.loads(fields["message"])
        del fields["since"], fields["sequence"], fields["message"]["properties"]["delivery_tag"]
    assert (copied.id, as_copy) == (sent.id, as_sent)


def test_with_keys_the_same_call_gives_the_same_jobs_and_other_arguments_conflict(cell):
    first = chat.delay_many(["a", "b", "c"], keys=["1", "2", "3"])

    assert chat.delay_many(["a", "b", "c"], keys=["1", "2", "3"]) == first
    with pytest.raises(errors.KeyConflict) as raised:
        chat.delay_many(["a", "changed", "new"], keys=["1", "2", "4"])
    assert raised.value.accepted == first[:1]
    assert cell.app.control.purge() == 3


@pytest.mark.parametrize(
    ("items", "keys", "error", "accepted"),
    [
        (["a", "b", "", "d"], None, errors.InvalidParameters, 2),
        (["a", {"messages": [{"role": "user", "content": "b"}], "extra": {1}}], None, errors.InvalidJob, 1),
        (["a", "b"], ["1"], errors.InvalidJob, 1),
        (["a"], ["1", "2"], errors.InvalidJob, 1),
        (["a", "b"], ["1", None], errors.InvalidJob, 1),
        ((str(1 // number) for number in (1, 1, 0)), None, ZeroDivisionError, 2),
    ],
)
def test_it_stops_at_a_bad_item_and_says_which_jobs_were_accepted(cell, items, keys, error, accepted):
    with pytest.raises(error, match=f"stopped at index {accepted}") as raised:
        chat.delay_many(items, keys=keys)

    assert [job.locate() for job in raised.value.accepted] == ["waiting"] * accepted
    assert cell.app.control.purge() == accepted


def test_a_string_is_not_taken_for_a_list_of_letters(cell):
    with pytest.raises(errors.InvalidJob, match="a list of items"):
        chat.delay_many("Name a river.")


def test_a_full_queue_takes_nothing_after_the_first_job_that_it_refuses(cell):
    with create_app(redis_url=cell.url, capacity={"bytes": 20_000}) as app, closing(app.backend.client):
        with pytest.raises(errors.QueueFull) as raised:
            chat.delay_many(["x" * 10_000, "y" * 10_000, "small enough"])

        assert len(raised.value.accepted) == app.control.purge() == 1


def test_a_signals_handler_and_a_router_see_each_job(cell):
    def stamp(headers, body, **_):
        headers["request_id"] = body[0][0]["messages"][0]["content"]

    signals.before_task_publish.connect(stamp)
    try:
        stamped = chat.delay_many(["a", "b"])
    finally:
        signals.before_task_publish.disconnect(stamp)
    assert [json.loads(stored(cell, job)["message"])["headers"]["request_id"] for job in stamped] == ["a", "b"]

    with create_app(redis_url=cell.url) as app, closing(app.backend.client):
        app.conf.task_routes = [lambda name, args, *_, **__: {"queue": args[0]["messages"][0]["content"]}]
        routed = chat.delay_many(["left", "right"])
        assert [stored(cell, job)["queue"] for job in routed] == ["left", "right"]
    cell.app.control.revoke([job.id for job in stamped + routed])


def test_a_task_of_ones_own_can_be_sent_so_from_a_producer_and_from_a_task(cell):
    @cell.app.task(name="fan_out", shared=False)
    def fan_out(count, *, base): ...

    with pytest.raises(TypeError):
        fan_out.delay_many([1])
    jobs = fan_out.delay_many([2, 3], base=10, tenant="t")
    cell.start_worker()

    assert [job.get(timeout=60) for job in jobs] == [[10, 11], [10, 11, 12]]


def test_a_lost_reply_doubles_no_job(cell):
    with Relay(cell.redis) as relay, create_app(redis_url=relay.url) as app, closing(app.backend.client):
        is_lost = relay.lose("enqueue")

        jobs = chat.delay_many(["a", "b", "c"])

        assert is_lost.wait(10)
        assert len(jobs) == app.control.purge() == 3


def test_the_jobs_of_a_slow_source_do_not_wait_for_its_end(cell):
    def source():
        while not cell.redis.client.hget("forebay:v2:counts", "backlog:forebay"):
            yield "a"
            time.sleep(0.05)

    assert len(chat.delay_many(source())) == cell.app.control.purge() < 256


def test_an_integer_is_the_same_key_as_its_digits(cell):
    cell.start_worker()
    jobs = chat.delay_many(["a", "b", "c"], keys=numpy.arange(3))

    assert [job.id for job in jobs] == [
        chat.delay("a", key=0).id,
        chat.delay("b", key="1").id,
        chat.delay("c", key=2).id,
    ]
    assert [text_of(job.get(timeout=30)) for job in jobs] == ["a", "b", "c"]
    for key in (True, 1.5, 10**5000):
        with pytest.raises(errors.InvalidJob, match="text or an integer"):
            chat.delay("a", key=key)
