from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from forebay.fleet.placement.models import Allocation, Cluster, GpuRequest, Node, Pod, ReplicaRange, ScoreParts
from forebay.fleet.placement.planner import plan
from forebay.fleet.resources.pool import Weights

WEIGHTS = ScoreParts(**dict(Weights()))
SPOT, ON_DEMAND, RESERVED = ({"rank": (rank, 0), "is_preemptible": rank < 1000} for rank in (10, 100, 1000))


def site(name, *nodes, **fields):
    return Cluster(
        name, [Node(f"n{number}", "gpu", gpus, ["pool"]) for number, gpus in enumerate(nodes)], ["pool"], **fields
    )


def claim(key, gpus=1, needed=1, **fields):
    return GpuRequest(key, "pool", "account", gpus, needed, needed, WEIGHTS, {}, ["", "eu"])._replace(**fields)


def floors(sites, *claims, quota=1000):
    outcomes = plan(sites, claims, {"account": quota})
    return {key: {cluster: grant.floor for cluster, grant in each.grants.items()} for key, each in outcomes.items()}


def running(*nodes):
    return Allocation(len(nodes), len(nodes), [Pod(f"pod-{number}", node) for number, node in enumerate(nodes)])


def test_each_part_of_the_score_can_decide_and_its_weight_turns_it_off():
    cases = {
        "headroom": ([site("a", 8), site("b", 8, 8)], {}),
        "cache_hit": ([site("a", 8), site("b", 8)], {"cached_at": ["b"]}),
        "locality": ([site("a", 8), site("b", 8, region="eu")], {"preferred_regions": ["eu"]}),
        "fragmentation": ([site("a", 8), site("b", 6, 2)], {}),
        "cost": ([site("a", 8), site("b", 8, cost=0.5)], {}),
        "spread": ([site("a", 10), site("b", 8)], {"needed": 2, "held": {"a": running("n0")}}),
    }
    assert tuple(cases) == ScoreParts._fields
    for part, (sites, fields) in cases.items():
        assert "b" in floors(sites, claim("x", 2, **fields))["x"], part
        assert "b" not in floors(sites, claim("x", 2, weights=WEIGHTS._replace(**{part: 0}), **fields))["x"], part


def test_every_cluster_that_is_ruled_out_says_why():
    sites = [
        site("cut-up", 3, 3),
        site("far", 8, region="us"),
        site("gone", 8, is_lost=True),
        site("other", 8)._replace(pools=[]),
        site("stuck", 8),
    ]

    outcome = plan(sites, [claim("x", 4, barred_at=["stuck"])], {"account": 8})["x"]

    assert outcome.grants == {}
    assert [verdict.why_not for verdict in outcome.verdicts] == [
        "no node has 4 free GPUs",
        "the policy does not allow its region 'us'",
        "its agent is silent",
        "it is not in the pool pool",
        "its scheduler lately found no node for this endpoint",
    ]


def test_preemption_takes_free_room_first_then_the_lowest_tier_and_no_more_than_it_needs():
    spot = claim("spot", 2, 4, held={"a": running(*["n0"] * 4)}, **SPOT)
    on_demand = claim("on-demand", 8, held={"b": running("n0")}, **ON_DEMAND)
    sites = [site("a", 8), site("b", 8)]

    assert floors([*sites, site("c", 4)], spot, on_demand, claim("new", 4, **RESERVED))["new"] == {"c": 1}
    assert floors(sites, spot, on_demand, claim("new", 4, **RESERVED)) == {
        "spot": {"a": 2},
        "on-demand": {"b": 1},
        "new": {"a": 1},
    }
    assert floors(sites, spot, on_demand, claim("new", 4, may_preempt=False, **RESERVED))["new"] == {}
    assert floors(sites, spot, on_demand, claim("new", 4, **SPOT))["new"] == {}


def test_a_victim_stays_out_of_the_cluster_until_whoever_preempted_it_has_a_pod():
    def victim_beside(held):
        return floors([site("a", 2, 1)], claim("new", 2, held={"a": held}, **RESERVED), claim("victim", **SPOT))[
            "victim"
        ]

    assert victim_beside(Allocation(1, 1, [], has_preempted=True)) == {}
    assert victim_beside(running("n0")._replace(has_preempted=True)) == {"a": 1}


def test_an_endpoint_whose_pod_found_no_node_does_not_preempt_there_again():
    spot = claim("spot", 8, held={"a": running("n0")}, **SPOT)

    assert floors([site("a", 8)], spot, claim("new", failed_at=["a"], **RESERVED)) == {"spot": {"a": 1}, "new": {}}


def test_a_victim_preempts_in_its_turn():
    spot = claim("spot", 4, held={"small": running("n0")}, **SPOT)
    on_demand = claim("on-demand", 4, held={"large": running("n0")}, **ON_DEMAND)

    placed = floors([site("small", 4), site("large", 8)], spot, on_demand, claim("new", 8, **RESERVED))

    assert placed == {"spot": {}, "on-demand": {"small": 1}, "new": {"large": 1}}


