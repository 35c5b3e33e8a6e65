"""`forebay why` and `forebay tenant`."""

import pytest

from forebay.queue.admin import controls
from forebay.queue.admin.explain import explain, read_position
from forebay.tasks import chat
from tests.queue.support import CHAT, WAY, Worker, enqueue, sized
from tests.support.processes import eventually


def causes(cell, job):
    return [reason.cause for reason in explain(cell.redis.client, job.id).reasons]


def test_why_names_the_lane_the_share_the_stock_and_what_is_ahead(cell):
    cell.simulator.set(first_token_seconds=0.2)
    cell.start_worker(admission__max_requests=2, tenants__rival__weight=3)
    done = [chat.delay("x", tenant=name, lane="batch") for name in ("rival", "[b]mine") * 3]
    assert all(job.get(timeout=10) for job in done)
    cell.simulator.set(fault="hang")
    urgent = [chat.delay("x") for _ in range(6)]
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 2)
    rivals = [chat.delay("x", tenant="rival", lane="batch") for _ in range(50)]
    mine = [chat.delay("x", tenant="[b]mine", lane="batch") for _ in range(20)]

    eventually(lambda: causes(cell, mine[9]) == ["stock", "lane", "share"])
    report, (status, text) = cell.report("why", mine[9].id), cell.command("why", mine[9].id)

    assert report["ahead"] == {"higher_lanes": 4, "own_tenant": 9, "other_tenants": 30}
    assert report["starts_in_seconds"] > 44 * 0.1
    assert status == 0
    assert all(
        part in text for part in ("tenant [b]mine", "2 requests in flight", "25.0%", "about 43 jobs", "start in")
    )
    assert "is running" in cell.command("why", urgent[0].id)[1]
    assert "has ended as SUCCESS" in cell.command("why", done[0].id)[1]
    assert cell.command("why", "mistyped")[0] == 1
    cell.simulator.set(fault="none", first_token_seconds=0)
    assert all(job.get(timeout=30) for job in (*rivals, *mine))


def test_why_names_each_other_thing_that_a_job_can_wait_for(cell):
    client, simulator = cell.redis.client, cell.simulator
    simulator.set(poison="poison")
    first = chat.delay("x")
    controls.pause("forebay", is_paused=True).run(client)
    assert causes(cell, first) == ["pause", "no_worker"]
    assert "It cannot start until" in cell.command("why", first.id)[1]
    controls.pause("forebay", is_paused=False).run(client)
    cell.start_worker(concurrency=2, retry__waits="600", models__absent__lane="batch")

    waiting = {"no_server": chat.delay("x", model="absent"), "retry": chat.delay("poison")}
    waiting["delay"] = chat.apply_async(["x"], countdown=600)
    for cause, job in waiting.items():
        eventually(lambda cause=cause, job=job: causes(cell, job) == [cause])
    assert 400 < explain(client, waiting["retry"].id).starts_in_seconds < 800

    simulator.set(fault="hang")
    assert cell.command("tenant", "set", "capped", "--new", "--max-in-flight", "1")[0] == 0
    capped = [chat.delay("x", tenant="capped") for _ in range(2)]
    eventually(lambda: causes(cell, capped[1]) == ["cap"])
    others = [chat.delay("x") for _ in range(2)]
    eventually(lambda: "slots" in causes(cell, others[1]))
    cell.app.control.revoke([job.id for job in (*waiting.values(), *capped, *others)])


@pytest.mark.parametrize("job_id", ["default-a-150", "default-b-20", "batch-a-5", "batch-b-90"])
def test_what_is_said_to_be_ahead_is_about_what_goes_first(redis_server, job_id):
    client = redis_server.client
    worker = Worker(client, "w", tenants={"a": {"weight": 3}}, scheduling={"shares": {"batch": 0.1}})
    for lane in ("default", "batch"):
        for tenant, tokens in (("a", 10), ("b", 20)):
            enqueue(client, *(sized(f"{lane}-{tenant}-{n}", tokens, lane, tenant) for n in range(300)))

    ahead = sum(read_position(job_id, {CHAT.encode(): WAY}).run(client).ahead())

    assert ahead == pytest.approx([lease.id for lease in worker.work(1200, at_once=50)].index(job_id), rel=0.25)


def test_tenant_sets_lists_and_unsets(cell):
    assert "No tenant" in cell.command("tenant", "list")[1]
    job = chat.delay("x", tenant="a:b")

    status, text = cell.command("tenant", "set", "a:b", "--weight", "2.5", "--max-backlog", "1", "--max-in-flight", "4")
    assert (status, text.splitlines()[1].split()) == (0, ["a:b", "2.5", "4", "1", "1", "0", "0"])
    cell.command("tenant", "set", "a:b", "--weight", "none")

    (tenant,) = cell.report("tenant", "list")["tenants"]
    assert (tenant["weight"], tenant["max_backlog"], tenant["backlog"]) == (1, 1, 1)
    job.revoke()


@pytest.mark.parametrize("flags", [[], ["--weight", "0"], ["--weight", "nan"], ["--max-in-flight", "1.5"]], ids=str)
def test_tenant_refuses_what_is_no_term(cell, flags):
    status, text = cell.command("tenant", "set", "a", *flags)

    assert (status, (flags or ["--weight"])[0] in text) == (2, True)


def test_why_finds_a_job_among_more_tenants_than_it_reads(redis_server):
    enqueue(redis_server.client, *(sized(f"j{n}", 10, tenant=f"t{n:04}") for n in range(1200)))

    assert explain(redis_server.client, "j1150").ahead["other_tenants"] == 1000


def test_why_says_that_a_running_task_may_wait_for_a_server(cell):
    cell.simulator.set(fault="hang")
    cell.start_worker(admission__max_requests=1)
    chat.delay("x")
    cell.simulator.wait_until(lambda: cell.simulator.in_flight)

    task = cell.task("ask", "x").delay()

    eventually(lambda: causes(cell, task) == ["stock"])
    cell.simulator.set(fault="none")
    task.get(timeout=10)


@pytest.mark.slow
def test_terms_for_a_tenant_that_was_never_seen_have_to_be_meant(cell):
    cell.command("tenant", "key", "support")
    cell.start_worker()
    chat.delay("x", tenant="archive").get(timeout=30)
    cell.until_idle()

    def set_budget(name, *flags, **settings):
        return cell.command("tenant", "set", name, "--token-budget", "100", *flags, **settings)

    status, text = set_budget("suport")
    assert (status, "Did you mean 'support'?" in text, cell.report("tenant", "list")["tenants"]) == (2, True, [])
    allowed = [set_budget("archive"), set_budget("sales", "--new"), set_budget("sales")]
    assert [status for status, _ in (*allowed, set_budget("ops", tenants__ops__models="m"))] == [0] * 4


def test_a_job_says_its_place_in_line_and_when_it_should_start(cell):
    cell.simulator.set(output_tokens=5, token_seconds=0.02)
    cell.start_worker(concurrency=1)
    jobs = chat.delay_many([f"p{n}" for n in range(200)])
    jobs[3].get(timeout=30)

    said = eventually(lambda: (said := jobs[150].why()).starts_in_seconds and said)
    assert 100 < said.position < 148
    assert said.position == sum(said.ahead.values()) + 1
    assert "It should start in about" in str(said)
    assert (jobs[0].why().stage, jobs[0].why().position) == ("ended", None)
    jobs.batch.cancel()
