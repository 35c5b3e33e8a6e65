"""Writes reference.md from the code. It refuses to leave out anything that the page has promised."""

import ast
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import Mock

import typer.main
from pydantic import BaseModel

import forebay
from forebay import cli, errors, sinks, tasks, testing
from forebay.celery_app import bulk, task
from forebay.celery_app.results import job, job_list
from forebay.client import admin, batching, embedding, streams
from forebay.fleet.hub.metrics import SERIES
from forebay.fleet.resources import crds
from forebay.gateway.app import fastapi_app
from forebay.gateway.telemetry import GatewayMetrics
from forebay.local import app_worker
from forebay.protocol import chunks, replies, server_metrics
from forebay.protocol.routes import ROUTES, messages, pooling, responses, speech
from forebay.queue.admin import explain
from forebay.queue.admin.demand import Demand
from forebay.queue.batches.failures import FailedRow, Failures
from forebay.queue.batches.reports import BatchCounts, BatchDetails
from forebay.queue.stock import Levels
from forebay.servers.gauges import server_gauges
from forebay.settings import Settings
from forebay.settings.loading import every_setting
from forebay.simulator import mock, options
from forebay.worker import monitor
from forebay.worker.gauges import Gauges, LevelGauges

PAGE = Path(__file__).with_name("reference.md")

_OPENING = """# Reference

All that Forebay promises to keep working, as `make reference` writes it from the code. The rest is internal.
"""
_HANDED_OUT: tuple[type, ...] = (
    *(task.Task, job.Job, job_list.JobList, job_list.Batch, BatchDetails, Failures, FailedRow),
    *(streams.Stream, streams.BlockingStream, batching.Batcher),
    *(replies.ChatReply, replies.CompletionReply, replies.EmbeddingReply, replies.Usage, chunks.Chunk),
    *(responses.ResponseReply, messages.MessageReply, speech.Transcript, pooling.RerankReply, pooling.Ranked),
    *(pooling.ScoreReply, pooling.ClassifyReply, pooling.PoolingReply),
    *(replies.Tokens, replies.ModelCard, admin.Health, admin.ServerHealth, server_metrics.ServerMetrics),
    *(embedding.EmbeddingReport, mock.Mock, options.Options, app_worker.AppWorker, explain.Explanation, explain.Reason),
)
_FOR_FOREBAY = {
    "body_from",
    "read",
    "content_field",
    "answer",
    "parse_as",
    "packed_as",
    "add_to_chord",
    "on_replace",
    "request",
    "in_words",
}
"""Members of public classes that only Forebay and Celery call."""
_SHARED_FLAGS = {"--redis-url", "--json"}


def _table(header: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_shown, value))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else f"`{value}`"


def _parameters(function: Any) -> str:
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else Ellipsis)
        for each in signature.parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty)).replace("Ellipsis", "")


def _class_rows(name: str, kind: type, *, is_made_by_users: bool) -> Iterator[tuple[str, str]]:
    own = {
        member: value
        for base in kind.__mro__[::-1]
        if "forebay" in base.__module__
        for member, value in vars(base).items()
    }
    public = {member: value for member, value in own.items() if not member.startswith(("_", "model_"))}
    calls = {member: value for member, value in public.items() if inspect.isfunction(value)}
    fields = kind.model_fields if issubclass(kind, BaseModel) else inspect.get_annotations(kind)
    values = dict.fromkeys(
        [*fields, *(member for member, value in public.items() if isinstance(value, property | cached_property))]
    )
    made = _parameters(own["__init__"]) if is_made_by_users and inspect.isfunction(own.get("__init__")) else ""
    members = [*values, *(member + _parameters(call) for member, call in calls.items())]
    yield f"`{name}{made}`", _code(member for member in members if member.partition("(")[0] not in _FOR_FOREBAY)


def _module_rows(module: ModuleType) -> Iterator[tuple[str, str]]:
    for name in module.__all__:
        thing, full_name = getattr(module, name), f"{module.__name__}.{name}"
        if isinstance(thing, type):
            yield from _class_rows(full_name, thing, is_made_by_users=thing is not sinks.Sink)
        else:
            yield f"`{full_name}{_parameters(thing)}`", ""


