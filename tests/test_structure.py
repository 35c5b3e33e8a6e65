"""The rules of the tree that import-linter cannot state."""

import graphlib
import json
import re
import sys
from collections import Counter

import grimp

from tests.support.processes import ROOT, run

SOURCE = ROOT / "src" / "forebay"
FILES = [path for path in SOURCE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
PLAIN_PRODUCER = """
import celery, pydantic
app = celery.Celery(broker="redis://", backend="redis://")
pydantic.create_model("Request", prompt=str)
"""
FOREBAY_PRODUCER = """
import forebay.tasks
from forebay import create_app, current_client
app = create_app(redis_url="redis://localhost")
"""


def modules_of(producer):
    ready_to_send = "app.backend, app.amqp, app.connection_for_write().transport"
    program = f"{producer}{ready_to_send}\nimport json, sys; print(json.dumps(list(sys.modules)))"
    return set(json.loads(run([sys.executable, "-c", program])[1]))


def test_a_producer_does_not_import_the_worker():
    ours = modules_of(FOREBAY_PRODUCER)

    assert ours.isdisjoint({"aiohttp", "httpx", "uvloop", "pybreaker", "prometheus_client", "forebay.worker"})
    assert len(ours) <= 1.4 * len(modules_of(PLAIN_PRODUCER))


def test_no_two_modules_import_each_other_by_any_path():
    graph = grimp.build_graph("forebay", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 200


def test_only_the_protocol_knows_how_routes_differ():
    # The simulator writes replies as vLLM does, by its own account, so that it can disagree with the protocol.
    allowed = (SOURCE / "protocol", SOURCE / "simulator" / "replies.py")
    outside = [path for path in FILES if path.suffix == ".py" and not any(map(path.is_relative_to, allowed))]
    special_case = re.compile(r"""\bis (not )?(CHAT|COMPLETE|EMBED)\b|["']choices["']""")

    assert len(outside) > 200
    assert [path for path in outside if special_case.search(path.read_text())] == []


def test_no_folder_has_more_than_sixteen_files():
    counts = Counter(path.parent for path in FILES if path.name != "__init__.py")

    assert [folder for folder, count in counts.items() if count > 16] == []


def test_no_two_lua_files_share_the_name_by_which_they_are_loaded():
    names = Counter(path.stem for path in FILES if path.suffix == ".lua")

    assert set(names.values()) == {1}
