"""The overlays, on a real API server and scheduler. There is no kubelet, so no pod runs."""

import json
from ipaddress import ip_address, ip_network

import pytest
import yaml

from forebay.fleet.agent.endpoints import _way_out
from forebay.settings import load_settings
from forebay.tasks import chat
from inference_server.command import plan
from tests.support.lab import NEEDS_LAB, Lab
from tests.support.ports import free_port
from tests.support.processes import ROOT, eventually
from tests.support.telemetry import get

OVERLAYS = sorted(path.name for path in (ROOT / "k8s" / "overlays").iterdir())
GPU = "nvidia.com/gpu"

pytestmark = NEEDS_LAB


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.kubectl("apply --server-side -f k8s/base/queue/namespace.yaml")
        yield lambda arguments, *more, **options: lab.kubectl(f"-n forebay {arguments}", *more, **options)


def render(kubectl, overlay):
    """By kind and name, less the hash that Kustomize gives a ConfigMap."""
    objects = yaml.safe_load_all(kubectl(f"kustomize k8s/overlays/{overlay}"))
    return {(o["kind"], "" if o["kind"] == "ConfigMap" else o["metadata"]["name"]): o for o in objects}


def container_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_accepts_the_overlay_and_a_worker_its_settings(kubectl, overlay, monkeypatch):
    # The namespace warns of anything short of Pod Security's `restricted`, and a warning is an error here.
    kubectl(f"apply --server-side --force-conflicts --dry-run=server --validate=strict -k k8s/overlays/{overlay}")

    objects = render(kubectl, overlay)
    for name, value in objects["ConfigMap", ""]["data"].items():
        monkeypatch.setenv(name, value)
    settings = load_settings()
    assert settings.startup_wait_seconds == float("inf")
    assert settings.probe_on_demand == (overlay == "scale-to-zero" or overlay.startswith("kserve"))
    assert (settings.admission.max_requests is None) == settings.admission.find_limit
    assert not [kind for kind, _ in objects if kind == "Secret"]
    with_gpus = [key for key, item in objects.items() if f'"{GPU}":' in json.dumps(item)]
    assert with_gpus == [("InferenceService", "model") if overlay.startswith("kserve") else ("Deployment", "vllm")]


def test_the_check_of_pod_security_can_fail(kubectl):
    worker = render(kubectl, "fixed")["Deployment", "worker"]
    del container_of(worker)["securityContext"]

    assert "would violate PodSecurity" in kubectl("apply --dry-run=server -f -", json.dumps(worker), check=False)


def test_the_scheduler_puts_vllm_on_the_gpu_node_and_the_workers_elsewhere(kubectl):
    kubectl("apply --server-side --force-conflicts -k k8s/overlays/fixed")

    def placed():
        pods = [pod for pod in json.loads(kubectl("get pods -o json"))["items"] if "nodeName" in pod["spec"]]
        return sorted((pod["metadata"]["labels"]["app.kubernetes.io/name"], pod["spec"]["nodeName"]) for pod in pods)

    # Redis waits for a volume, which nothing here provides.
    eventually(lambda: len(placed()) == 4, timeout=60, every=0.5)
    assert placed() == [("flower", "cpu-1"), ("vllm", "gpu-1"), ("worker", "cpu-1"), ("worker", "cpu-1")]
    assert "redis-0" in kubectl("get pods")


@pytest.mark.parametrize(("overlay", "name"), [("fixed", "vllm"), ("kserve", "model"), (None, "the fleet's")])
def test_a_gpu_pod_may_fetch_from_the_internet_and_from_no_private_address(kubectl, overlay, name):
    policy = render(kubectl, overlay)["NetworkPolicy", name]["spec"] if overlay else _way_out()
    blocks = [peer["ipBlock"] for rule in policy["egress"] for peer in rule.get("to", ()) if "ipBlock" in peer]

    def is_open(address):
        def within(cidr):
            return ip_address(address) in ip_network(cidr)

        return any(within(block["cidr"]) and not any(map(within, block.get("except", ()))) for block in blocks)

    assert "Egress" in policy["policyTypes"]
    assert {port["port"] for rule in policy["egress"] if "to" not in rule for port in rule["ports"]} == {53}
    addresses = ["192.0.2.1", "2001:db8::1", "10.96.0.1", "172.20.0.1", "192.168.1.1", "169.254.169.254", "fd00::1"]
    assert list(filter(is_open, addresses)) == addresses[:2]


