"""A real Kubernetes API server, controllers and scheduler. There is no kubelet, so no pod runs."""

import os
import ssl
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.ports import free_ports
from tests.support.processes import ROOT, SHARED
from tests.support.programs import skip_without

LAUNCHER = SHARED / "bin" / "kube-lab"
NEEDS_LAB = [
    pytest.mark.heavy,
    pytest.mark.timeout(600),
    skip_without(LAUNCHER, "the launcher of a Kubernetes control plane in ../shared"),
]


def _kubectl():
    return max(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")).glob("kube-lab-*/bin/kubectl"))


class Lab(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"

    def __enter__(self):
        with ExitStack() as stack:
            stack.callback(subprocess.run, ["bash", LAUNCHER, "down", self.folder], check=False)
            subprocess.check_output(["bash", LAUNCHER, "up", self.folder, str(free_ports(3)[0])])
            self._config = yaml.safe_load(self.kubeconfig.read_text())
            cluster = self._config["clusters"][0]["cluster"]
            self.http = httpx.Client(
                base_url=cluster["server"],
                verify=ssl.create_default_context(cafile=cluster["certificate-authority"]),
                headers={"authorization": f"Bearer {self._config['users'][0]['user']['token']}"},
                trust_env=False,
                timeout=30,
            )
            stack.enter_context(self.http)
            self.push(stack.pop_all())
        return self

    @property
    def variables(self):
        """For a shell in which `kubectl` is to reach this lab."""
        cache = {"KUBECACHEDIR": str(self.folder / "cache")}
        return cache | {"KUBECONFIG": str(self.kubeconfig), "PATH": f"{_kubectl().parent}:{os.environ['PATH']}"}

    def kubectl(self, arguments, content=None, *, check=True):
        flags = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'cache'}", "--warnings-as-errors"]
        done = subprocess.run(
            [_kubectl(), *flags, *arguments.split()], cwd=ROOT, input=content, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def get(self, path, **params):
        """An object, a list's items, or None."""
        reply = self.http.get(path, params=params)
        if reply.status_code == 404:
            return None
        body = reply.raise_for_status().json()
        return body.get("items", body)

    def merge(self, path, changes):
        reply = self.http.patch(path, json=changes, headers={"content-type": "application/merge-patch+json"})
        assert reply.is_success, reply.text

    def kubeconfig_of(self, namespace, account):
        token = self.kubectl(f"create token {account} -n {namespace}").strip()
        path = self.folder / f"{account}.kubeconfig"
        path.write_text(yaml.safe_dump(self._config | {"users": [{"name": "admin", "user": {"token": token}}]}))
        return path