def _python() -> str:
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]
    rows = [
        *_module_rows(forebay),
        *_module_rows(sinks),
        ("`forebay.tasks`", _code(tasks.__all__)),
        ("`forebay.errors`", _code(kind.__name__ for kind in kinds)),
        ("Every error", _code(inspect.get_annotations(errors.ForebayError))),
        ("An `InferenceError`", _code(inspect.signature(errors.InferenceError).parameters)),
        ("An error of `delay_many`", _code([bulk.ACCEPTED])),
        ("Names in Celery", _code(route.task_name for route in ROUTES.values())),
        ("Options of a job", _code(task.JOB_OPTIONS)),
        ("Fixtures of pytest", _code(name for name in vars(testing) if name.startswith("forebay_"))),
    ]
    handed_out = (row for kind in _HANDED_OUT for row in _class_rows(kind.__name__, kind, is_made_by_users=False))
    return (
        "[Python](python.md), [Notebooks](notebooks.md), [The client](client.md) and [Testing](testing.md) explain "
        "these. "
        "A parameter with `=` has a default.\n\n"
        f"{_table('Name, Has', rows)}\n"
        "Calls hand the objects below to you, and where their classes live is internal. A task and a job also have all "
        "of Celery's members. `Options` are what the simulator's and the mock's `set` takes.\n\n"
        f"{_table('Object, Has', handed_out)}"
    )


def _commands(command: Any, name: str = "forebay") -> Iterator[str]:
    def names_of(parameter: Any) -> list[str]:
        is_flag = parameter.opts[0].startswith("-")
        if not is_flag:
            return [(parameter.metavar or parameter.name).upper()]
        first, *others = parameter.opts + parameter.secondary_opts
        return [f"{first} {parameter.metavar or ''}".strip(), *others]

    shared = [each.opts[0] for each in command.params if each.opts[0] in _SHARED_FLAGS]
    rows = [
        (_code(names_of(each)), "" if each.default is False else _shown(each.default), each.help or "")
        for each in command.params
        if each.opts[0] not in _SHARED_FLAGS
    ]
    summary = " ".join(command.help.split())
    yield f"### {name}\n\n{summary}" + (f" It takes {_code(shared)}.\n" if shared else "\n")
    if rows:
        yield _table("Takes, Default, Meaning", rows)
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{name} {child_name}")


def _settings() -> Iterator[tuple[str, str, str]]:
    for name, (section, field) in every_setting().items():
        owner = next(base for base in section.__mro__ if field in inspect.get_annotations(base))
        (definition,) = ast.parse(inspect.getsource(owner)).body
        assert isinstance(definition, ast.ClassDef)
        meanings = [
            " ".join(ast.literal_eval(after.value).split())
            for line, after in pairwise(definition.body)
            if isinstance(line, ast.AnnAssign) and ast.unparse(line.target) == field and isinstance(after, ast.Expr)
        ]
        if not meanings:
            raise SystemExit(f"The setting {name} has no docstring under it")
        yield f"`{name}`", _shown(section.model_fields[field].default), meanings[0]


def _routes() -> Iterator[tuple[str, str]]:
    for path, methods in fastapi_app(Mock()).openapi()["paths"].items():
        for method, route in methods.items():
            yield f"`{method.upper()} {path}`", _code(each["name"] for each in route.get("parameters", ()))


def _headers() -> list[str]:
    code = "".join(path.read_text() for path in Path(inspect.getfile(fastapi_app)).parent.rglob("*.py"))
    return sorted(set(re.findall(r'"(x-(?:forebay|request|should)-[a-z-]+)"', code.lower())))


