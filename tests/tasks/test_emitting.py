"""A task of one's own streams to whoever reads its job."""

import asyncio

import pytest

from forebay import emit, errors, gather
from forebay.queue.producer import segments_key


def text_in(chunks):
    text = ""
    for chunk in chunks:
        text = "" if chunk.restarted else text + chunk.text
    return text


def test_chunks_arrive_while_the_task_runs_and_start_again_after_its_worker_dies(cell):
    worker = cell.start_worker(lease_seconds=1)
    job = cell.task("answers_aloud", "m", "Name a river.", holds=True).delay()
    stream, chunks = iter(job.stream(timeout=30)), []
    while not (chunks and chunks[-1].finish_reason):
        chunks.append(next(stream))
    first_text = text_in(chunks)
    assert (chunks[0].data, job.locate()) == ({"sources": ["a.txt"], "run": 1}, "running")

    worker.kill()
    cell.start_worker(lease_seconds=1)
    restart, sources, *rest = stream

    assert (restart.restarted, sources.data["run"]) == (True, 2)
    assert "Name a river." in first_text
    assert text_in([*chunks, restart, *rest]) == first_text == gather([*chunks, restart, sources, *rest]).text
    assert job.get() == "done"


def test_a_plain_task_streams_in_order_to_any_number_of_readers_and_late_ones_get_the_result(cell):
    cell.start_worker()
    job = cell.task("counts_aloud", 5000).delay()

    async def read():
        return [chunk async for chunk in job.stream(timeout=30)]

    expected = "".join(f"{number} " for number in range(5000))
    assert text_in(job.stream(timeout=30)) == text_in(asyncio.run(read())) == expected
    assert 0 < cell.redis.client.ttl(segments_key(job.id)) <= 60
    cell.redis.client.delete(segments_key(job.id))
    assert [chunk.text for chunk in job.stream()] == ["counted"]


@pytest.mark.parametrize(("then", "expected"), [("retry", "0 1 "), ("retry silently", "counted")])
def test_the_chunks_of_a_run_that_asked_for_a_retry_do_not_stand(cell, then, expected):
    cell.start_worker()
    job = cell.task("counts_aloud", 2, then=then).delay()
    job.get(timeout=30)

    assert text_in(job.stream(timeout=30)) == expected


def test_a_stream_ends_with_the_tasks_error_and_what_a_job_may_emit_is_bounded(cell):
    cell.start_worker()
    stream = iter(cell.task("counts_aloud", 2, then="fail").delay().stream(timeout=30))

    assert [next(stream).text, next(stream).text] == ["0 ", "1 "]
    with pytest.raises(ValueError, match="after the chunks"):
        next(stream)
    with pytest.raises(errors.InvalidJob, match="64 MiB"):
        cell.task("counts_aloud", 65, "x" * 2**20).delay().get(timeout=30)


def test_emit_says_what_it_takes_and_where():
    with pytest.raises(errors.ConfigurationError, match="inside a task"):
        emit("hello")
    with pytest.raises(errors.InvalidJob, match="JSON value"):
        emit({1, 2})
