"""The shape of the package: which layer may import which, and what it exports."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import kit
import kit.testing

ROOT = Path(kit.__file__).parent
CORE = {"_model", "_replay", "_authoring", "_store", "_engine"}
MAY_IMPORT = {
    "_model": set(),
    "_replay": {"_model"},
    "_authoring": {"_model", "_replay"},
    "_store": {"_model"},
    "_engine": CORE,
    "testing": CORE | {"kit"},
    "_operator": CORE,
    "ui": CORE | {"kit", "_operator"},
    "_cli": CORE | {"kit", "_operator", "testing", "ui"},
}
WITHOUT_IO = {
    *("asyncio", "atexit", "collections", "contextlib", "contextvars", "ctypes", "enum", "functools", "logging"),
    *("math", "random", "sys", "threading", "traceback", "types", "typing"),
}


def modules(layer):
    return [(path, ast.parse(path.read_bytes())) for path in sorted((ROOT / layer).rglob("*.py"))]


def imports(path, tree):
    """The full name of all that a module imports, even for type checking or inside a function."""
    package = ".".join(path.relative_to(ROOT.parent).parent.parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def layer_of(name):
    """The top-level `kit` counts as a layer above the engine."""
    part = f"{name}.".split(".")[1]
    return part if part in MAY_IMPORT else "kit"


@pytest.mark.parametrize("layer", sorted(path.parent.name for path in ROOT.glob("*/__init__.py")))
def test_imports_point_one_way(layer):
    upward = [
        f"{path.name} imports {name}"
        for path, tree in modules(layer)
        for name in imports(path, tree)
        if name.partition(".")[0] == "kit" and layer_of(name) not in MAY_IMPORT[layer] | {layer}
    ]
    assert upward == []


def module_graph(layer):
    """For each module of the layer, those of the layer that it imports."""
    found = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): (path, tree) for path, tree in modules(layer)
    }
    names = {module: set(imports(*source)) for module, source in found.items()}
    return {it: (names[it] | {name.rpartition(".")[0] for name in names[it]}) & found.keys() for it in found}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_no_modules_import_each_other(layer):
    graph = module_graph(layer)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


@pytest.mark.parametrize(("part", "others"), [("base", "client worker"), ("client", "worker"), ("worker", "client")])
def test_the_client_and_the_worker_share_only_their_base(part, others):
    allowed = {"base", "client", "worker"} - set(others.split())
    imported = {name for source in modules(f"_engine/{part}") for name in imports(*source)}
    assert {name.split(".")[2] for name in imported if name.startswith("kit._engine.")} <= allowed


def test_the_command_uses_nothing_private_of_the_dashboard():
    assert not [name for source in modules("_cli") for name in imports(*source) if name.startswith("kit.ui._")]


def test_the_machines_have_no_io_and_no_clock():
    for name in ("run_machine", "step_machine", "agenda", "inbox", "orders", "slots"):
        tree = ast.parse((path := ROOT / f"_engine/worker/{name}.py").read_bytes())
        assert not {it.partition(".")[0] for it in imports(path, tree)} & {"asyncio", "anyio", "logging", "os", "time"}
        assert not any(isinstance(node, ast.Await) for node in ast.walk(tree)), path


def test_only_the_table_of_moves_changes_a_stored_status():
    def assigns_a_status(tree):
        return any(getattr(it, "attr", "") == "status" and type(it.ctx) is ast.Store for it in ast.walk(tree))

    # rows.py makes a row from its columns.
    assert [path.name for path, tree in modules(".") if assigns_a_status(tree)] == ["moves.py", "rows.py"]


def test_the_replay_core_has_no_io_and_no_clock():
    for path, tree in modules("_replay"):
        # That one works out which files are the user's, from the paths of the others.
        allowed = (
            WITHOUT_IO
            | {"kit", "heapq", "itertools", "msgspec"}
            | ({"anyio", "os", "sysconfig"} if path.name == "stacks.py" else set())
        )
        assert {name.partition(".")[0] for name in imports(path, tree)} <= allowed, path
        assert not {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & {"open", "print"}, path
        assert not any(isinstance(node, ast.Await) for node in ast.walk(tree)), path


def test_nothing_is_pickled():
    imported = {name.partition(".")[0] for module in modules(".") for name in imports(*module)}
    assert not imported & {"pickle", "marshal", "shelve"}


def test_importing_kit_loads_no_extra():
    script = "import sys, kit, kit.testing; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], cwd=ROOT.parent, capture_output=True, text=True, check=True)
    assert not set(loaded.stdout.split()) & {"asyncpg", "pydantic", "pytest", "rich", "starlette", "typer"}


EXPORTS = {
    kit: """
        Call Checkpoint Child CompensationError Engine Error Feed FeedEntry History InboxFull Outcome PayloadError
        Question ReceiveTimeout Request Run RunBlocked RunCancelled RunClosed RunExists RunInfo RunNotFound RunQueue
        RunTerminated RunTimedOut Saga ScheduleInfo Signal StandInError Status StepTimeout StorageError UsageError
        Workflow continue_as_new copy_database current fan_out logger now patched random resource send sleep
        sleep_until start step uuid workflow
    """,
    kit.testing: "CrashReport Sandbox Stalled crash_everywhere replay",
}


@pytest.mark.parametrize("module", EXPORTS, ids=lambda module: module.__name__)
def test_the_exported_names(module):
    public = {name for name in vars(module) if name[0].isalpha()} - {"testing", "ui", "plugin"}
    assert sorted(module.__all__) == sorted(public) == EXPORTS[module].split()
