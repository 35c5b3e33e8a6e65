import pytest

from forebay.errors import ConfigurationError
from forebay.settings import load_settings


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_CONFIG", str(tmp_path / "forebay.toml"))
    return tmp_path / "forebay.toml"


def test_the_defaults():
    settings = load_settings()

    assert (settings.request_timeout_seconds, settings.retry.waits) == (300, (4, 16, 64))
    assert settings.breaker.model_dump() == {"failures": 5, "reset_seconds": 60, "successes": 2}
    assert (settings.lease_seconds, settings.drain_seconds, settings.startup_wait_seconds) == (30, 25, 0)


def test_arguments_win_over_variables_which_win_over_the_file(config, monkeypatch):
    config.write_text('model = "file"\nlease_seconds = 1\n[breaker]\nfailures = 9\nsuccesses = 9\n')
    monkeypatch.setenv("FOREBAY_MODEL", "variable")
    monkeypatch.setenv("FOREBAY_BREAKER__FAILURES", "2")
    monkeypatch.setenv("FOREBAY_SERVERS", "http://a:1/v1/, http://b:2,http://a:1")
    monkeypatch.setenv("FOREBAY_RETRY__WAITS", "4,16")
    monkeypatch.setenv("FOREBAY_TENANTS__SUPPORT__WEIGHT", "3")
    monkeypatch.setenv("FOREBAY_REDIS_URL", "")
    # What Kubernetes sets for Services named forebay and forebay-redis.
    monkeypatch.setenv("FOREBAY_PORT", "tcp://redis:80")
    monkeypatch.setenv("FOREBAY_REDIS_SERVICE_HOST", "redis")
    monkeypatch.setenv("FOREBAY_REDIS_PORT_6379_TCP_PROTO", "tcp")

    settings = load_settings(model="argument")

    assert (settings.model, settings.lease_seconds, settings.redis_url) == ("argument", 1, None)
    assert (settings.breaker.failures, settings.breaker.successes) == (2, 9)
    assert (settings.servers, settings.retry.waits) == (("http://a:1", "http://b:2"), (4, 16))
    assert settings.tenants["support"].weight == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(config, encoding):
    config.write_bytes('model = "é"\r\n'.encode(encoding))

    assert load_settings().model == "é"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FOREBAY_BREAKER__FAILURE", "1", "Did you mean FOREBAY_BREAKER__FAILURES?"),
        ("FOREBAY_LEASE_SECONDS", "-1", "Bad setting lease_seconds (from FOREBAY_LEASE_SECONDS)"),
        ("FOREBAY_REQUEST_TIMEOUT_SECONDS", "nan", "Bad setting request_timeout_seconds"),
        ("FOREBAY_STARTUP_WAIT_SECONDS", "nan", "Bad setting startup_wait_seconds"),
        ("FOREBAY_RETRY__WAITS", "4,soon", "Bad setting retry.waits"),
        ("FOREBAY_ADMISSION__MAX_REQUESTS", "0", "Bad setting admission.max_requests"),
        ("FOREBAY_MODELS__X__LANE", "fast", "Bad setting models.x.lane"),
        ("FOREBAY_SERVERS", "http://user:secret@gpu", "belongs in server_api_key"),
        ("FOREBAY_SERVERS", "http://gpu:port", "expected a URL"),
        ("FOREBAY_REDIS_URL", "amqp://:secret@host", "expected a URL"),
        ("FOREBAY_SERVER_API_KEY", "secret\r\nX: y", "printable ASCII"),
        ("FOREBAY_CONFIG", "missing.toml", "Cannot read missing.toml"),
    ],
)
def test_a_bad_variable_is_named_and_its_value_is_not(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)

    with pytest.raises(ConfigurationError) as caught:
        load_settings()

    assert message in str(caught.value)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [("[retry]\nwait = [1]", r"Unknown setting retry\.wait \(from .*forebay\.toml\)"), ("a = \n", "TOML.*line 1")],
)
def test_a_bad_file_is_named(config, content, message):
    config.write_text(content)

    with pytest.raises(ConfigurationError, match=message):
        load_settings()


def test_secrets_stay_out_of_the_repr():
    assert "secret" not in repr(load_settings(redis_url="redis://:secret@host", server_api_key="secret"))
