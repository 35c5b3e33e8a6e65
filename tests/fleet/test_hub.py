"""The operator's decisions, which are pure, over many passes."""

import base64
import random
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay.errors import ConfigurationError
from forebay.fleet.hub import dispatch
from forebay.fleet.hub.keys import Keys
from forebay.fleet.hub.ledger import Ledger
from forebay.fleet.hub.redis_sync import Backlog
from forebay.fleet.hub.snapshot import Liveness
from forebay.fleet.packing import pack, unpack
from forebay.fleet.resources import crds
from forebay.fleet.resources.cache import ModelCache
from forebay.fleet.resources.cluster import CachedModel, GPUCluster
from forebay.fleet.resources.pool import Hardware
from forebay.fleet.resources.quota import GPUTenantQuota
from tests.fleet.hubs import KEYS, SHIPPED, START, Hub, cluster, endpoint, quota
from tests.support.processes import ROOT


def test_the_crds_are_up_to_date():
    assert {name: (ROOT / "k8s/fleet/crds" / name).read_text() for name in crds.files()} == crds.files(), (
        "run `make reference`"
    )


@pytest.mark.parametrize(
    ("wanted", "product", "matches"),
    [
        ("H100-SXM-80GB", "NVIDIA-H100-80GB-HBM3", True),
        ("a100 80gb", "NVIDIA-A100-SXM4-80GB", True),
        ("A100-80GB", "NVIDIA-A100-SXM4-40GB", False),
        ("L4", "NVIDIA-L40S", False),
        ("TITAN-V", "NVIDIA-TITAN-RTX", False),
    ],
)
def test_a_pool_knows_its_gpus_by_their_label(wanted, product, matches):
    assert Hardware(gpu_model=wanted).matches(product) == matches


def test_the_shipped_policy_lets_a_tenant_use_its_own_namespace_and_nothing_else():
    def fate(**fields):
        return Hub(quotas=[quota("a", groups=["staff"]), quota("b")]).turn(endpoints=[endpoint(**fields)])

    for group in ("forebay:tenant:a", "system:serviceaccounts:a", "staff", "system:masters"):
        assert fate(groups=[group]) == {}
    for group in ("forebay:tenant:b", "system:serviceaccounts:b", "system:authenticated", 'a"); permit(principal'):
        assert fate(groups=[group]) == {"a/x": "PolicyDenied"}
    assert fate(key="c/x") == {"c/x": "NoTenant"}
    assert fate(keys=Keys(b"guessed", b"", b"")) == {"a/x": "NoIdentity"}


def test_a_policy_can_go_by_region_pool_model_and_what_is_left_of_the_quota():
    hub = Hub(clusters=[cluster("east", region="us"), cluster("west", region="eu")], endpoints=[endpoint()])
    hub.turn()
    assert list(hub.ledger.entries["a/x"].shares) == ["east"]

    def under(condition):
        return hub.turn(policies=SHIPPED | {"more": f"forbid (principal, action, resource) when {{ {condition} }};"})

    assert under('context.region != "eu"') == {}
    assert list(hub.ledger.entries["a/x"].shares) == ["west"]
    assert under("principal.quota.remainingGPUs < 4") == {}
    assert under('resource in Forebay::GPUPool::"pool" && resource.model like "m*"') == {"a/x": "PolicyDenied"}
    assert hub.ledger.entries == {}
    # Cedar alone would skip a rule that overflows.
    assert under("resource.gpuCount + 9223372036854775807 > 0") == {"a/x": "PolicyDenied"}


@pytest.mark.parametrize(
    "broken", [{}, {"a": "permit ("}, {"a": "forbid (principal, action, resource) when { resource.teir == 1 };"}]
)
def test_a_broken_policy_admits_nothing_new_and_stops_nothing(broken):
    hub = Hub(endpoints=[endpoint()])
    hub.turn()

    assert hub.turn(policies=broken, endpoints=[endpoint(), endpoint("b/y")]) == {"b/y": "PolicyInvalid"}
    assert list(hub.ledger.entries) == ["a/x"]


def test_a_change_never_takes_the_quota_of_another_endpoint_and_a_lower_quota_stops_the_latest():
    hub = Hub(endpoints=[endpoint(), endpoint("a/y")])
    hub.turn()

    assert hub.turn(endpoints=[endpoint(gpus=4, generation=2), endpoint("a/y")]) == {"a/x": "QuotaExceeded"}
    assert [entry.spec.resources.gpu_count for entry in hub.ledger.entries.values()] == [2, 2]
    assert hub.turn(endpoints=[endpoint(), endpoint("a/y")], quotas=[quota("a", gpus=3)]) == {"a/y": "QuotaExceeded"}