def test_room_to_grow_is_given_up_for_a_replica_that_is_needed_but_a_running_extra_is_not():
    def ceiling_beside_a_newcomer(pods):
        grower = claim("grower", 2, most=4, held={"a": Allocation(1, 4, running(*["n0"] * pods).pods)}, **ON_DEMAND)
        outcomes = plan([site("a", 8)], [grower, claim("new", 4, **ON_DEMAND)], {"account": 100})
        return outcomes["grower"].grants["a"].ceiling, outcomes["new"].grants, outcomes["grower"].losses

    assert ceiling_beside_a_newcomer(1) == (2, {"a": ReplicaRange(1, 1)}, [])
    assert ceiling_beside_a_newcomer(3) == (4, {}, [])


def test_a_replica_stays_on_a_silent_cluster_only_if_it_has_nowhere_to_go():
    old = claim("x", 8, 2, held={"a": running("n0", "n1")})

    assert floors([site("a", 8, 8, is_lost=True), site("b", 8, is_doubtful=True)], old) == {"x": {"a": 2}}
    assert floors([site("a", 8, 8, is_lost=True), site("b", 8)], old) == {"x": {"a": 1, "b": 1}}
    assert floors([site("a", 8, 8, is_lost=True), site("b", 8, 8)], old) == {"x": {"b": 2}}


SITES = st.lists(st.tuples(st.lists(st.integers(0, 8), max_size=3), st.sampled_from(["", "eu", "us"])), max_size=4).map(
    lambda drawn: [site(f"c{number}", *nodes, region=region) for number, (nodes, region) in enumerate(drawn)]
)
WISH = st.tuples(
    st.sampled_from([1, 2, 3, 4, 8]), st.integers(1, 3), st.integers(0, 2), st.sampled_from([SPOT, ON_DEMAND, RESERVED])
)


def can_pack(sizes, nodes):
    if not sizes:
        return True
    first, *rest = sizes
    return any(
        can_pack(rest, [*nodes[:at], free - first, *nodes[at + 1 :]])
        for at, free in enumerate(nodes)
        if free >= first and free not in nodes[:at]
    )


def schedule(sites, claims, outcomes, extras):
    """As a cluster would: evict, shrink, and then put new pods on the emptiest node. Some may find none."""
    free = {(each.name, node.name): node.gpus for each in sites for node in each.nodes}
    kept = {}
    for each in claims:
        gone = {loss.pod for loss in outcomes[each.key].losses}
        for cluster, grant in outcomes[each.key].grants.items():
            pods = [pod for pod in each.held.get(cluster, Allocation(0, 0)).pods if pod.name not in gone][
                : grant.ceiling
            ]
            kept[each.key, cluster] = pods
            for pod in pods:
                free[cluster, pod.node] -= each.gpus
    assert min(free.values(), default=0) >= 0
    after = []
    for each in claims:
        held = {}
        for cluster, grant in outcomes[each.key].grants.items():
            pods = kept[each.key, cluster]
            for _ in range(min(grant.floor + extras, grant.ceiling) - len(pods)):
                emptiest = max((place for place in free if place[0] == cluster), key=free.get)
                if free[emptiest] >= each.gpus:
                    free[emptiest] -= each.gpus
                    pods.append(Pod(f"{cluster}-{max((len(pod.name) for pod in pods), default=0) * '.'}", emptiest[1]))
            held[cluster] = Allocation(*grant, pods, cluster in outcomes[each.key].preempted_at)
        after.append(each._replace(held=held))
    return after


@settings(max_examples=300)
@given(SITES, st.lists(st.lists(WISH, max_size=3), min_size=1, max_size=3), st.integers(0, 6), st.integers(0, 2))
def test_plans_fit_the_nodes_and_the_quota_respect_the_tiers_and_come_to_rest(sites, waves, slack, extras):
    claims = []
    for wave in [*waves, *[[]] * 6]:
        claims += [
            claim(f"e{len(claims) + number}", gpus, needed, most=needed + more, **tier)
            for number, (gpus, needed, more, tier) in enumerate(wave)
        ]
        quota = {"account": sum(each.gpus * each.needed for each in claims) + slack}
        outcomes = plan(sites, claims, quota)

        assert outcomes == plan(sites[::-1], claims, quota)
        granted = Counter()
        for each in sites:
            sizes = [
                one.gpus
                for one in claims
                for _ in range(outcomes[one.key].grants.get(each.name, ReplicaRange(0, 0)).ceiling)
            ]
            assert can_pack(sorted(sizes, reverse=True), [node.gpus for node in each.nodes])
            granted[each.region] += sum(sizes)
        assert granted.total() <= quota["account"]
        assert granted["us"] == 0
        for each in claims:
            grants, losses = outcomes[each.key].grants.values(), outcomes[each.key].losses
            assert sum(grant.floor for grant in grants) <= each.needed
            assert sum(grant.ceiling for grant in grants) <= each.most
            if any(loss.reason == "Preempted" for loss in losses):
                assert each.is_preemptible
                assert any(other.rank > each.rank and outcomes[other.key].gains for other in claims)
        claims = schedule(sites, claims, outcomes, extras)

    assert not [key for key, outcome in outcomes.items() if outcome.losses or outcome.gains]


@given(SITES, WISH)
def test_an_endpoint_alone_gets_as_many_of_its_replicas_as_fit(sites, wish):
    gpus, needed, *_ = wish
    fit = sum(node.gpus // gpus for each in sites if each.region != "us" for node in each.nodes)

    assert sum(floors(sites, claim("x", gpus, needed))["x"].values()) == min(needed, fit)
