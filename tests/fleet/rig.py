"""A hub and two member clusters, installed as the manual says, with the operator and agents under their own RBAC."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import yaml

from tests.fleet.stand_ins import Kubelet, Site
from tests.support.lab import Lab
from tests.support.ports import free_port
from tests.support.processes import FOREBAY, ROOT, Process, RedisServer, eventually, run, variables

API = "/apis/forebay.dev/v1alpha1"
BILLING_SECRET = "a-billing-secret"
MODEL = "Qwen/Qwen2.5-7B-Instruct"
PACE = {"fleet__interval_seconds": 0.4, "fleet__unscheduled_seconds": 8}


def until(condition):
    return eventually(condition, timeout=60, every=0.1)


class Fleet(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.hub, self.members = Lab(folder / "hub"), {name: Lab(folder / name) for name in ("east", "west")}
        self.webhook_port, self.metrics_port = free_port(), free_port()
        self.agent_ports = {name: free_port() for name in self.members}
        self.agents, self.processes, self.letters, self.billing_status = {}, [], [], 200

    def start(self):
        self.enter_context(self.hub)
        with ThreadPoolExecutor() as threads:
            list(threads.map(self.enter_context, self.members.values()))
        self.redis = self.enter_context(RedisServer(self.folder))
        self.billing = self.enter_context(Site(self._take_letter))
        self.hub.kubectl("apply --server-side -k k8s/fleet/hub")
        self.hub.kubectl("wait --for=condition=Established crd --all")
        # No Service leads anywhere in a lab.
        here = {"url": f"https://127.0.0.1:{self.webhook_port}/requester"}
        change = json.dumps([{"op": "replace", "path": "/webhooks/0/clientConfig", "value": here}])
        self.hub.kubectl(
            "patch mutatingwebhookconfiguration forebay-requester --type=json --patch-file=/dev/stdin", change
        )
        self.restore()
        self.hub.kubeconfig_of("forebay-fleet", "operator")
        self.start_operator()
        self.kubelets = {name: self.enter_context(Kubelet(lab)) for name, lab in self.members.items()}
        for name, lab in self.members.items():
            self.hub.kubectl("apply -f -", self.command("access", name, on_hub=False)[1])
            lab.kubectl("apply --server-side -k k8s/fleet/agent")
            lab.kubeconfig_of("forebay-fleet", "agent")
            (lab.folder / "hub.kubeconfig").write_text(self.command("credentials", name)[1])
            self.start_agent(name)

    def restore(self):
        self.hub.kubectl("apply -f examples/fleet/platform.yaml")
        self.set_policies({"tenants.cedar": (ROOT / "k8s/fleet/hub/tenants.cedar").read_text(), "more.cedar": None})

    def set_policies(self, files):
        self.hub.merge("/api/v1/namespaces/forebay-fleet/configmaps/policies", {"data": files})

    def _start(self, *arguments, **settings):
        process = self.enter_context(Process([*FOREBAY, "fleet", *arguments], env=variables(**PACE, **settings)))
        self.processes.append(process)
        process.wait_for("is ready", timeout=60)
        return process

    def start_operator(self, **settings):
        self.operator = self._start(
            *("operator", "--port", self.webhook_port, "--kubeconfig", self.hub.folder / "operator.kubeconfig"),
            redis_url=self.redis.url,
            metrics_port=self.metrics_port,
            fleet__billing_url=f"http://127.0.0.1:{self.billing.port}/",
            fleet__billing_secret=BILLING_SECRET,
            fleet__billing_seconds=1,
            **settings,
        )
        probe = self.manifest("probe")
        until(lambda: self.hub.http.post(self.path(), json=probe, params={"dryRun": "All"}).is_success)

    def start_agent(self, name):
        folder = self.members[name].folder
        configs = ["--hub-kubeconfig", folder / "hub.kubeconfig", "--kubeconfig", folder / "agent.kubeconfig"]
        self.agents[name] = self._start("agent", name, *configs, metrics_port=self.agent_ports[name])

    def _take_letter(self, request):
        status = self.billing_status
        self.letters.append((status, dict(request.headers), request.body))
        return status, ""

    def command(self, *arguments, on_hub=True):
        return run([*FOREBAY, "fleet", *arguments, *(["--kubeconfig", self.hub.kubeconfig] * on_hub)])

    def report(self, *arguments):
        return json.loads(self.command(*arguments, "--json")[1])

    def path(self, name="", namespace="search"):
        return f"{API}/namespaces/{namespace}/inferenceendpoints/{name}".rstrip("/")

    def manifest(self, name, *, replicas=None, **changes):
        """The example, with changes to its parts."""
        body = yaml.safe_load((ROOT / "examples/fleet/endpoint.yaml").read_text())
        body["metadata"] = {"name": name}
        for part, fields in (changes | ({"scaling": {"minReplicas": replicas}} if replicas else {})).items():
            body["spec"][part] = body["spec"].get(part, {}) | fields
        return body

    def create(self, name, *, group="forebay:tenant:search", annotations=None, **changes):
        body, who = self.manifest(name, **changes), {"impersonate-user": "a-user", "impersonate-group": group}
        body["metadata"]["annotations"] = annotations
        reply = self.hub.http.post(self.path(), json=body, headers=who)
        assert reply.is_success, reply.text

    def status(self, name):
        return self.hub.get(self.path(name)).get("status", {})

    def condition(self, name, kind):
        return next((each for each in self.status(name).get("conditions", ()) if each["type"] == kind), {})

    def refusal(self, name):
        return until(lambda: (found := self.condition(name, "Admitted")).get("status") == "False" and found)

    def until_running(self, name, **replicas):
        def ready():
            return {each["cluster"]: each["readyReplicas"] for each in self.status(name).get("placedOn", ())}

        until(lambda: ready() == replicas and all(len(self.pods(at, name)) == count for at, count in replicas.items()))

    def pods(self, cluster, name=None):
        return self.members[cluster].get(
            "/api/v1/pods", labelSelector="forebay.dev/endpoint" + (f"={name}" if name else "")
        )

    def events(self, reason):
        return [
            each["message"] for each in self.hub.get("/api/v1/namespaces/search/events") if each["reason"] == reason
        ]
