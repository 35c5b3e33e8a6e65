import pytest

from forebay.simulator.options import Options
from forebay.simulator.threaded import Simulator
from tests.support.cell import Cell
from tests.support.gateway import OPERATOR, Gateway
from tests.support.hooks import HookReceiver
from tests.support.processes import RedisServer, eventually

SECRET = "whsec_c2hhcmVkIHNlY3JldCBmb3IgdGVzdHM="
SETTINGS = {
    "gateway__operator_key": OPERATOR,
    "gateway__max_body_bytes": 4_000_000,
    "gateway__max_file_bytes": 40_000_000,
    "gateway__max_rows": 6000,
    "gateway__wait_seconds": 1,
    "gateway__webhook_secret": SECRET,
    "tenants__acme__api_key": "the-key-of-acme",
    "tenants__acme__webhook_secret": "acme's own secret",
    "tenants__acme__models": "small",
    "models__small__target": "simulator",
    "admission__find_limit": False,
    "retry__waits": "0",
}


@pytest.fixture(scope="session")
def _site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with (
        RedisServer(folder) as redis_server,
        Simulator() as simulator,
        HookReceiver() as hooks,
        Cell(redis_server, simulator, has_app=False) as cell,
    ):
        gateway = Gateway(cell, folder / "files", gateway__webhook_hosts=hooks.host, **SETTINGS)
        gateway.folder, gateway.hooks = folder / "files", hooks
        cell.start_worker(concurrency=64, **SETTINGS)
        yield gateway


@pytest.fixture
def site(_site):
    """One gateway and worker for the tests that break nothing. Each test has tenants of its own."""
    cell = _site.cell
    printed = len(_site.process.output)
    try:
        yield _site
    finally:
        cell.simulator.set(**Options().model_dump())
        print(_site.process.output[printed:][-6000:])
    eventually(lambda: not cell.leftovers(), timeout=10)
    assert "Traceback" not in _site.process.output[printed:]


@pytest.fixture
def me(site):
    return site.tenant()


@pytest.fixture
def gateways(cell, tmp_path):
    """Starts a gateway of the test's own."""
    return lambda **options: Gateway(cell, tmp_path / "files", **options)