def test_a_full_ledger_refuses_what_is_new_and_can_still_be_written():
    noise = random.Random(1)
    crowd = [
        endpoint(f"a/e{number}", groups=["forebay:tenant:a", noise.randbytes(100_000).hex()]) for number in range(12)
    ]
    hub = Hub(quotas=[quota("a", gpus=100)], endpoints=crowd)

    refusals = [hub.turn() for _ in range(5)][-1]

    assert set(refusals.values()) == {"HubFull"}
    assert 500_000 < len(base64.b64decode(pack(hub.ledger))) < 2**20


def test_a_hostname_and_a_namespace_belong_to_whoever_had_them_first():
    ingress = {"enabled": True, "hostname": "m.example.com", "auth": {"secretRef": "keys"}}
    hub = Hub(quotas=[quota("a"), quota("b"), quota("c", namespace="a")])

    assert hub.turn(endpoints=[endpoint(ingress=ingress), endpoint("b/y", ingress=ingress)]) == {"b/y": "HostnameTaken"}
    assert hub.turn(quotas=[quota("c", namespace="a"), quota("a"), quota("b")]) == {"b/y": "HostnameTaken"}
    assert hub.ledger.entries["a/x"].tenant == "a"
    assert hub.statuses[GPUTenantQuota, "c"].conditions[0].reason == "NamespaceTaken"


def test_a_pod_keeps_its_cache_through_a_bad_heartbeat():
    def with_cache(state):
        copy = CachedModel(cache="c", namespace="a", name="m", revision="main", state=state)
        report = cluster().report.model_copy(update={"cached_models": [copy]})
        return [GPUCluster(metadata={"name": "east"}, status={"report": report})]

    hub = Hub(endpoints=[endpoint()], caches=[ModelCache(metadata={"name": "c"}, spec={"models": [{"name": "m"}]})])
    for changes, cache in (
        ({"clusters": with_cache("Ready")}, "c"),
        ({"clusters": with_cache("Pending")}, "c"),
        ({"caches": []}, None),
    ):
        hub.turn(**changes)
        assert hub.ledger.entries["a/x"].shares["east"].cache == cache


def test_workers_get_each_pod_or_else_the_gateway_and_each_endpoint_has_its_own_key():
    hub = Hub(clusters=[cluster(pods=["p"])], endpoints=[endpoint(), endpoint("b/y")])
    hub.turn()
    ours, theirs = dispatch.orders_for(hub.snapshot, hub.ledger, KEYS, Backlog({}, 0), ())["east"].work.endpoints

    assert dispatch.listing(hub.snapshot, hub.ledger, KEYS) == {"a": {"http://[fd00::1]:8000": ours.api_key}, "b": {}}
    assert ours.api_key != theirs.api_key
    hub.turn(clusters=[cluster(pods=["p", "q"], gatewayUrl="https://east.example.com:8443")])
    assert list(dispatch.listing(hub.snapshot, hub.ledger, KEYS)["a"]) == ["https://east.example.com:8443/a/x/server"]


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 240), st.booleans()), max_size=6))
def test_hours_are_counted_once_whatever_the_passes_and_the_agents_clock(beats):
    hub, end = Hub(endpoints=[endpoint()]), START + timedelta(hours=4)
    hub.turn()
    statements = []

    for minutes, is_taken in [*beats, (240, True), (240, True)]:
        hub.turn(
            end + timedelta(hours=len(statements)),
            clusters=[cluster(at=START + timedelta(minutes=minutes), pods=["p"])],
        )
        assert len(hub.ledger.letters) <= 1
        if is_taken:
            statements.append([row for event in hub.ledger.letters for row in event.data["usage"]])
            hub.ledger = hub.ledger.model_copy(update={"letters": []})

    assert [(str(each.day), round(each.gpu_hours, 6), round(each.cost, 6)) for each in hub.ledger.days] == [
        ("2026-01-31", 4, 8),
        ("2026-02-01", 4, 8),
    ]
    assert sum(float(row["cost"]) for rows in statements for row in rows) == pytest.approx(16)


