import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay.admission.sizes import Size, Sizer
from forebay.errors import ConfigurationError, InvalidJob
from forebay.protocol.routes import CHAT, COMPLETE, EMBED
from forebay.protocol.routes.base import LARGEST_SIZE

SIZER = Sizer("tokens", 500)
IMAGE = {"type": "image_url", "image_url": {"url": "data:" + "A" * 9995}}


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def by_seed(body):
    return body["seed"]


@pytest.mark.parametrize(
    ("route", "body", "size"),
    [
        (CHAT, said("x" * 400), Size(104, 400, LARGEST_SIZE)),
        (CHAT, said("語" * 100) | {"max_tokens": 9, "n": 3}, Size(79, 300, 27, sequences=3)),
        (CHAT, said([{"type": "text", "text": "four"}, IMAGE, IMAGE]), Size(1005, 20_022, LARGEST_SIZE)),
        (COMPLETE, {"prompt": ["abcd", "efgh"], "max_tokens": 5}, Size(2, 8, 10, sequences=2)),
        (COMPLETE, {"prompt": [1, 2, 3], "max_tokens": 5}, Size(3, 12, 5)),
        (EMBED, {"input": [[1, 2], [3]]}, Size(3, 12, 0, sequences=2)),
    ],
)
def test_text_images_and_token_ids_are_measured(route, body, size):
    assert SIZER.measure(route, body)._replace(prefixes=()) == size


def test_the_users_function_gives_a_measure_of_its_own():
    assert Sizer(f"{__name__}:by_seed", 1).measure(CHAT, said("x") | {"seed": 41.7}).own == 42


@pytest.mark.parametrize("body", [{}, {"seed": -1}, {"seed": float("nan")}, {"seed": "secret"}])
def test_a_function_that_fails_refuses_the_job_and_quotes_nothing(body):
    with pytest.raises(InvalidJob, match="by_seed") as refusal:
        Sizer(f"{__name__}:by_seed", 1).measure(CHAT, body)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("name", ["no_such_module:size", f"{__name__}:missing", f"{__name__}:IMAGE"])
def test_a_function_that_is_not_there_is_a_bad_setting(name):
    with pytest.raises(ConfigurationError, match=r"scheduling\.sizer"):
        Sizer(name, 1).check()


def test_only_a_request_with_some_content_has_a_prompt():
    assert not any(map(CHAT.has_prompt, [{}, said(""), said(None), said([]), {"prompt": [""]}, {"input": []}]))
    assert all(map(CHAT.has_prompt, [said(" "), said([IMAGE]), {"prompt": [0]}, {"input": ["", "x"]}]))


keys = st.sampled_from(["messages", "content", "text", "prompt", "input", "tools", "tool_calls", "max_tokens", "n"])
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))


@given(st.dictionaries(keys, values))
def test_any_body_has_a_size_that_redis_can_count(body):
    # The sixth, where there is one, has the hashes of its prefixes.
    assert all(0 <= measure <= LARGEST_SIZE for measure in SIZER.measure(CHAT, body).encode()[:5])
