"""What each image gives a container. Ours are read from their Dockerfiles, over this machine's own programs."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.processes import ROOT, redis_program
from tests.support.programs import program
from tests.support.stand_ins import NVML, TORCH

NOT_AT_HAND = {"grafana/grafana", "jaegertracing/jaeger", "otel/opentelemetry-collector"}
ALIAS = "an-alias"
_VLLM = """
import argparse, os, sys
from forebay.cli.simulate import simulate
from forebay.simulator.options import Options

parser = argparse.ArgumentParser(allow_abbrev=False)
for name, default in (("--host", "0.0.0.0"), ("--port", "8000"), ("--served-model-name", sys.argv[2])):
    parser.add_argument(name, default=default)
flags = parser.parse_known_args(sys.argv[3:])[0]
assert not sys.argv[2].startswith("/") or os.path.exists(f"{sys.argv[2]}/config.json")
Options.model_fields["api_key"].default = os.environ.get("VLLM_API_KEY") or None
Options.model_rebuild(force=True)
simulate(int(flags.port), flags.host, flags.served_model_name)
"""
_HF = """
import os, pathlib, sys

assert sys.argv[1] == "download"
folder = pathlib.Path(sys.argv[-1] if "--local-dir" in sys.argv else os.environ["HF_HUB_CACHE"])
folder.mkdir(parents=True, exist_ok=True)
(folder / "config.json").touch()
"""


@dataclass
class Image:
    user: str
    workdir: str = "/"
    entrypoint: list = field(default_factory=list)
    command: list = field(default_factory=list)
    env: dict = field(default_factory=lambda: {"PATH": "/opt/base:/usr/bin:/bin"})
    files: dict = field(default_factory=dict)
    """By their path in the container, those of this machine."""
    own_folders: list = field(default_factory=list)
    """Those that its user owns, as a new Docker volume there then does."""
    health_check: list | None = None


def image_of(name, folder, model):
    """`name` is an image's or a Dockerfile's. `model` is what the worker's settings file gives an alias."""
    folder.mkdir(parents=True)
    match name.partition(":")[0]:
        case "forebay-worker" | "Dockerfile.worker":
            image = _built("Dockerfile.worker", Image("0:0"))
            uid, gid = image.user.split(":")
            for file, entry in (
                ("passwd", f"forebay:x:{uid}:{gid}::/home/forebay:\n"),
                ("group", f"forebay:x:{gid}:\n"),
            ):
                (folder / file).write_text(entry)
                image.files[f"/etc/{file}"] = folder / file
            # As its users do before they build it.
            workers = image.files["/app/workers"] = shutil.copytree(image.files["/app/workers"], folder / "workers")
            with (workers / "forebay.toml").open("a") as settings:
                settings.write(f'[models.{ALIAS}]\ntarget = "{model}"\n')
            return image
        case "forebay-vllm" | "Dockerfile.vllm":
            return _built("Dockerfile.vllm", _vllm_base(folder))
        case "vllm/vllm-openai-cpu":
            # The real one is root, which this test never is.
            return _vllm_base(folder)
        case "redis":
            return Image("999:999", "/data", files={"/opt/base/redis-server": redis_program()}, own_folders=["/data"])
        case "prom/prometheus":
            flags = ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]
            return Image("65534:65534", "/prometheus", [program("prometheus")], flags, own_folders=["/prometheus"])
    raise AssertionError(f"Nothing stands in for the image {name}")


def _vllm_base(folder):
    """The simulator stands in for vLLM, on a Python whose torch sees eight GPUs."""
    (folder / "torch.py").write_text(TORCH.replace('int(os.environ["STAND_IN_GPUS"])', "8"))
    (folder / "pynvml.py").write_text(NVML)
    python = f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:/opt/base exec {sys.executable} "$@"\n'
    for name, text in (("python3", python), ("vllm", _VLLM), ("hf", _HF)):
        (folder / name).write_text(text if name == "python3" else f"#!{sys.executable}{text}")
        (folder / name).chmod(0o755)
    return Image("65534:65534", entrypoint=["vllm", "serve"], files={"/opt/base": folder})


def _built(dockerfile, image):
    last_stage = re.sub(r"\\\n", " ", (ROOT / dockerfile).read_text()).rpartition("\nFROM ")[2]
    for word, rest in re.findall(r"^([A-Z]+) (.*)", last_stage, re.MULTILINE):
        match word, shlex.split(rest):
            case "ENV", pairs:
                image.env |= dict(pair.split("=", 1) for pair in pairs)
            case "COPY", ["--from=build", _, target]:
                image.files[target] = sys.prefix
            case "COPY", [source, target]:
                image.files[str(Path(image.workdir, target))] = ROOT / source
            case "RUN", _:
                image.own_folders += re.findall(r"(?:--group forebay|chown \S+) (/\w+)", rest)
            case "USER" | "WORKDIR", [value]:
                setattr(image, word.lower(), value)
            case "CMD" | "ENTRYPOINT" | "HEALTHCHECK", _:
                part = {"CMD": "command", "ENTRYPOINT": "entrypoint", "HEALTHCHECK": "health_check"}[word]
                setattr(image, part, json.loads(rest[rest.index("[") :]))
            case _:
                assert word == "EXPOSE", f"{dockerfile} has a line that is not understood here: {word} {rest}"
    return image
