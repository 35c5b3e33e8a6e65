"""The first reading of a batch's file. A bad line fails the batch; a bad request in a good line fails alone, later."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from sqlite3 import Connection

from forebay.batch.openai_line import BadLine, check_id_is_new, route_of_line
from forebay.errors import InputError
from forebay.files.scratch import scratch_table
from forebay.files.source import Readable
from forebay.files.text import TextFile
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import MOST_VALUES
from forebay.gateway.errors import ApiError
from forebay.gateway.models import LineError
from forebay.gateway.validation import MOST_MODELS
from forebay.protocol.requests import with_extra_body
from forebay.protocol.routes import ROUTE_OF_URL
from forebay.queue.records import LONGEST_NAME
from forebay.tables.json_records import read_lines
from forebay.tables.records import Record

MOST_ERRORS = 100
LONGEST_CUSTOM_ID = 512
_GZIP = b"\x1f\x8b"


@dataclass
class Findings:
    total: int = 0
    models: set[str | None] = field(default_factory=set)
    errors: list[LineError] = field(default_factory=list)


def text_of(file: Readable, charset: str | None) -> TextFile:
    return TextFile(file, charset, advice="Upload it as UTF-8, or with its encoding in the field charset: {example}.")


def records_of(file: TextFile) -> Iterator[Record]:
    return read_lines(file, MOST_VALUES)


def validate(
    file: Readable,
    charset: str | None,
    endpoint: str,
    principal: Principal,
    most_rows: int,
    goes_on: Callable[[], bool],
) -> Findings:
    found = Findings()
    if file.start(2) == _GZIP:
        # A small upload could unpack to any size.
        found.errors.append(LineError(code="invalid_file", message="The file is gzip. Upload it unpacked."))
        return found
    with scratch_table() as ids:
        try:
            for record in records_of(text_of(file, charset)):
                found.total += 1
                if found.total > most_rows:
                    found.errors.append(_error(record, "too_many_rows", f"a batch has at most {most_rows:,} rows"))
                elif error := _error_in(record, endpoint, ids) or _forbidden(record, principal):
                    found.errors.append(error)
                else:
                    found.models.add(_model_of(record))
                if len(found.models) > MOST_MODELS:
                    found.errors.append(
                        _error(record, "too_many_models", f"a batch names at most {MOST_MODELS} models")
                    )
                is_past_a_limit = found.total > most_rows or len(found.models) > MOST_MODELS
                if is_past_a_limit or len(found.errors) == MOST_ERRORS or not goes_on():
                    break
        except InputError as error:
            line = re.search(r", line (\d+):", str(error))
            found.errors.append(LineError(code="invalid_file", message=str(error), line=line and int(line[1])))
    if not (found.total or found.errors):
        found.errors.append(LineError(code="empty_file", message="The file has no rows"))
    return found


def _model_of(record: Record) -> str | None:
    model = with_extra_body(record.fields["body"]).get("model")
    return model[: LONGEST_NAME + 1] if isinstance(model, str) else None


def _error(record: Record, code: str, reason: str, param: str | None = None) -> LineError:
    line = int(record.place.removeprefix("line "))
    return LineError(code=code, message=f"Line {line}: {reason}", line=line, param=param)


def _error_in(record: Record, endpoint: str, ids: Connection) -> LineError | None:
    fields = record.fields
    if record.problem:
        return _error(record, "invalid_json_line", record.problem)
    for name in ("custom_id", "body"):
        if fields.get(name) in (None, ""):
            return _error(record, "missing_required_parameter", f"has no {name!r}", name)
    custom_id = fields["custom_id"]
    if isinstance(custom_id, bool | list | dict) or len(str(custom_id)) > LONGEST_CUSTOM_ID:
        reason = f"'custom_id' has to be text of at most {LONGEST_CUSTOM_ID} characters"
        return _error(record, "invalid_value", reason, "custom_id")
    try:
        route_of_line(fields.get("method"), fields.get("url"), fields["body"], endpoint=ROUTE_OF_URL[endpoint])
        check_id_is_new(ids, str(custom_id), record.place)
    except BadLine as problem:
        return _error(record, problem.code, str(problem), problem.field)
    return None


def _forbidden(record: Record, principal: Principal) -> LineError | None:
    try:
        principal.with_model(with_extra_body(record.fields["body"]))
    except ApiError as api_error:
        return _error(record, api_error.code, api_error.message, "body.model")
    return None
