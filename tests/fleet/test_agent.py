"""What an agent makes of nodes, metrics and orders."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from forebay.fleet.agent.inventory import inspect_node, steadied
from forebay.fleet.agent.pods import server_pod
from forebay.fleet.agent.scrape import read_gpus, read_server, traffic
from forebay.fleet.orders import EndpointOrder
from inference_server.command import plan
from tests.fleet.stand_ins import dcgm_page
from tests.support.recorded import recorded_text

GPU, MIG = "nvidia.com/gpu", "nvidia.com/mig-3g.40gb"


def node(*, allocatable=4, ready="True", **spec):
    status = {"capacity": {GPU: "4", MIG: "2"}, "allocatable": {GPU: str(allocatable), MIG: "2"}}
    return {
        "metadata": {"name": "n"},
        "spec": spec,
        "status": status | {"conditions": [{"type": "Ready", "status": ready}]},
    }


def pod(name, limits, *, is_ours=True):
    metadata = {"namespace": "a", "name": name, "labels": {"forebay.dev/endpoint": "x"} if is_ours else {}}
    return {"metadata": metadata, "spec": {"containers": [{"resources": {"limits": limits}}]}}


PODS = [pod("p", {GPU: "1"}), pod("q", {MIG: "1"}), pod("other", {GPU: "2", "cpu": "500m"}, is_ours=False)]


def inspected(node, page="", *, is_long=False):
    return inspect_node(node, PODS, read_gpus(page), has_long_been_short=is_long)


def test_a_node_reports_its_gpus_and_mig_instances_and_their_use():
    report, faults = inspected(node(), dcgm_page(4, pods={0: "a/p"}, xids={0: 13}))

    assert [tuple(dict(each).values()) for each in report.devices] == [(GPU, 4, 4, 3, 2), (MIG, 2, 2, 1, 0)]
    assert [(each.profile, each.allocated_to) for each in report.mig_instances] == [
        ("3g.40gb", "a/q"),
        ("3g.40gb", None),
    ]
    assert (report.avg_utilization, report.avg_memory_used, report.avg_temperature, report.ecc_errors) == (
        0.2,
        0.75,
        55,
        0,
    )
    assert (report.problem, faults) == (None, {})


@pytest.mark.parametrize(
    ("found", "problem", "leaving"),
    [
        (inspected(node(unschedulable=True)), "is cordoned", 0),
        (inspected(node(taints=[{"key": "k", "effect": "NoSchedule"}])), "has the taint k", 0),
        (inspected(node(ready="Unknown")), "is not ready", 3),
        (inspected(node(taints=[{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}])), "is being taken away", 3),
        (inspected(node(allocatable=0)), "has 4 of its GPUs marked unhealthy", 0),
        (inspected(node(allocatable=3), is_long=True), "has 1 of its GPUs marked unhealthy", 3),
        (
            inspected(node(allocatable=3), dcgm_page(4, pods={1: "a/p"}, xids={1: 48}), is_long=True),
            "has XID 48 on GPU 1",
            1,
        ),
        (
            inspected(
                node(), '# TYPE DCGM_FI_DEV_ECC_DBE_VOL_TOTAL counter\nDCGM_FI_DEV_ECC_DBE_VOL_TOTAL{gpu="2"} 1\n'
            ),
            "has uncorrectable",
            0,
        ),
    ],
)
def test_a_node_in_trouble_takes_no_replica_and_loses_only_those_that_it_must(found, problem, leaving):
    assert found.report.problem.startswith(problem)
    assert len(found.faults) == leaving


def test_a_node_reports_the_memory_of_its_gpus_by_nvidias_label():
    labelled = node() | {"metadata": {"name": "n", "labels": {"nvidia.com/gpu.memory": "81559"}}}

    assert [inspected(each).report.gpu_memory_bytes for each in (labelled, node())] == [81559 * 2**20, None]


def test_a_restart_of_the_kubelet_or_of_nvidias_labeller_takes_no_gpu_from_a_pod():
    before, blank = node(), node()
    before["metadata"]["labels"] = {"nvidia.com/gpu.product": "H100"}
    blank["status"] |= {"capacity": {GPU: "0"}, "allocatable": {GPU: "0"}}

    report, faults = inspected(steadied(blank, PODS, before))

    assert (report.gpu_model, [each.total for each in report.devices], faults) == ("H100", [3, 1], {})
    assert report.problem


def test_traffic_comes_from_the_metrics_of_real_vllm():
    now = read_server(recorded_text("metrics_stock.txt"))

    figures = traffic([(dict.fromkeys(now, 0), now), (None, now)], 2, [])

    assert (figures.requests_per_second, figures.errors_per_second, figures.first_token_seconds) == (22, 0, 1.187)
    assert figures.tokens_per_second > 0


@given(
    st.lists(
        st.sampled_from(
            [
                'DCGM_FI_DEV_FB_USED{gpu="0"}',
                "vllm:num_requests_running",
                " ",
                "\n",
                "{",
                '"',
                "1",
                "NaN",
                "1e999",
                "# TYPE ",
            ]
        )
        | st.text(max_size=3)
    )
)
@example(["vllm:num_requests_running ", "9" * 400])
@example(["vllm:time_to_first_token_seconds_count 1e-320\nvllm:time_to_first_token_seconds_sum 1\n"])
def test_no_page_breaks_a_heartbeat(pieces):
    page = "".join(pieces)

    figures = traffic([({"errors": 1}, read_server(page))], 1, read_gpus(page))

    assert json.dumps(dict(figures), allow_nan=False)
    assert inspected(node(), page).report.devices


@pytest.mark.parametrize(
    ("model", "location", "volume"),
    [
        ({"source": "huggingface"}, "org/m", None),
        ({"source": "s3", "uri": "s3://bucket/m/"}, "s3://bucket/m/", None),
        (
            {"source": "oci", "uri": "registry.example.com/m:1"},
            "/models",
            {"image": {"reference": "registry.example.com/m:1"}},
        ),
        ({"source": "local"}, "/models/org/m", {"persistentVolumeClaim": {"claimName": "models", "readOnly": True}}),
    ],
)
def test_the_launcher_takes_the_arguments_for_each_source_and_a_tenants_stay_text(model, location, volume):
    resources, engine = (
        {"gpuPool": "p", "gpuCount": 4, "tier": "spot"},
        {"args": ["--port=1", "--seed=$(VLLM_API_KEY)"]},
    )
    spec = {"model": {"name": "org/m"} | model, "resources": resources, "engine": engine}
    order = EndpointOrder(namespace="a", name="x", spec=spec, floor=1, ceiling=1, api_key="k")

    made = server_pod(order, "image:1", GPU)

    arguments = made["containers"][0]["args"]
    assert (arguments[0], plan(arguments, {}).gpus) == (location, 4)
    assert arguments[-3:] == ["--seed=$$(VLLM_API_KEY)", "--served-model-name=org/m", "--port=8000"]
    assert made["volumes"][2:] == ([{"name": "models"} | volume] if volume else [])
