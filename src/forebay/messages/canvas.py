"""Reading the signatures that travel in a message: links, errbacks, the rest of a chain, a chord's body."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_LINKS = ("link", "link_error", "chain", "chord")


def options_in(canvas: Mapping[str, Any], *, with_headers: bool) -> Iterator[dict[str, Any]]:
    """Yield the options of each signature, at any depth. `with_headers` includes the parts of chords yet to start."""
    members = ("tasks", "body", "header") if with_headers else ("tasks", "body")
    pending = list(canvas.values())
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict) and isinstance(options := node.get("options"), dict):
            yield options
            pending += map(options.get, _LINKS)
            if node.get("subtask_type") and isinstance(node.get("kwargs"), dict):
                pending += map(node["kwargs"].get, members)


def chords_of(group_id: Any, canvas: Mapping[str, Any]) -> list[Any]:
    """Return the group ids of the chords that wait for this job, or for a later step that it leads to."""
    later = (options.get("group_id") for options in options_in(canvas, with_headers=False) if options.get("chord"))
    return [found for found in (canvas.get("chord") and group_id, *later) if found]


def single_steps(steps: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield a chain's steps and the members of its groups and inner chains, which take their place in a chord."""
    for step in steps:
        kind, options = step.get("subtask_type"), step.get("options") or {}
        members = step["kwargs"].get("tasks") if kind in ("group", "chain") else None
        if not members or not isinstance(members, list):
            yield step
            continue
        place = {name: options[name] for name in ("chord", "group_id") if "chord" in options and name in options}
        yield step | {"options": {name: value for name, value in options.items() if name != "chord"}}
        yield from single_steps(
            member | {"options": member["options"] | place} if kind == "group" or member is members[-1] else member
            for member in members
        )


def canvas_end_reasons(canvas: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the early ends of a job that its canvas has to be told of. As in Celery, a revoke calls no errback."""
    if canvas.get("chain") or canvas.get("chord"):
        return "revoked", "killed"
    return ("killed",) if canvas.get("errbacks") else ()


def tasks_in(node: Any) -> Any:
    """Return the tasks and arguments of some signatures, without the ids that Celery makes anew each time."""
    if isinstance(node, list | tuple):
        return [tasks_in(each) for each in node]
    if not (isinstance(node, dict) and "task" in node):
        return None
    options, kwargs = node.get("options") or {}, node.get("kwargs") or {}
    inner = [tasks_in(kwargs.get(name)) for name in ("tasks", "header", "body")] if node.get("subtask_type") else kwargs
    return [node["task"], node.get("args"), inner, later_tasks(options)]


def later_tasks(options: Mapping[str, Any]) -> list[Any]:
    """Return what follows a job that is sent with these options."""
    return [tasks_in(options.get(name)) for name in _LINKS]
