"""Runs a pod of a lab as a kubelet would: with what its spec and the API server give it, and nothing else."""

import base64
import json
import re
from pathlib import Path


class Kubelet:
    def __init__(self, machine, lab, model):
        self._machine, self._lab, self._model = machine, lab, model
        self.claims = {}

    def admitted(self, namespace, template):
        """Return the pod that the API server makes of a template, with its service account's volume."""
        pod = {"metadata": template.get("metadata", {}) | {"name": "trial"}, "spec": template["spec"]}
        reply = self._lab.http.post(f"/api/v1/namespaces/{namespace}/pods", json=pod, params={"dryRun": "All"})
        assert reply.is_success, reply.text
        return reply.json()

    def add(self, pod):
        """Return its container, which has not been started."""
        spec, namespace = pod["spec"], pod["metadata"]["namespace"]
        (wanted,) = spec["containers"]
        image, env = self._machine.image(wanted["image"], self._model), self._environment(namespace, wanted)
        security = spec.get("securityContext", {}) | wanted["securityContext"]
        user = "{runAsUser}:{runAsGroup}".format_map(security) if "runAsUser" in security else None
        volumes = {volume["name"]: self._volume(pod, volume, security) for volume in spec.get("volumes", ())}
        command = [
            *wanted.get("command", image.entrypoint),
            *wanted.get("args", [] if "command" in wanted else image.command),
        ]
        container = self._machine.add(
            wanted["name"],
            image,
            command=[_expanded(word, env) for word in command],
            env=env,
            mounts={
                mount["mountPath"]: (volumes[mount["name"]] / mount.get("subPath", ""), mount.get("readOnly", False))
                for mount in wanted.get("volumeMounts", ())
            },
            ports={port["containerPort"] for port in wanted.get("ports", ())},
            is_read_only=security.get("readOnlyRootFilesystem", False),
            user=user,
        )
        container.pod = pod
        return container

    def expose(self, service, containers):
        """Give a Service its names, which lead to the container that it selects."""
        name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
        selector = service["spec"]["selector"].items()
        (target,) = (each for each in containers if selector <= each.pod["metadata"].get("labels", {}).items())
        ports = {
            port["port"]: port_of(target, port.get("targetPort", port["port"])) for port in service["spec"]["ports"]
        }
        self._machine.name([name, f"{name}.{namespace}.svc"], target, ports)

    def _environment(self, namespace, wanted):
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self._lab.http.base_url.port)}
        for source in wanted.get("envFrom", ()):
            ((kind, reference),) = source.items()
            env |= self._data(namespace, kind, reference)
        for variable in wanted.get("env", ()):
            if "value" in variable:
                env[variable["name"]] = _expanded(variable["value"], env)
                continue
            ((kind, reference),) = variable["valueFrom"].items()
            data = self._data(namespace, kind, reference)
            if reference["key"] in data or not reference.get("optional"):
                env[variable["name"]] = data[reference["key"]]
        return env

    def _data(self, namespace, kind, reference):
        is_secret = kind.startswith("secret")
        found = self._lab.get(
            f"/api/v1/namespaces/{namespace}/{'secrets' if is_secret else 'configmaps'}/{reference['name']}"
        )
        assert found or reference.get("optional"), f"There is no {reference['name']}"
        data = found["data"] if found else {}
        return {name: base64.b64decode(text).decode() for name, text in data.items()} if is_secret else data

    def _volume(self, pod, volume, security):
        namespace = pod["metadata"]["namespace"]
        if claim := volume.get("persistentVolumeClaim"):
            # A new disk is root's, and only fsGroup opens it to the pod.
            folder = self._machine.new_folder(
                f"0:{security.get('fsGroup', 0)}", 0o2775 if "fsGroup" in security else 0o755
            )
            return self.claims.setdefault(claim["claimName"], folder)
        if "emptyDir" in volume:
            return self._machine.new_folder(mode=0o777)
        if "secret" in volume:
            files = self._data(namespace, "secret", {"name": volume["secret"]["secretName"]})
        else:
            assert volume["name"].startswith("kube-api-access-"), volume
            token = self._lab.kubectl(f"create token {pod['spec']['serviceAccountName']} -n {namespace}").strip()
            files = self._data(namespace, "configMap", {"name": "kube-root-ca.crt"}) | {
                "token": token,
                "namespace": namespace,
            }
        folder = self._machine.new_folder()
        for name, text in files.items():
            Path(folder, name).write_text(text)
        return folder


def port_of(container, port):
    (wanted,) = container.pod["spec"]["containers"]
    return (
        port
        if isinstance(port, int)
        else next(each["containerPort"] for each in wanted["ports"] if each["name"] == port)
    )


def until_probes_pass(container):
    (wanted,) = container.pod["spec"]["containers"]
    assert "readinessProbe" in wanted
    for probe in filter(None, (wanted.get(f"{kind}Probe") for kind in ("startup", "liveness", "readiness"))):
        match probe:
            case {"httpGet": {"path": path, "port": port}}:
                # A kubelet names the pod's address as the host.
                http = container.http(port_of(container, port), headers={"host": "127.0.0.2"})
                container.until(lambda http=http, path=path: http.get(path).is_success)
            case {"tcpSocket": {"port": port}}:
                container.until(lambda port=port: not container.network.connect(port_of(container, port)).close())
            case {"exec": {"command": command}}:
                container.until(lambda command=command: container.succeeds(command))
            case _:
                raise AssertionError(json.dumps(probe))


def _expanded(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)
