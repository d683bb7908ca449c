"""Finding the user's workflows from `module:attribute`."""

import importlib
import operator
import os
import sys
import traceback
from collections.abc import Collection

from .._authoring.workflows import Workflow
from .._engine.engine import Engine
from .._model.errors import UsageError
from .._operator import admin


def engine_for(target: str, database: str | None, create: bool = False) -> Engine:
    """An unopened engine that serves the target. A `database` replaces that of a target that is an engine."""
    found = _resolve(target)
    if isinstance(found, Engine):
        engine = found if database is None else admin.moved(found, database, create)
    else:
        workflows = list(found) if isinstance(found, Collection) else [found]
        if wrong := [it for it in workflows if not isinstance(it, Workflow)]:
            raise UsageError(
                f"{target} must be a workflow, a list of workflows or a kit.Engine, "
                f"but it has an object of type {type(wrong[0]).__name__}"
            )
        if database is None:
            raise UsageError("name the database with --db or KIT_DB")
        engine = admin.moved(Engine(database, workflows), database, create)
    if not admin.workflows(engine):
        raise UsageError(f"{target} has no workflows")
    return engine


def _resolve(target: str) -> object:
    name, _, attribute = target.partition(":")
    if name.endswith(".py") or not all(part.isidentifier() for part in f"{name}.{attribute}".split(".")):
        raise UsageError(f"{target!r} is not module:attribute; for `workflows` in shop/app.py write shop.app:workflows")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {name} in {os.getcwd()} or on Python's path") from None
        raise UsageError(f"importing {name} raised {type(error).__name__}: {error}{_place(error)}") from None
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        raise UsageError(f"the module {name} has no attribute {attribute}") from None


def _place(error: Exception) -> str:
    """The last line of a module's own that ran. A syntax error has none, and names its place itself."""
    frames = [it for it in traceback.extract_tb(error.__traceback__) if it.name == "<module>"]
    return f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