def _series() -> Iterator[tuple[str, str]]:
    metrics, servers = GatewayMetrics(), Mock(all=[], settings=Settings())
    counted: list[Any] = [value for value in vars(metrics).values() if hasattr(value, "_labelnames")]
    metrics.watch(servers, lambda: 0)
    families: list[Any] = [
        *Gauges(
            metrics, lambda: Demand(0, {}), lambda _: None, lambda: BatchCounts(states={}, stalled=0, late=0)
        ).collect(),
        *LevelGauges(Levels({}, {}, {}, {}, 0), servers, metrics).collect(),
        *metrics.collect(),
        *server_gauges([]),
    ]
    found = {(each._name, each._type): each._labelnames for each in counted}
    found |= {(each.name, each.type): each._labelnames for each in families}
    for (name, kind), labels in sorted(found.items()):
        yield f"`{name}{'_total' * (kind == 'counter')}`", _code(labels)


def _fields(schema: dict[str, Any], path: str) -> Iterator[str]:
    inside = schema.get("items") or schema.get("additionalProperties") or schema
    # A heartbeat is between an agent and the operator, and a condition has Kubernetes's own fields.
    is_leaf = "properties" not in inside or path.endswith((".report", ".conditions"))
    if is_leaf:
        yield path
    for name, field in () if is_leaf else inside["properties"].items():
        yield from _fields(field, f"{path}.{name}".lstrip("."))


def _fleet() -> str:
    schemas = {each.__name__: crds.crd(each)["spec"]["versions"][0]["schema"] for each in crds.RESOURCES}
    fields = ((name, _code(_fields(schema["openAPIV3Schema"], ""))) for name, schema in schemas.items())
    series = ((f"`forebay_fleet_{name}`", _code(labels)) for name, (labels, _) in SERIES.items())
    return (
        "[The fleet](fleet.md) explains these. `kubectl explain` gives a field's meaning, and the operator's "
        f"`/metrics` that of a series.\n\n{_table('Resource, Fields', fields)}\n{_table('Series, Labels', series)}"
    )


def page() -> str:
    commands = "\n".join(_commands(typer.main.get_command(cli.app)))
    routes = [
        *_routes(),
        ("The gateway's own headers", _code(_headers())),
        ("A worker's `metrics_port`", _code(monitor.PATHS)),
    ]
    sections = {
        "Python": _python(),
        "Commands": "[Commands](commands.md) explains them. `--redis-url URL` wins over the setting `redis_url`, and "
        f"`--json` prints one line of JSON.\n\n{commands}",
        "Settings": "[Settings](settings.md) says where they are read from. A limit with no default is no limit.\n\n"
        + _table("Setting, Default, Meaning", _settings()),
        "Routes": "[The gateway](gateway.md) explains them, and its `/docs` shows the fields of each body.\n\n"
        + _table("Route, Parameters", routes),
        "The fleet": _fleet(),
        "Metrics": "[Monitoring](monitoring.md) explains them, and lists those of the GPU container.\n\n"
        + _table("Series, Labels", _series()),
    }
    return "\n".join([_OPENING, *(f"## {title}\n\n{text}" for title, text in sections.items())])


def promises(text: str) -> set[str]:
    """Each heading, and each name and parameter in a table, with the place where it stands."""
    found, heading = set(), ""
    for line in text.splitlines():
        cells = re.split(r"(?<!\\)\|", line)[1:-1]
        if line.startswith("#"):
            found.add(heading := line.strip("# "))
        elif not cells:
            found |= {f"{heading}: {flag}" for flag in _SHARED_FLAGS if f"`{flag}`" in line}
        # Of three cells, the last two are a default and a meaning.
        for span in re.findall(r"`(.*?)`", cells[0] if len(cells) == 3 else "".join(cells)):
            row, (name, _, parameters) = re.split(r"[(,]", cells[0].strip())[0].strip("`"), span.partition("(")
            names, optional = re.findall(r"\w+", parameters), re.findall(r"\w+=", parameters)
            required = len(re.findall(r"(?<![*\w])\w+[,)]", parameters))
            needs = [f"needs at most {count}" for count in range(required, 4) if parameters]
            found |= {f"{heading}: {row}: {name} {part}".strip() for part in ("", *names, *optional, *needs)}
    return found


if __name__ == "__main__":
    new = page()
    if broken := promises(PAGE.read_text() if PAGE.exists() else "") - promises(new):
        sys.exit("\n".join(["Programs may rely on these, and the code no longer has them:", *sorted(broken)]))
    PAGE.write_text(new)
