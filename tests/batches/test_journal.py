import json

import pytest

from forebay.batch.rows.results import RowJournal
from forebay.errors import InputError

DIGEST = "0123456789abcdef0123"
WHOLE = b'{"id": "fb1-0123456789abcdef0123-1", "custom_id": "a", "line": 1, "error": null}\n'


def result(line, error=None):
    return {"custom_id": f"r{line}", "line": line, "answer": "é\u2028", "response": None, "error": error}


def test_a_file_cut_at_any_byte_resumes_with_each_whole_row_and_no_other(tmp_path):
    path = tmp_path / "out.jsonl"
    with RowJournal(path, DIGEST) as journal:
        journal.append([result(3), result(900, {"code": "x", "message": "y"})])
    whole = path.read_bytes()
    assert whole.isascii()
    ends = [whole.index(b"\n"), len(whole) - 1]

    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut] + b"\0" * (cut % 3))
        with RowJournal(path, DIGEST) as journal:
            assert [3 in journal, 900 in journal] == [cut >= end for end in ends]
            journal.append([result(line) for line in (3, 900) if line not in journal])
        assert [json.loads(line)["line"] for line in path.read_bytes().splitlines()] == [3, 900]


def test_format_1_opens(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text(
        '{"id": "fb1-0123456789abcdef0123-2", "custom_id": "a", "line": 2, "answer": null, "response": null, '
        '"error": {"code": "invalid_request", "message": "line 2: has neither"}}\n'
    )

    with RowJournal(path, DIGEST) as journal:
        assert (2 in journal, 1 in journal, journal.failed) == (True, False, 1)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"my notes, with no line break", "line 1: not a result of forebay run"),
        (b'{"id": "batch_req_1", "custom_id": "a"}\n', "line 1: not a result of forebay run"),
        (WHOLE + b'damage\n{"id": "fb', "line 2: .*Remove that line"),
        (WHOLE.replace(b"null", b"3"), "line 1: not a result of forebay run"),
        (b'{"id": "fb1-ffffffffffffffffffff-1"}\n{"id": "fb', "a different input"),
        (b'{"id": "fb2-0123456789abcdef0123-1"}\n', "a later Forebay"),
    ],
)
def test_a_file_that_is_not_this_runs_is_refused_and_left_untouched(tmp_path, content, reason):
    path = tmp_path / "out.jsonl"
    path.write_bytes(content)

    with pytest.raises(InputError, match=reason), RowJournal(path, DIGEST):
        pass

    assert path.read_bytes() == content


def test_a_rewrite_keeps_the_lock_and_the_mode_and_one_that_fails_changes_nothing(tmp_path):
    def failing():
        yield result(1)
        raise OSError(28, "No space left on device")

    path = tmp_path / "out.jsonl"
    with RowJournal(path, DIGEST) as journal:
        journal.append([result(10), result(9)])
        path.chmod(0o600)
        with pytest.raises(InputError, match="No space left"):
            journal.rewrite(failing())
        journal.rewrite(journal.in_order())
        journal.append([result(2)])

        with pytest.raises(InputError, match="Another forebay run"), RowJournal(path, DIGEST):
            pass

    assert [json.loads(line)["line"] for line in path.read_bytes().splitlines()] == [9, 10, 2]
    assert (list(tmp_path.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o600)
