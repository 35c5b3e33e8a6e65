import pytest

from tests.support.console import Console
from tests.support.gateway import OPERATOR, Gateway


@pytest.fixture
def gateway(cell, tmp_path):
    prices = {"models__simulator__input_price": 1000, "models__simulator__output_price": 2000}
    gateway = Gateway(cell, tmp_path / "files", gateway__operator_key=OPERATOR, breaker__reset_seconds=1, **prices)
    yield gateway
    gateway.caller(OPERATOR).cancel_everything()


@pytest.fixture
def operator(gateway):
    return gateway.caller(OPERATOR).http


@pytest.fixture
def page(browser, gateway):
    page = Console(browser, gateway.url)
    yield page
    assert page.errors() == []
