import json

import pytest

from forebay.batches.journal import Journal
from forebay.errors import InputError

DIGEST = "0123456789abcdef0123"


def result(line, error=None):
    return {"custom_id": f"r{line}", "line": line, "answer": "é\u2028", "response": None, "error": error}


def test_a_file_cut_at_any_byte_resumes_with_each_whole_row_and_no_other(tmp_path):
    path = tmp_path / "out.jsonl"
    with Journal(path, DIGEST) as journal:
        journal.append([result(3), result(900, {"code": "x"})])
    whole = path.read_bytes()
    assert whole.isascii()
    ends = [whole.index(b"\n"), len(whole) - 1]

    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut] + b"\0" * (cut % 3))
        with Journal(path, DIGEST) as journal:
            assert [3 in journal, 900 in journal] == [cut >= end for end in ends]
            journal.append([result(line) for line in (3, 900) if line not in journal])
        assert [json.loads(line)["line"] for line in path.read_bytes().splitlines()] == [3, 900]


def test_format_1_opens(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text(
        '{"id": "fb1-0123456789abcdef0123-2", "custom_id": "a", "line": 2, "answer": null, "response": null, '
        '"error": {"code": "invalid_request", "message": "line 2: has neither"}}\n'
    )

    with Journal(path, DIGEST) as journal:
        assert (2 in journal, 1 in journal, journal.failed) == (True, False, 1)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"my notes, with no line break", "line 1: not a result of forebay run"),
        (b'{"id": "batch_req_1", "custom_id": "a"}\n', "line 1: not a result of forebay run"),
        (b'{"id": "fb1-0123456789abcdef0123-1"}\ndamage\n{"id": "fb', "line 2: .*Remove that line"),
        (b'{"id": "fb1-ffffffffffffffffffff-1"}\n{"id": "fb', "a different input"),
        (b'{"id": "fb2-0123456789abcdef0123-1"}\n', "a later Forebay"),
    ],
)
def test_a_file_that_is_not_this_runs_is_refused_and_left_untouched(tmp_path, content, reason):
    path = tmp_path / "out.jsonl"
    path.write_bytes(content)

    with pytest.raises(InputError, match=reason), Journal(path, DIGEST):
        pass

    assert path.read_bytes() == content
