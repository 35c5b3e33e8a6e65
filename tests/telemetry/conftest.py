import pytest

from tests.support.telemetry import OtlpReceiver


@pytest.fixture
def receiver():
    with OtlpReceiver() as receiver:
        yield receiver