def test_kube_prometheus_stack_selects_every_monitor(kubectl):
    monitors = [each for (kind, _), each in render(kubectl, "hpa").items() if kind == "PodMonitor"]
    monitors.append(yaml.safe_load((ROOT / "k8s/fleet/prerequisites/pod-monitor.yaml").read_text()))

    assert [each["metadata"]["labels"]["release"] for each in monitors] == ["kube-prometheus-stack"] * 5


def test_the_gateway_has_the_workers_settings_and_may_reach_what_they_reach(kubectl):
    objects = render(kubectl, "gateway")
    gateway, worker = (container_of(objects["Deployment", name]) for name in ("gateway", "worker"))

    assert (gateway["envFrom"][0], gateway["env"][:3]) == (worker["envFrom"][0], worker["env"])
    for name in ("redis", "vllm"):
        (rule,) = objects["NetworkPolicy", name]["spec"]["ingress"]
        assert "gateway" in rule["from"][0]["podSelector"]["matchExpressions"][0]["values"]


def test_the_scalers_read_what_forebay_writes(kubectl, cell):
    objects = render(kubectl, "scale-to-zero")
    workers, servers = (objects["ScaledObject", name]["spec"] for name in ("worker", "vllm"))
    port = free_port()
    cell.simulator.set(fault="closed")
    cell.start_worker(metrics_port=port, probe_on_demand=True)
    for _ in range(3):
        chat.delay("x")

    for scaler, field in ((workers, "depth"), (servers, "demand")):
        trigger = scaler["triggers"][0]["metadata"]
        url = trigger["url"].replace("worker.forebay.svc:9100", f"127.0.0.1:{port}")
        assert (trigger["valueLocation"], get(url).json()[field]) == (field, 3)
    assert (workers["minReplicaCount"], servers["minReplicaCount"]) == (1, 0)
    assert objects["Service", "vllm"]["spec"]["clusterIP"] == "None"
    cell.app.control.purge()


@pytest.mark.parametrize(("overlay", "gpus"), [("kserve", 1), ("kserve-tensor-parallel", 4)])
def test_kserve_serves_the_model_that_the_job_downloads_on_the_gpus_it_needs(kubectl, overlay, gpus):
    objects = render(kubectl, overlay)
    predictor = objects["InferenceService", "model"]["spec"]["predictor"]
    (runtime,) = objects["ServingRuntime", predictor["model"]["runtime"]]["spec"]["containers"]
    model = container_of(objects["Job", "download-model"])["env"][0]["value"]

    assert predictor["model"]["storageUri"] == f"pvc://model-store/{model}"
    assert plan(runtime["args"] + predictor["model"]["args"], {}).gpus == gpus
    first_step = kubectl(
        f"apply --dry-run=server --server-side --force-conflicts -k k8s/overlays/{overlay} -l !forebay.dev/needs-model"
    )
    assert ("download-model" in first_step, "inferenceservice" in first_step) == (True, False)
    assert (predictor["model"]["resources"]["limits"][GPU], predictor["minReplicas"]) == (gpus, 0)


def test_the_vision_overlay_has_room_for_a_page_and_a_long_answer(kubectl):
    arguments = render(kubectl, "kserve-tensor-parallel")["InferenceService", "model"]["spec"]["predictor"]["model"][
        "args"
    ]
    page_tokens = 13 * 256  # InternVL cuts a page into twelve tiles and a thumbnail.

    assert int(dict(flag.partition("=")[::2] for flag in arguments)["--max-model-len"]) >= page_tokens + 8192
