"""Containers without an engine: each has its own files, user and network, and only the variables that it is given."""

import itertools
import os
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from tests.deploy.images import image_of
from tests.deploy.networks import Network
from tests.support.processes import ROOT, Process, eventually
from tests.support.programs import program

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs")
_PYTHON = (sys.base_prefix, sys.prefix, ROOT / "src")


class Machine(ExitStack):
    """Runs containers, and gives them names by which they reach each other."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.host = self.enter_context(Network(is_the_hosts=True))
        self.containers = []
        self.hosts_file = folder / "hosts"
        self.hosts_file.write_text("127.0.0.1 localhost\n")
        self._numbers = itertools.count(2)
        self._links = []

    def new_folder(self, owner="0:0", mode=0o755):
        (folder := self.folder / str(next(self._numbers))).mkdir()
        os.chown(folder, *map(int, owner.split(":")))
        folder.chmod(mode)
        return folder

    def image(self, name, model):
        return image_of(name, self.new_folder() / "image", model)

    def add(self, name, image, **options):
        container = self.enter_context(Container(self, name, image, **options))
        self.containers.append(container)
        for link in self._links:
            container.link(*link)
        return container

    def name(self, names, target, ports):
        """`ports` has the target's port for each of the name's. Returns the name's address."""
        address = f"127.0.1.{next(self._numbers)}"
        for port, target_port in ports.items():
            self._link((address, port), target.network, target_port)
        with self.hosts_file.open("a") as file:
            file.write(f"{address} {' '.join(names)}\n")
        return address

    def share(self, port):
        """Let the containers reach a server of the test's own at its own address."""
        self._link(("127.0.0.1", port), self.host, port)

    def _link(self, *link):
        self._links.append(link)
        for container in self.containers:
            container.link(*link)

    def __exit__(self, *exc_info):
        for container in self.containers:
            print(f"--- {container.name}\n{container.output[-3000:]}")
        return super().__exit__(*exc_info)


class Container(ExitStack):
    def __init__(self, machine, name, image, *, command, env, mounts, ports, is_read_only, user=None):
        """`mounts` has a path of this machine and whether it is read-only, by the path in the container."""
        super().__init__()
        self.name, self.env, self._command, self._ports, self._machine = name, env, command, ports, machine
        self.network, self.process = self.enter_context(Network()), None
        uid, gid = (user or image.user).split(":")
        assert uid != "0"
        flags = ["--unshare-pid", "--die-with-parent", "--clearenv", "--proc", "/proc", "--dev", "/dev"]
        flags += ["--perms", "1777", "--dir", "/tmp", *_bound(machine.hosts_file, "/etc/hosts", True)]
        for path in (*_SYSTEM, *_PYTHON):
            flags += _bound(path, path, True) if Path(path).exists() else []
        own = {path: (machine.new_folder(image.user), is_read_only) for path in image.own_folders}
        files = {path: (source, True) for path, source in image.files.items()}
        for path, (source, is_kept) in (files | own | mounts).items():
            flags += _bound(source, path, is_kept)
        flags += ["--remount-ro", "/"] * is_read_only + ["--chdir", image.workdir]
        flags += [word for pair in ({"HOME": "/"} | image.env | env).items() for word in ("--setenv", *pair)]
        as_user = ["/usr/bin/setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--no-new-privs"]
        self._inside = [program("bwrap"), *flags, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", *as_user]

    @property
    def output(self):
        return self.process.output if self.process else ""

    def link(self, address, target, port):
        # Its own server would not be able to listen there.
        if address[1] not in self._ports:
            self.network.forward(address, target, port)

    def start(self):
        self.process = self.enter_context(self.network.call(Process, [*self._inside, *self._command]))
        return self

    def succeeds(self, command):
        with self.network.call(Process, [*self._inside, *command]) as process:
            return process.wait() == 0

    def publish(self, port):
        """Return a port of this machine that leads to one of the container's."""
        return self._machine.host.forward(("127.0.0.1", 0), self.network, port)

    def http(self, port, **options):
        url = f"http://127.0.0.1:{self.publish(port)}"
        return self.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60, **options))

    def until(self, condition):
        def holds():
            assert self.process.popen.poll() is None, f"{self.name} has ended:\n{self.output}"
            with suppress(httpx.TransportError, socket.error):
                return condition()

        return eventually(holds, timeout=90, every=0.3)


def _bound(source, path, is_read_only):
    # The folders that bubblewrap makes by itself are open to root alone.
    above = [word for folder in Path(path).parents[::-1] for word in ("--dir", folder)]
    return [*above, "--ro-bind" if is_read_only else "--bind", source, path]
