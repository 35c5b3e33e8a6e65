import pytest

from forebay import errors
from forebay.queue import consumer
from forebay.queue.admin import dead_letters
from forebay.queue.records import Cause, JobCommit, Retention
from forebay.tasks import chat
from tests.queue.support import Worker, enqueue, job
from tests.support.cell import text_of
from tests.support.processes import eventually


def test_a_letter_keeps_the_job_its_error_and_its_attempts_and_shows_the_prompt_only_on_request(cell):
    cell.simulator.set(poison="private")
    cell.start_worker(retry__waits="0,0")
    failed = chat.apply_async(["private \x1b[2J"], tenant="support", lane="batch", key="k")
    chat.delay("fine").get(timeout=10)
    cell.until_idle()

    (letter,) = cell.report("dead")["letters"]
    assert letter | {"failed_at": 0, "bytes": 0} == {
        "id": failed.id,
        "failed_at": 0,
        "task": "forebay.chat",
        "queue": "forebay",
        "tenant": "support",
        "lane": "batch",
        "attempts": 3,
        "deaths": 0,
        "bytes": 0,
        "error": "InternalError",
        "message": "The server answered 500",
    }
    for command in (["dead"], ["dead", "show", failed.id], ["dead", "show", failed.id, "--json"]):
        status, output = cell.command(*command)
        assert (status, failed.id in output, "private" in output) == (0, True, False)
    output = cell.command("dead", "show", failed.id, "--prompt")[1]
    assert (output.count("private"), "\x1b" in output) == (2, False)

    cell.simulator.set(poison=None)
    new_id = cell.report("dead", "retry", failed.id)["retried"][failed.id]
    assert text_of(cell.app.AsyncResult(new_id).get(timeout=10)).startswith("private")
    with pytest.raises(errors.InternalError):
        cell.app.AsyncResult(failed.id).get(timeout=10)
    assert [cell.command("dead", verb, failed.id)[0] for verb in ("retry", "show", "purge")] == [1, 1, 1]


def test_a_retried_step_takes_the_rest_of_its_chain_along(cell):
    cell.start_worker()
    last = (cell.task("mended", "a") | cell.task("add", 1) | cell.task("note", "last")).delay()
    cell.until_idle()
    cell.let_go("a")

    assert cell.command("dead", "retry", "--task", "mended")[0] == 0

    cell.wait_for_start("last")
    assert last.state == "FAILURE"


@pytest.mark.slow
def test_letters_are_chosen_by_id_tenant_task_or_error_and_go_with_forget(cell):
    cell.start_worker()
    jobs = [
        cell.task("fails", "value").apply_async(tenant="a", ignore_result=True),
        cell.task("fails", "value").apply_async(tenant="b"),
        cell.task("gives_up", "private").apply_async(tenant="b"),
        chat.delay("hot", temperature=-1),
        chat.delay("hot", temperature=-1),
    ]
    cell.until_idle()
    jobs.pop().forget()

    assert [cell.report("dead", "list", *flags)["total"] for flags in ([], ["--error", "ValueError"])] == [4, 2]
    assert (
        "2 of 4 dead letters, of which these are the newest 1" in cell.command("dead", "--tenant", "b", "--limit", 1)[1]
    )
    assert "in fails" in cell.command("dead", "show", jobs[0].id)[1]
    assert "private" not in str(cell.report("dead"))
    assert [cell.command("dead", "purge", *bad)[0] for bad in ([], ["--all", "id"], [""])] == [2, 2, 2]
    assert cell.report("dead", "--tenant", "b", "purge", "--task", "fails")["purged"] == 1
    assert cell.command("dead", "--redis-url", cell.url, "purge", jobs[0].id, redis_url="")[0] == 0
    assert set(cell.letters()) == {jobs[2].id, jobs[3].id}
    assert cell.report("dead", "purge", "--all")["purged"] == 2
    assert not [key for key in cell.redis.queue_keys() if key.startswith("dead")]


def fail(client, retention, sizes):
    worker = Worker(client, "w")
    worker.join(retention=retention)
    for number, size in enumerate(sizes):
        new = job(f"{number:04}")
        new.message = b"x" * size
        enqueue(client, new)
        worker.finish(JobCommit(worker.claim().leases[0], cause=Cause("Error", "why")))
    return {
        letter.id: len(dead_letters.read_dead_letter(client, letter.id).message)
        for letter in dead_letters.all_dead_letters(client)
    }


@pytest.mark.parametrize(
    ("most_jobs", "sizes", "kept"),
    [
        (2, [1, 2, 3], {"0001": 2, "0002": 3}),
        (0, [1], {}),
        (9, [4000, 4000, 4000], {"0001": 4000, "0002": 4000}),
        (9, [10, 6000], {"0000": 10, "0001": 0}),
    ],
)
def test_letters_are_bounded_in_number_and_size(redis_server, most_jobs, sizes, kept):
    assert fail(redis_server.client, Retention(60, 60, most_jobs, 10_000), sizes) == kept


def test_letters_expire_with_no_worker_left(redis_server):
    client = redis_server.client
    assert fail(client, Retention(60, 1, 9, 10_000), [1])
    consumer.leave("w").run(client)

    eventually(lambda: not [key for key in redis_server.queue_keys() if key.startswith("dead")])
