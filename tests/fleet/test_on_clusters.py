"""The fleet on three real control planes. West is the cheaper cluster, and each has one node of eight GPUs."""

import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from openai import OpenAI

from inference_server.command import plan
from tests.fleet.rig import API, BILLING_SECRET, MODEL, Fleet, until
from tests.fleet.stand_ins import Site, dcgm_page, pod_address
from tests.support.cell import Cell, text_of
from tests.support.lab import NEEDS_LAB
from tests.support.ports import free_port
from tests.support.processes import FOREBAY, ROOT, Process, run
from tests.support.telemetry import get, status_of

pytestmark = NEEDS_LAB

QUOTA = f"{API}/gputenantquotas/search"
DEPLOYMENT = "/apis/apps/v1/namespaces/search/deployments/forebay-"
KINDS = "deployments,replicasets,pods,services,scaledobjects,httproutes,networkpolicies,secrets,jobs,pvc"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start()
        yield fleet


@pytest.fixture
def fleet(installed):
    until(
        lambda: (
            [each.get("status", {}).get("phase") for each in installed.hub.get(f"{API}/gpuclusters")] == ["Ready"] * 2
        )
    )
    yield installed
    print(installed.hub.kubectl("get inferenceendpoints -A -o yaml", check=False)[-6000:])
    for process in (installed.operator, *installed.agents.values()):
        print(process.output[-3000:])
    installed.hub.http.delete(installed.path())
    installed.restore()
    until(lambda: not installed.pods("east") and not installed.pods("west"))
    assert not [process.output for process in installed.processes if "Traceback" in process.output]


@pytest.fixture
def cell(fleet):
    with Cell(fleet.redis, None) as cell:
        cell.simulator = type("Servers", (), {"url": "fleet://search"})
        yield cell


@pytest.fixture
def impatient(fleet):
    """Only for a test that needs it, since a heartbeat that is late by a third of this sends new work elsewhere."""
    fleet.operator.kill()
    fleet.start_operator(fleet__lost_seconds=15)
    yield
    fleet.operator.kill()
    fleet.start_operator()


def ask(cell, prompt):
    return cell.task("forebay.chat", {"model": MODEL, "messages": [{"role": "user", "content": prompt}]}).delay()


def test_an_endpoint_lands_on_the_better_cluster_answers_jobs_and_leaves_nothing_behind(fleet, cell, tmp_path):
    worker = cell.launch(startup_wait_seconds="inf", breaker__reset_seconds=1)
    worker.wait_for("no endpoint has a ready server")
    dry_run = fleet.report("placement", "-f", "examples/fleet/endpoint.yaml")
    assert [each["cluster"] for each in dry_run["clusters"]] == ["west", "east"]
    assert fleet.hub.get(fleet.path()) == []

    fleet.hub.kubectl("apply -f examples/fleet/endpoint.yaml --as=a-user --as-group=forebay:tenant:search")
    job = ask(cell, "Hello")
    fleet.until_running("qwen", west=1)

    assert text_of(job.get(timeout=60)) == "Hello"
    (pod,) = fleet.pods("west")
    assert pod["spec"]["nodeName"] == "gpu-1"
    assert plan(pod["spec"]["containers"][0]["args"], {}).gpus == 2
    assert fleet.pods("east") == []
    assert fleet.events("Placed") == ["Placed 1 replica on west."]
    assert re.search(rf"qwen +{MODEL} +Running +1 +1 +Serving", fleet.hub.kubectl("get inferenceendpoints -n search"))
    assert re.search(r"search +h100 +0/8 +2/8 +0/16", fleet.command("quota", "search")[1])
    assert re.search(r"west +NVIDIA-H100-80GB-HBM3 +8 +8 +2 +6", fleet.command("gpus")[1])
    assert [fleet.report("pools")["pools"][0][name] for name in ("gpus", "allocated", "available")] == [16, 2, 14]
    assert [each["phase"] for each in fleet.report("clusters")["clusters"]] == ["Ready", "Ready"]
    assert fleet.report("endpoints")["endpoints"][0]["clusters"] == ["west"]
    assert re.search(
        r"west +\d\.\d\d .*Its replicas now: west 1", fleet.command("placement", "qwen", "-n", "search")[1], re.DOTALL
    )

    # The same name, and a new key.
    fleet.hub.kubectl("replace --force -f examples/fleet/endpoint.yaml")
    until(
        lambda: [
            each
            for each in fleet.pods("west") + fleet.pods("east")
            if each["metadata"]["uid"] != pod["metadata"]["uid"]
        ]
    )
    assert text_of(ask(cell, "Again").get(timeout=60)) == "Again"

    fleet.hub.kubectl("delete -f examples/fleet/endpoint.yaml")
    until(lambda: not fleet.members["west"].kubectl(f"get {KINDS} -n search -o name"))
    until(lambda: json.loads(fleet.redis.client.get("forebay:v1:directory")) == {})


