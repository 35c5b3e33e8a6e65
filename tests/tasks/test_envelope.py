"""The form in which a job's message waits in Redis."""

import json
import zlib

from hypothesis import given
from hypothesis import strategies as st
from kombu import Connection

from forebay.messages.envelope import body_in, encode_body, open_end, sealed
from forebay.tasks import chat

HEADERS = {"task": "t", "id": "0}}", "body": "x"}
START = open_end({"headers": HEADERS, "body": "old", "properties": {"body_encoding": "base64", "delivery_tag": "1"}})


@given(st.binary(min_size=1) | st.binary().map(b"[".__add__) | st.text().map(lambda text: encode_body([text], {}, {})))
def test_any_body_comes_out_as_it_went_in_for_forebay_and_for_kombu(body):
    message = json.loads(sealed(START, body))

    with Connection("memory://") as connection:
        assert connection.channel().message_to_python(message).body == body
    assert (body_in(message), message["headers"]) == (body, HEADERS)


def test_a_long_body_takes_a_third_more_however_many_quotes_it_has():
    for body in (encode_body(['"' * 2**20], {}, {}), zlib.compress(b"[]") * 2**17):
        assert len(sealed(START, body)) - len(START) < 4 / 3 * len(body) + 30


def test_a_waiting_prompt_takes_its_own_length_by_every_way_of_sending(cell):
    def sizes(prompt):
        jobs = [chat.delay(prompt), chat.apply_async([prompt], countdown=9), *chat.delay_many([prompt] * 2)]
        return [cell.redis.client.strlen(f"forebay:v2:message:{job.id}") for job in jobs]

    assert [long - short for short, long in zip(sizes("a"), sizes("a" * 3001), strict=True)] == [3000] * 4
    cell.command("cancel", "--tenant", "default")