def test_a_budget_alerts_once_then_blocks_what_is_new_or_dearer_until_the_month_ends():
    def at(minutes, *endpoints):
        now = START + timedelta(minutes=minutes)
        return hub.turn(now, clusters=[cluster(at=now, pods=["p"])], endpoints=list(endpoints))

    hub = Hub(quotas=[quota("a", gpus=8, budget={"maxMonthlySpend": "4"})])
    assert at(0, endpoint()) == at(50, endpoint()) == {}
    status = hub.statuses[GPUTenantQuota, "a"]
    assert (status.current_month_spend, status.projected_month_spend, status.conditions[1].reason) == (
        "3.33",
        "8.00",
        "BudgetAlert",
    )

    assert at(61, endpoint(gpus=4, generation=2), endpoint("a/y")) == {"a/x": "BudgetExceeded", "a/y": "BudgetExceeded"}
    assert at(62, endpoint(engine={"args": ["--seed=1"]}, generation=3)) == {}
    assert [event.data["percent"] for event in hub.ledger.letters if event.type == "budget.threshold"] == [80, 100]
    assert at(121, endpoint(generation=3), endpoint("a/y")) == {}


def test_pods_left_on_a_lost_cluster_are_not_charged_for():
    hub, later = (
        Hub(clusters=[cluster(pods=["p"]), cluster("west")], endpoints=[endpoint()]),
        START + timedelta(hours=1),
    )
    hub.turn()
    hub.ledger = hub.ledger.model_copy(update={"lost": {"east": START}})
    hub.turn()
    hub.ledger = hub.ledger.model_copy(update={"lost": {}})

    hub.turn(later, clusters=[cluster(at=later, pods=["p"]), cluster("west", at=later)])

    assert (list(hub.ledger.entries["a/x"].shares), hub.ledger.days) == (["west"], [])


def test_a_cluster_is_lost_only_after_silence_that_the_operator_has_witnessed():
    liveness, silent = Liveness(60), [cluster()]

    assert liveness.lost(silent, {}, 0) == liveness.lost(silent, {}, 59) == {}
    liveness.start_again()
    assert liveness.lost(silent, {}, 1000) == {}
    lost = liveness.lost(silent, {}, 1061)
    assert lost == Liveness(60).lost(silent, lost, 0) == {"east": START}
    for second, doubtful in ((1062, {"east"}), (1090, set())):
        assert liveness.lost([cluster(at=START + timedelta(seconds=second))], lost, second) == {}
        assert liveness.doubtful == doubtful
    assert (liveness.lost([cluster(at=START + timedelta(seconds=1090))], {}, 1120), liveness.doubtful) == ({}, {"east"})


@pytest.mark.parametrize("packed", ["", "AAAA", pack(Ledger())[:-8], "not base64!"])
def test_a_damaged_ledger_is_not_taken_for_an_empty_one(packed):
    with pytest.raises(ConfigurationError, match="The ledger is damaged"):
        unpack(Ledger, packed, "The ledger")


@pytest.mark.parametrize(
    ("model", "args", "gpus", "fits"),
    [
        ({"name": "meta-llama/Llama-3.3-70B-Instruct"}, [], 1, False),
        ({"name": "meta-llama/Llama-3.3-70B-Instruct"}, [], 2, True),
        ({"name": "meta-llama/Llama-3.3-70B-Instruct"}, ["--quantization", "fp8"], 1, True),
        ({"name": "meta-llama/Llama-3.3-70B-Instruct"}, ["--cpu-offload-gb=70"], 1, True),
        ({"name": "meta-llama/Llama-3.3-70B-Instruct", "weightsSize": "40Gi"}, [], 1, True),
        ({"name": "Qwen/Qwen2.5-72B-Instruct-AWQ"}, [], 1, True),
        ({"name": "Qwen/Qwen3-235B-A22B-FP8"}, [], 2, False),
        ({"name": "openai/gpt-oss-120b"}, [], 1, True),
        ({"name": "meta-llama/Llama-3.3-70B-Instruct"}, ["--kv-cache-dtype", "fp8"], 1, False),
        ({"name": "TinyLlama/TinyLlama-1.1B-step-50K-105b"}, [], 1, True),
        ({"name": "org/model-1_75b"}, [], 1, True),
        ({"name": "org-500b/model"}, [], 1, True),
        ({"name": "llama-70b", "source": "s3"}, [], 1, True),
        ({"name": "deepseek-ai/DeepSeek-V3", "weightsSize": "689G"}, [], 4, False),
    ],
)
def test_an_endpoint_whose_weights_cannot_fit_its_gpus_is_refused(model, args, gpus, fits):
    hub = Hub(clusters=[cluster(gpu_memory=81559 * 2**20)])

    refusals = hub.turn(endpoints=[endpoint(gpus=gpus, model={"source": "huggingface"} | model, engine={"args": args})])

    assert refusals == ({} if fits else {"a/x": "ModelTooLarge"})


def test_what_runs_is_not_stopped_for_its_size():
    hub = Hub(endpoints=[endpoint(gpus=1, model={"source": "huggingface", "name": "m-70B"})])

    assert hub.turn() == hub.turn(clusters=[cluster(gpu_memory=2**30)]) == {}