def test_a_silent_agent_moves_the_endpoint_and_a_backlog_loses_no_job(fleet, impatient, cell):
    fleet.create("qwen")
    fleet.until_running("qwen", west=1)
    (old,) = fleet.kubelets["west"].servers.values()
    old.set(first_token_seconds=0.5)
    cell.start_worker(breaker__reset_seconds=1)
    jobs = [ask(cell, f"Job {number}") for number in range(400)]
    until(lambda: len(old.requests) > 8)

    fleet.agents["west"].kill()
    # The whole cluster goes, with requests in flight.
    old.set(fault="closed")
    fleet.until_running("qwen", east=1)

    assert [text_of(job.get(timeout=120)) for job in jobs] == [f"Job {number}" for number in range(400)]
    (new,) = fleet.kubelets["east"].servers.values()
    assert len(new.requests) > 300
    assert fleet.events("ClusterLost") == ["Gave up GPUs on west: its agent is silent. Placed 1 replica on east."]
    fleet.start_agent("west")
    until(lambda: not fleet.pods("west"))
    fleet.until_running("qwen", east=1)


def test_an_operator_killed_in_mid_placement_leaves_no_duplicate_and_no_overrun(fleet):
    """A policy stops it between its commit and one cluster's orders, which is where it is killed."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["UPDATE"]}
    stop = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "request.name != 'orders-west'"}],
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "stop"}}
    binding = head | {
        "kind": "ValidatingAdmissionPolicyBinding",
        "spec": {"policyName": "stop", "validationActions": ["Deny"]},
    }
    policy = yaml.safe_dump_all([head | {"kind": "ValidatingAdmissionPolicy", "spec": stop}, binding])
    fleet.hub.kubectl("apply -f -", policy)
    until(
        lambda: (
            "denied" in fleet.hub.kubectl("label secret orders-west -n forebay-fleet a=b --dry-run=server", check=False)
        )
    )
    names = [f"model-{number}" for number in range(6)]

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(fleet.create, names))
    fleet.operator.wait_for("A pass was cut short.*denied")
    until(lambda: fleet.pods("east"))
    assert fleet.pods("west") == []
    fleet.operator.kill()
    fleet.hub.kubectl("delete -f -", policy)
    fleet.start_operator()

    until(lambda: sorted(fleet.status(name).get("phase", "") for name in names) == ["Failed"] * 2 + ["Running"] * 4)
    deployments = [
        each for lab in fleet.members.values() for each in lab.get("/apis/apps/v1/namespaces/search/deployments")
    ]
    running = [name for name in names if fleet.status(name)["phase"] == "Running"]
    assert sorted(each["metadata"]["name"] for each in deployments) == [f"forebay-{name}" for name in running]
    assert [len(fleet.status(name)["moves"]) for name in running] == [1] * 4
    assert {fleet.refusal(name)["reason"] for name in names if name not in running} == {"QuotaExceeded"}


def test_endpoints_serve_and_drift_is_mended_while_the_operator_is_down_and_hours_count_once(fleet, cell):
    def hours():
        return cell.report("usage", "--tenant", "search")["gpu_total"]["gpu_hours"]

    def billed():
        taken = {headers["webhook-id"]: json.loads(body) for status, headers, body in fleet.letters if status == 200}
        rows = [row for each in taken.values() if each["type"] == "usage.statement" for row in each["data"]["usage"]]
        return sum(float(row["gpuHours"]) for row in rows)

    before, start = hours(), time.monotonic()
    fleet.billing_status = 503
    fleet.create("qwen", replicas=2)
    fleet.until_running("qwen", east=1, west=1)
    running_at = time.monotonic()
    until(lambda: fleet.letters and fleet.letters[-1][0] == 503)
    fleet.operator.kill()

    cell.start_worker()
    assert text_of(ask(cell, "Still there").get(timeout=30)) == "Still there"
    west = fleet.members["west"]
    west.kubectl("delete service forebay-qwen -n search")
    west.kubectl("scale deployment forebay-qwen -n search --replicas=3")
    west.merge(DEPLOYMENT + "qwen", {"spec": {"progressDeadlineSeconds": 1}})
    until(lambda: west.get("/api/v1/namespaces/search/services/forebay-qwen"))
    until(
        lambda: (
            [west.get(DEPLOYMENT + "qwen")["spec"][key] for key in ("replicas", "progressDeadlineSeconds")] == [1, 2400]
        )
    )

    fleet.billing_status = 200
    fleet.start_operator()
    fleet.until_running("qwen", east=1, west=1)
    stopping_at = time.monotonic()
    until(lambda: (hours() - before) * 3600 / 4 > stopping_at - running_at)
    fleet.hub.http.delete(fleet.path())
    until(lambda: not fleet.pods("west"))
    # Four GPUs. A pod's start is known only to the second.
    assert (hours() - before) * 3600 / 4 < time.monotonic() - start + 1
    until(lambda: billed() == pytest.approx(hours(), abs=1e-7))
    _, headers, body = fleet.letters[-1]
    with OpenAI(api_key="unused") as sdk:
        sdk.webhooks.verify_signature(body, headers, secret=BILLING_SECRET)
    assert re.search(r"TIER +GPU HOURS +COST\n.* search +h100 +on-demand", cell.command("usage")[1])


def test_what_is_over_quota_over_budget_or_against_policy_is_refused_with_its_reason(fleet, tmp_path):
    fleet.create("large", resources={"gpuCount": 5}, replicas=2)
    assert (
        fleet.refusal("large")["message"]
        == "It needs 10 GPUs, and the quota of search for on-demand in h100 has 8 of 8 left"
    )
    assert fleet.status("large")["phase"] == "Failed"

    # RBAC lets a stranger in, who claims to be of the tenant.
    fleet.hub.kubectl("create rolebinding strangers -n search --clusterrole=forebay-tenant --group=strangers")
    claim = json.dumps({"username": "a-user", "groups": ["forebay:tenant:search"]})
    fleet.create("forged", group="strangers", annotations={"forebay.dev/requester": claim})
    assert fleet.refusal("forged")["reason"] == "PolicyDenied"
    fleet.hub.merge(fleet.path("forged"), {"metadata": {"annotations": {"forebay.dev/requester": claim}}})
    assert "strangers" in fleet.hub.get(fleet.path("forged"))["metadata"]["annotations"]["forebay.dev/requester"]
    fleet.operator.wait_for(r'"decision": "deny".*"strangers".*"search/forged"')

    fleet.create("spot", resources={"tier": "spot"})
    fleet.until_running("spot", west=1)
    rule = '@id("no-spot") forbid (principal, action, resource) when { resource.tier == "spot" };'
    (tmp_path / "more.cedar").write_text(rule, encoding="utf-16")
    status, output = fleet.command("policy", "k8s/fleet/hub/tenants.cedar", tmp_path / "more.cedar")
    assert status == 1
    assert re.search(r"search/spot +Admitted +PolicyDenied .* by the rule no-spot", output)
    assert fleet.status("spot")["phase"] == "Running"
    fleet.set_policies({"more.cedar": rule})
    assert fleet.refusal("spot")["message"].endswith("by the rule no-spot")

    fleet.create("early")
    fleet.until_running("early", west=1)
    fleet.hub.merge(QUOTA, {"spec": {"budget": {"maxMonthlySpend": "0.000001"}}})
    until(lambda: fleet.events("BudgetExceeded"))
    fleet.create("late")
    assert fleet.refusal("late")["reason"] == "BudgetExceeded"
    assert fleet.command("placement", "late", "-n", "search")[0] == 1
    until(lambda: [body for *_, body in fleet.letters if b'"budget.threshold"' in body and b'"block"' in body])
    fleet.until_running("early", west=1)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"resources": {"gpuCount": -1}}, "spec.resources.gpuCount"),
        ({"resources": {"tier": "free"}}, "spec.resources.tier"),
        ({"resources": {"cpu": -4}}, "spec.resources.cpu"),
        ({"engine": {"args": ["a" * 3000] * 2}}, "args are over 4,096 characters"),
        ({"model": {"name": "--help"}}, "spec.model.name"),
        ({"model": {"source": "s3", "uri": "http://a"}}, "s3://"),
        ({"scaling": {"minReplicas": 3, "maxReplicas": 2}}, "maxReplicas is below minReplicas"),
        ({"scaling": {"metrics": [{"type": "timeToFirstToken", "target": 200}]}}, "such as 200ms"),
        ({"ingress": {"enabled": True, "hostname": "a.example.com"}}, "needs a hostname and auth"),
        ({"ingress": {"rateLimit": {"requestsPerMinute": 9}}}, "rateLimit cannot be applied"),
        ({"routing": {"strategy": "sticky"}}, "set routing.strategy on the workers"),
    ],
)
def test_the_api_server_refuses_an_impossible_value(installed, changes, complaint):
    reply = installed.hub.http.post(installed.path(), json=installed.manifest("bad", **changes))

    assert reply.status_code == 422
    assert complaint in reply.json()["message"]


def test_a_pool_and_a_quota_are_deleted_only_once_nothing_runs_under_them(fleet):
    pool = f"{API}/gpupools/h100"
    change = {"spec": {"scheduling": {"fairSharing": {"weight": 2}}}}
    assert "has to be 1" in fleet.hub.kubectl(
        "patch gpupool h100 --type=merge --patch-file=/dev/stdin", json.dumps(change), check=False
    )
    fleet.create("qwen")
    fleet.create("large", model={"name": "meta-llama/Llama-3.1-405B"})
    fleet.until_running("qwen", west=1)
    assert (
        "754.4 GiB (405 billion parameters by its name, at 16 bits), and 2 GPUs of 80.0 GiB"
        in fleet.refusal("large")["message"]
    )
    (pod,) = fleet.pods("west")

    for path in (pool, QUOTA):
        fleet.hub.http.delete(path).raise_for_status()
        until(lambda path=path: "waits for 1 endpoint: search/qwen" in str(fleet.hub.get(path)["status"]))
    fleet.create("late")

    assert fleet.refusal("late")["reason"] == "BeingDeleted"
    assert (fleet.status("qwen")["phase"], fleet.pods("west")[0]["metadata"]["uid"]) == (
        "Running",
        pod["metadata"]["uid"],
    )
    fleet.hub.http.delete(fleet.path())
    until(lambda: fleet.hub.get(pool) is fleet.hub.get(QUOTA) is None)


def test_a_higher_tier_preempts_and_the_victim_moves(fleet):
    def create(name, tier, gpus, *regions):
        fleet.create(name, resources={"tier": tier, "gpuCount": gpus}, placement={"preferredRegions": regions})

    create("spot", "spot", 4)
    fleet.until_running("spot", west=1)
    create("on-demand", "on-demand", 4, "us-east")
    fleet.until_running("on-demand", east=1)

    create("reserved", "reserved", 8)

    fleet.until_running("reserved", west=1)
    fleet.until_running("spot", east=1)
    fleet.until_running("on-demand", east=1)
    assert fleet.events("Preempted") == [
        "Gave up GPUs on west: work of a higher priority needs its GPUs. Placed 1 replica on east."
    ]


def test_a_sick_gpu_a_reclaimed_node_and_a_pod_with_no_node_each_move_a_replica(fleet):
    west, east = fleet.members["west"], fleet.members["east"]
    fleet.create("qwen")
    fleet.until_running("qwen", west=1)
    page = dcgm_page(8, pods={3: f"search/{fleet.pods('west')[0]['metadata']['name']}"}, xids={3: 79})

    with exporter(west, lambda: page):
        fleet.until_running("qwen", east=1)
        assert "gpu-1 has XID 79 on GPU 3" in fleet.events("NodeFailed")[0]
        assert "pool.forebay.dev/h100" not in west.get("/api/v1/nodes/gpu-1")["metadata"]["labels"]
    until(lambda: not fleet.pods("west") and fleet.hub.get(f"{API}/gpuclusters/west")["status"]["phase"] == "Ready")

    east.kubectl("taint node gpu-1 cloud.google.com/impending-node-termination:NoSchedule")
    fleet.until_running("qwen", west=1)
    east.kubectl("taint node gpu-1 cloud.google.com/impending-node-termination-")

    # Qwen has 8 of west's 64 cores.
    fleet.create("hungry", resources={"cpu": 60}, placement={"preferredRegions": ["us-west"]})
    fleet.until_running("hungry", east=1)
    assert [move["reason"] for move in fleet.status("hungry")["moves"]] == ["Placed", "Unschedulable"]


def exporter(lab, page):
    address, pods = pod_address(), "/api/v1/namespaces/gpu-operator/pods"
    site = Site(lambda _: (200, page()), (address, 9400))
    lab.kubectl("create namespace gpu-operator", check=False)
    spec = {"nodeName": "gpu-1", "containers": [{"name": "exporter", "image": "exporter"}]}
    pod = {"metadata": {"name": "exporter", "labels": {"app": "nvidia-dcgm-exporter"}}, "spec": spec}
    until(lambda: lab.http.post(pods, json=pod).is_success)
    lab.merge(f"{pods}/exporter/status", {"status": {"podIP": address}})
    site.callback(lab.http.delete, f"{pods}/exporter", params={"gracePeriodSeconds": 0})
    return site


FULL = {
    "engine": {"version": "0.2.0", "args": ["--max-model-len=8192"]},
    "resources": {"memory": "64Gi", "cpu": "8"},
    "scaling": {
        "maxReplicas": 8,
        "metrics": [
            {"type": "requestQueueDepth", "target": 10},
            {"type": "gpuUtilization", "target": 80},
            {"type": "timeToFirstToken", "target": "200ms"},
        ],
        "scaleToZero": True,
    },
    "routing": {"strategy": "least-loaded", "timeout": "120s"},
    "ingress": {
        "enabled": True,
        "hostname": "qwen.example.com",
        "auth": {"secretRef": "keys"},
    },
}


def test_every_object_is_accepted_and_a_cache_draws_the_endpoint_which_scales_and_rolls(fleet, cell):
    east = fleet.members["east"]
    for lab, name in ((fleet.hub, "pod-monitor"), (east, "gateway")):
        lab.kubectl(f"apply --dry-run=server --validate=strict -f k8s/fleet/prerequisites/{name}.yaml")
    fleet.hub.kubectl("label gpucluster east cached=yes")
    # A lab has no provisioner, and a pod with an unbound claim gets no node.
    disk = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "100Gi"}, "hostPath": {"path": "/models"}}
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "models"}, "spec": disk}
    east.kubectl("apply -f -", json.dumps(volume))
    spec = {"clusterSelector": {"matchLabels": {"cached": "yes"}}, "models": [{"name": MODEL}]}
    cache = {"apiVersion": "forebay.dev/v1alpha1", "kind": "ModelCache", "metadata": {"name": "popular"}, "spec": spec}
    fleet.hub.kubectl("apply -f -", json.dumps(cache))
    (download,) = until(lambda: east.get("/api/v1/namespaces/search/pods"))
    east.merge(
        f"/api/v1/namespaces/search/pods/{download['metadata']['name']}/status", {"status": {"phase": "Succeeded"}}
    )
    until(lambda: fleet.hub.get(f"{API}/modelcaches/popular")["status"]["phase"] == "Ready")

    fleet.create("qwen", **FULL)
    fleet.until_running("qwen", east=1)

    assert fleet.condition("qwen", "ModelCached")["status"] == "True"
    assert fleet.condition("qwen", "FullyApplied")["status"] == "True"
    assert fleet.condition("qwen", "EndpointReady")["message"] == ""
    assert fleet.hub.get(f"{API}/gpuclusters/east")["status"]["report"]["problems"] == []
    kueue = "localqueues,clusterqueues,cohorts,resourceflavors,workloadpriorityclasses"
    made = east.kubectl(
        f"get scaledobjects,httproutes,networkpolicies,{kueue} -A -l app.kubernetes.io/managed-by -o name"
    )
    assert len(made.split()) == 1 + 2 + 2 + 3 + 3 + 1 + 1 + 3
    queue = "/apis/kueue.x-k8s.io/v1beta2/clusterqueues/forebay-search.h100.on-demand"
    scaler = "/apis/keda.sh/v1alpha1/namespaces/search/scaledobjects/forebay-qwen"
    assert east.get(scaler)["spec"]["maxReplicaCount"] == 4
    fleet.hub.merge(QUOTA, {"spec": {"pools": [{"poolRef": "h100", "onDemand": {"maxGPUs": 4}}]}})
    until(lambda: east.get(scaler)["spec"]["maxReplicaCount"] == 2)
    assert east.get(queue)["spec"]["resourceGroups"][0]["flavors"][0]["resources"][0]["borrowingLimit"] == 4

    # What KEDA would read, and then do.
    jobs = [ask(cell, "Hi") for _ in range(30)]
    triggers = [each["metadata"] for each in east.get(scaler)["spec"]["triggers"]]
    url = triggers[0]["url"].replace("agent.forebay-fleet.svc:9100", f"127.0.0.1:{fleet.agent_ports['east']}")
    until(lambda: [get(url).json()[each["valueLocation"]] for each in triggers] == [30, 30, 0, 0])
    east.kubectl("scale deployment forebay-qwen -n search --replicas=2")
    fleet.until_running("qwen", east=2)
    cell.start_worker()
    assert {text_of(job.get(timeout=60)) for job in jobs} == {"Hi"}

    fleet.hub.merge(fleet.path("qwen"), {"spec": {"engine": {"version": "0.3.0"}, "ingress": {"enabled": False}}})
    until(lambda: [pod["spec"]["containers"][0]["image"] for pod in fleet.pods("east")] == ["forebay-vllm:0.3.0"] * 2)
    assert len(east.get("/apis/gateway.networking.k8s.io/v1/httproutes")) == 1
    fleet.hub.merge(fleet.path("qwen"), {"spec": {"resources": {"gpuCount": 6}}})
    assert fleet.refusal("qwen")["message"].endswith("The earlier spec stays.")
    fleet.until_running("qwen", east=2)
    fleet.hub.kubectl("delete modelcache popular")


def test_an_agent_reaches_only_its_own_objects(fleet):
    def refused(config, arguments, content=None):
        return re.search(
            "orbidden|denied request", fleet.hub.kubectl(f"--kubeconfig={config} {arguments}", content, check=False)
        )

    on_hub, at_home = (fleet.members["east"].folder / f"{name}.kubeconfig" for name in ("hub", "agent"))
    touch = '--subresource=status --type=merge -p {"status":{}}'
    assert not refused(on_hub, "get secret orders-east -n forebay-fleet")
    assert not refused(on_hub, "get --raw /version")
    for arguments in (
        "get secret orders-west",
        "get secret operator-keys",
        "get secrets",
        "get configmap ledger",
        "get inferenceendpoints -A",
        f"patch gpucluster west {touch}",
    ):
        assert refused(on_hub, f"{arguments} -n forebay-fleet"), arguments

    def writes(path, body):
        token = yaml.safe_load(at_home.read_text())["users"][0]["user"]["token"]
        headers = {"authorization": f"Bearer {token}", "content-type": "application/apply-patch+yaml"}
        params = {"dryRun": "All", "fieldManager": "test", "force": "true"}
        return (
            fleet.members["east"]
            .http.patch(path, json={"apiVersion": "v1"} | body, headers=headers, params=params)
            .is_success
        )

    def writes_secret(namespace, name):
        return writes(f"/api/v1/namespaces/{namespace}/secrets/{name}", {"kind": "Secret", "metadata": {"name": name}})

    def writes_node(labels, **fields):
        return writes("/api/v1/nodes/gpu-1", {"kind": "Node", "metadata": {"name": "gpu-1", "labels": labels}} | fields)

    assert writes_secret("search", "forebay-a")
    assert not writes_secret("search", "hf-token")
    assert not writes_secret("kube-system", "forebay-a")
    assert writes_node({"pool.forebay.dev/other": "true"})
    assert not writes_node({"other": "true"})
    assert not writes_node({}, spec={"unschedulable": True})


def logging_kubelet(lab, lines):
    certificate = [lab.folder / "certs" / f"apiserver.{part}" for part in ("crt", "key")]
    site = Site(lambda _: (200, "\n".join(lines) + "\n"), certificate=certificate)
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": site.port}},
    }
    lab.merge("/api/v1/nodes/gpu-1/status", {"status": status})
    return site


def test_logs_come_through_the_agent(fleet):
    lines = ["2026-01-01T00:00:00.000000000Z Loading \x1b[31mweights\x7f\U0001f600"]
    fleet.create("qwen")
    fleet.until_running("qwen", west=1)

    with logging_kubelet(fleet.members["west"], lines):
        assert fleet.report("logs", "qwen", "-n", "search")["line"] == "Loading \x1b[31mweights\\x7f\U0001f600"
        with Process(
            [*FOREBAY, "fleet", "logs", "qwen", "-n", "search", "-f", "--kubeconfig", fleet.hub.kubeconfig]
        ) as following:
            following.wait_for("weights")
            lines.append("2026-01-01T00:00:01.000000000Z Serving")
            following.wait_for("Serving")
            following.signal(signal.SIGINT)
            following.wait()

    assert [line.split(" ", 1)[1] for line in following.output.strip().splitlines()] == [
        r"Loading \x1b[31mweights\x7f" "\U0001f600",
        "Serving",
    ]
    assert fleet.command("logs", "none", "-n", "search")[0] == 2


def test_no_character_in_a_log_or_a_pods_message_keeps_kubectl_from_printing_yaml(fleet):
    west = fleet.members["west"]
    text = "".join(map(chr, [*range(10), *range(11, 256), 0x2028, 0x2029, 0xFEFF, 0xFFFD, 0xFFFE, 0xFFFF, 0x10FFFF]))
    fleet.create("qwen")
    fleet.until_running("qwen", west=1)
    state = {"waiting": {"reason": "CrashLoopBackOff", "message": f"Crashed {text}"}}
    container = {"name": "vllm", "image": "vllm", "imageID": "", "ready": False, "restartCount": 1, "state": state}
    pod = f"/api/v1/namespaces/search/pods/{fleet.pods('west')[0]['metadata']['name']}"

    with logging_kubelet(west, [f"2026-01-01T00:00:00.000000000Z Logged {text}"]):
        west.merge(f"{pod}/status", {"status": {"containerStatuses": [container]}})
        until(lambda: "Crashed" in json.dumps(fleet.status("qwen")))
        assert fleet.report("logs", "qwen", "-n", "search")["line"].startswith("Logged")

        for kind in ("inferenceendpoints", "gpuclusters"):
            printed = fleet.hub.kubectl(f"get {kind} -A -o yaml")
            assert "Crashed" in printed
            assert "Logged" in printed


def test_every_series_that_the_dashboards_and_alerts_name_is_exported(fleet, cell, tmp_path):
    port = free_port()
    scrape = {
        "job_name": "fleet",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{fleet.metrics_port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    boards = [json.loads(path.read_text()) for path in (ROOT / "deploy/grafana/fleet").iterdir()]
    queries = {
        re.sub(r"\$\w+", ".*", target["expr"])
        for board in boards
        for panel in board["panels"]
        for target in panel["targets"]
    }
    queries |= set(
        re.findall(r"forebay_fleet_\w+(?:\{.*?\})?", (ROOT / "deploy/prometheus/fleet-alerts.yml").read_text())
    )
    fleet.create("qwen", scaling={"metrics": FULL["scaling"]["metrics"]})
    fleet.until_running("qwen", west=1)

    def unanswered():
        ask(cell, "Hi").get(timeout=60)
        queries.difference_update([query for query in queries if has_answer(query)])
        return queries

    def has_answer(query):
        return (
            client.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query})
            .raise_for_status()
            .json()["data"]["result"]
        )

    flags = [f"--web.listen-address=127.0.0.1:{port}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with (
        exporter(fleet.members["west"], lambda: dcgm_page(8)),
        Process(["prometheus", *flags], cwd=tmp_path),
        httpx.Client(trust_env=False) as client,
    ):
        cell.start_worker()
        until(lambda: status_of(f"http://127.0.0.1:{port}/-/ready") == 200)
        assert len(boards) == 5
        assert not has_answer("forebay_fleet_nothing")
        until(lambda: not unanswered())


def test_the_operator_and_an_agent_stop_cleanly(installed):
    for process in (installed.operator, installed.agents["east"]):
        process.signal(signal.SIGTERM)
        assert process.wait() == 0
    installed.start_operator()
    installed.start_agent("east")

    status, output = run([*FOREBAY, "fleet", "gpus", "--kubeconfig", installed.members["east"].kubeconfig])
    assert (status, output) == (2, "The cluster has no gpuclusters in forebay.dev/v1alpha1. Install their CRD.\n")
