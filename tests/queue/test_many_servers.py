"""A model with so many servers that most claims read only the least loaded."""

from collections import Counter

import pytest

from forebay.queue.records import ServerSet
from tests.queue.support import CHAT, Worker, commands_of, enqueue, job
from tests.queue.test_placement import about

SERVERS = tuple(f"http://gpu-{n}" for n in range(100))
MANY = {"rules": {CHAT: ServerSet(SERVERS)}}
_KEEP_SURVEYS = """
local surveys, now = cmsgpack.unpack(redis.call('HGET', KEYS[1], 'surveys')), redis.call('TIME')
for id, survey in pairs(surveys) do
  survey[1] = now[1] * 1000 + math.floor(now[2] / 1000) + 45
  redis.call('PERSIST', 'forebay:v2:loads:' .. id)
end
redis.call('HSET', KEYS[1], 'surveys', cmsgpack.pack(surveys))
"""


@pytest.fixture
def worker(client):
    """Before each of its calls the last survey is made fresh, so that few of them make another."""
    worker = Worker(client, "w")
    steps = worker.steps

    def fresh_steps():
        while True:
            if client.hexists("forebay:v2:records", "surveys"):
                client.eval(_KEEP_SURVEYS, 1, "forebay:v2:records")
            yield next(steps)

    worker.steps = fresh_steps()
    return worker


@pytest.mark.parametrize("weights", [{}, dict.fromkeys(SERVERS[:50], 3)], ids=["equal", "weighted"])
def test_small_claims_fill_the_servers_by_their_weights(client, worker, weights):
    enqueue(client, *(job(f"j{n}") for n in range(400)))

    leases = [lease for _ in range(80) for lease in worker.claim(5, server_weights=weights, **MANY).leases]

    assert Counter(lease.server for lease in leases) == {
        each: 2 * weights.get(each, 1) if weights else 4 for each in SERVERS
    }


def test_the_one_server_with_room_is_found_and_critical_jobs_find_the_headroom_of_full_ones(client, worker):
    limits = {"cap": 3, "headroom": 1, **MANY}
    enqueue(client, *(job(f"j{n}") for n in range(300)))
    leases = worker.claim(300, **limits).leases
    assert (len(leases), worker.ids(**limits)) == (200, [])

    for ended in leases[::37]:
        assert [lease.server for lease in worker.answer_and_claim([ended], **limits).claim.leases] == [ended.server]
    enqueue(client, *(job(f"c{n}", "critical") for n in range(101)))

    assert sorted(lease.server for lease in worker.claim(300, **limits).leases) == sorted(SERVERS)


def test_a_request_goes_to_the_server_that_has_its_prefix_though_others_are_emptier(client, worker):
    enqueue(client, about("a", 0))
    (first,) = worker.claim(**MANY).leases
    enqueue(client, about("a", 1))

    assert [lease.server for lease in worker.claim(**MANY).leases] == [first.server]


def test_a_call_reads_few_of_the_servers(client, worker):
    enqueue(client, *(job(f"j{n}") for n in range(300)))
    leases = worker.claim(300, cap=2, **MANY).leases

    def cost_of(lease):
        commands = commands_of(client, lambda: worker.answer_and_claim([lease], cap=2, **MANY))
        return commands, client.ttl(client.keys("forebay:v2:loads:*")[0])

    # A survey would have given the loads an expiry again.
    commands, expiry = min(map(cost_of, leases[:10]))
    assert commands < 55
    assert expiry == -1
