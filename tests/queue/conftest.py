import pytest


@pytest.fixture
def client(redis_server):
    return redis_server.client
