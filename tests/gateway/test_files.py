import hashlib
import os
import socket

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.gateway import refusal, rows
from tests.support.processes import eventually

FORM = {"content-type": "multipart/form-data; boundary=b"}


def part(name, content, filename=None):
    named = f'; filename="{filename}"' if filename is not None else ""
    return f'--b\r\nContent-Disposition: form-data; name="{name}"{named}\r\n\r\n'.encode() + content + b"\r\n"


def stored(site):
    return {path.name for path in site.folder.glob("v1/files/*")}


def test_a_file_is_stored_listed_read_and_deleted(site, me):
    content = hashlib.shake_256(b"seed").digest(5_000_000)

    file = me.upload(("rows.jsonl", content))

    assert (file.bytes, file.filename, file.purpose, file.status) == (5_000_000, "rows.jsonl", "batch", "processed")
    assert file.expires_at - file.created_at == 30 * 86_400
    assert me.sdk.files.wait_for_processing(file.id) == file == me.sdk.files.list().data[0]
    assert me.sdk.files.content(file.id).content == content
    assert me.sdk.files.delete(file.id).deleted
    assert file.id not in stored(site)
    for call in (me.sdk.files.retrieve, me.sdk.files.content, me.sdk.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_lists_page_in_both_orders_also_while_their_files_are_deleted(me):
    ids = [me.upload(b"x").id for _ in range(7)]

    assert [file.id for file in me.sdk.files.list(limit=3)] == ids[::-1]
    assert [file.id for file in me.sdk.files.list(limit=2, order="asc", purpose="batch")] == ids
    assert me.sdk.files.list(purpose="batch_output").data == me.sdk.files.list(purpose="unstarted").data == []
    assert (me.sdk.files.list(limit=7).has_more, me.sdk.files.list(limit=6).has_more) == (False, True)
    assert [me.sdk.files.delete(file.id).id for file in me.sdk.files.list(limit=2)] == ids[::-1]


@pytest.mark.parametrize(
    ("given_name", "shown"), [("../../escaped", "escaped"), ("..", "upload"), ("", "upload"), ("né 日本.jsonl",) * 2]
)
def test_a_files_name_is_never_a_path(site, me, given_name, shown):
    form = part("file", b"x", given_name) + part("purpose", b"batch") + b"--b--\r\n"

    file = me.http.post("/v1/files", content=form, headers=FORM).json()

    assert (file["filename"], file["id"] in stored(site)) == (shown, True)
    assert not list(site.folder.parent.parent.rglob("escaped"))
    assert me.http.get(f"/v1/files/{file['id']}/content").headers["content-disposition"].isascii()


@pytest.mark.parametrize(
    ("form", "status"),
    [
        (part("purpose", b"batch") + b"--b--\r\n", 400),
        (part("file", b"x", "a") + b"--b--\r\n", 400),
        (part("purpose", b"fine-tune") + part("file", b"x", "a") + b"--b--\r\n", 400),
        (part("purpose", b"batch") + part("file", b"x", "a") * 2 + b"--b--\r\n", 400),
        (part("purpose", b"batch") + part("file", b"cut short", "a"), 400),
        (part("purpose", b"batch") + part("expires_after[seconds]", b"-1") + part("file", b"x") + b"--b--\r\n", 400),
        (b"not a form", 400),
        (part("purpose", b"b" * 100_000) + part("file", b"x", "a") + b"--b--\r\n", 413),
    ],
    ids=range(8),
)
def test_a_bad_form_is_refused_and_leaves_nothing(site, me, form, status):
    before = stored(site)

    assert refusal(me.http.post("/v1/files", content=form, headers=FORM))[0] == status
    assert (stored(site), me.sdk.files.list().data) == (before, [])


def test_any_content_comes_back_whole_however_it_is_cut(me):
    pieces = st.sampled_from([b"\r\n", b"--", b"\r\n--", b"-b", b"\r", b"x", b"\xff\0"])

    @settings(max_examples=40)
    @given(st.lists(pieces, max_size=12).map(b"".join).filter(lambda c: b"\r\n--b" not in c), st.integers(1, 60))
    def check(content, size):
        form = part("purpose", b"batch") + part("file", content, "a") + b"--b--\r\n"
        cut = (form[at : at + size] for at in range(0, len(form), size))
        file = me.http.post("/v1/files", content=cut, headers=FORM).json()
        assert me.http.get(f"/v1/files/{file['id']}/content").content == content

    check()


def test_a_file_over_the_limit_is_refused_before_it_is_sent_or_as_it_comes(site, me):
    before = stored(site)
    head = f"POST /v1/files HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {me.key}\r\ncontent-length: 50000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", me.http.base_url.port), timeout=10) as connection:
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"

    endless = [part("file", b"", "a"), *[b"x" * 2**20] * 40]
    assert refusal(me.http.post("/v1/files", content=iter(endless), headers=FORM)) == (413, "too_large")
    assert stored(site) == before


def test_an_upload_that_breaks_off_leaves_nothing(site, me):
    before = stored(site)
    head = f"POST /v1/files HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {me.key}\r\ncontent-length: 9999\r\n"
    with socket.create_connection(("127.0.0.1", me.http.base_url.port)) as connection:
        connection.sendall(f"{head}content-type: {FORM['content-type']}\r\n\r\n".encode() + part("file", b"x", "a"))
        eventually(lambda: stored(site) != before)

    eventually(lambda: stored(site) == before)


def test_a_download_that_the_store_cuts_short_is_not_taken_for_whole(site, me):
    file = me.upload(b"x" * 5_000_000)
    os.truncate(site.folder / "v1/files" / file.id, 3_000_000)

    with pytest.raises(httpx.RemoteProtocolError):
        me.http.get(f"/v1/files/{file.id}/content")


def test_stored_bytes_are_limited_and_deleting_makes_room(site):
    me = site.tenant(max_stored_bytes=100)
    first = me.upload(b"x" * 60)

    with pytest.raises(openai.APIStatusError) as refused:
        me.upload(b"x" * 41)
    assert (refused.value.status_code, refused.value.code) == (413, "storage_limit_exceeded")
    me.sdk.files.delete(first.id)
    assert me.upload(b"x" * 100).bytes == 100


@pytest.mark.slow
def test_a_file_lapses_but_outlasts_the_batch_that_reads_it(site, me):
    site.cell.simulator.set(fault="hang")
    short = {"expires_after": {"anchor": "created_at", "seconds": 2}}
    read, unread = me.upload(rows(3), **short), me.upload(b"x", **short)
    batch = me.sdk.batches.create(input_file_id=read.id, endpoint="/v1/chat/completions", completion_window="24h")

    eventually(lambda: unread.id not in stored(site))
    assert (me.sdk.files.list().data, read.id in stored(site)) == ([], True)
    site.cell.simulator.set(fault="none")
    assert me.ended(batch).request_counts.completed == 3
    eventually(lambda: read.id not in stored(site))
