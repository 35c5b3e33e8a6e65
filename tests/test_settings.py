from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay.errors import ConfigurationError
from forebay.queue.connection import master_options
from forebay.settings import load_settings
from forebay.settings.redis_url import parse_redis_url, public_url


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
    assert ([s.url for s in settings.servers], settings.retry.waits) == (["http://a:1", "http://b:2"], (4, 16))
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
    settings = load_settings(
        redis_url="redis://:hush@host",
        server_api_key="hush",
        gateway={"operator_key": "hush-of-the-operator", "webhook_secret": "hush-of-a-hook"},
        tenants={"acme": {"api_key": "hush-of-the-tenant", "webhook_secret": "hush-of-a-hook"}},
    )

    assert "hush" not in repr(settings)


@pytest.mark.parametrize(
    "url",
    [
        "redis://a:1,b:2/0",
        "redis+sentinel://:secret@a:1",
        "redis+sentinel://:secret@a:port/jobs",
        "redis+sentinel://a,/jobs/0",
        "redis+sentinel://a/jobs/zero",
        "redis://:secret/with-a-slash@a/0",
        "redis://:secret@a/0?wait_replicas=-1",
    ],
)
def test_a_bad_redis_url_is_refused_without_its_password(url):
    with pytest.raises(ConfigurationError, match="Bad setting redis_url") as caught:
        load_settings(redis_url=url)
    assert "secret" not in str(caught.value)


@given(st.text(min_size=1), st.text(min_size=1), st.lists(st.sampled_from(["a", "10.0.0.1", "::1"]), min_size=1))
def test_a_sentinel_url_gives_back_its_parts(password, name, hosts):
    places = ",".join(f"[{host}]:7" if ":" in host else f"{host}:7" for host in hosts)
    url = f"rediss+sentinel://u:{quote(password, safe='')}@{places}/{quote(name, safe='')}/3?wait_replicas=2"

    parts = parse_redis_url(url)

    assert (parts.hosts, parts.master_name, parts.wait_replicas) == (tuple((host, 7) for host in hosts), name, 2)
    assert master_options(parts) == {"username": "u", "password": password, "db": 3, "ssl": True}
    assert public_url(url) == f"rediss+sentinel://{places}/{quote(name, safe='')}/3"
