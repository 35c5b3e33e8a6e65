"""A gateway and a real S3 server, each in its own process."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
import httpx
import psutil

from benchmarks.rig import running, wait_until
from forebay.local.process import free_port

KEY = "the-benchmarks-key"


@contextmanager
def gateway(port: int, variables: Mapping[str, str]) -> Iterator[psutil.Process]:
    command = [sys.executable, "-m", "forebay", "gateway", "--port", str(port)]
    with running(command, {"FOREBAY_TENANTS__BENCH__API_KEY": KEY, **variables}) as process:
        wait_until(lambda: httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success, "the gateway")
        yield process


@contextmanager
def object_store(weed: str, folder: Path, pick_port: Callable[[], int] = free_port) -> Iterator[dict[str, str]]:
    """SeaweedFS, which checks each request's signature. Yields the variables that point a gateway at it."""
    (folder / "weed").mkdir()
    identity = {"name": "all", "credentials": [{"accessKey": "forebay", "secretKey": KEY}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": pick_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = ports | {
        "ip": "127.0.0.1",
        "dir": folder / "weed",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 100,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3",
        "filer.localSocket": folder / "filer",
    }
    url = f"http://127.0.0.1:{ports['s3.port']}"
    variables = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "forebay",
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "FOREBAY_GATEWAY__FILES_URL": "s3://forebay/files",
    }

    def takes_an_object() -> bool:
        with suppress(OSError):
            bucket_of(variables).makedirs("forebay", exist_ok=True)
            bucket_of(variables).pipe("forebay/ready", b"x")
            return True
        return False

    with running([weed, "server", *(f"-{name}={value}" for name, value in flags.items())]):
        wait_until(lambda: httpx.get(url, trust_env=False).status_code, "SeaweedFS")
        wait_until(takes_an_object, "a bucket")
        yield variables


def bucket_of(variables: Mapping[str, str]) -> fsspec.AbstractFileSystem:
    login = {"key": variables["AWS_ACCESS_KEY_ID"], "secret": variables["AWS_SECRET_ACCESS_KEY"]}
    return fsspec.filesystem("s3", endpoint_url=variables["AWS_ENDPOINT_URL"], use_listings_cache=False, **login)
