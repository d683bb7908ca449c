"""Commands that look after the database."""

import asyncio
from datetime import timedelta
from typing import Annotated

import typer

from .._engine.client.copying import copy_database
from .._engine.engine import Engine
from .._model.errors import UsageError
from .._operator import admin
from .._operator.text import counted, duration
from . import terminal
from .options import AsJson, Database, Yes, duration_option


def prune(
    older_than: Annotated[timedelta, duration_option("How long ago a run must have closed, such as 30d.")],
    db: Database,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete the runs that closed long ago, failed ones included. Their ids can then start new runs."""

    async def name() -> str:
        async with admin.client(db) as engine:  # A wrong database is refused before the question.
            return admin.label(engine)

    async def delete() -> int:
        async with admin.client(db) as engine:
            return await admin.prune(engine, older_than)

    if not yes:
        terminal.confirm(f"Delete every run in {asyncio.run(name())} that closed over {duration(older_than)} ago?")
    deleted = asyncio.run(delete())
    terminal.report(as_json, {"deleted": deleted}, f"Deleted {counted(deleted, 'run')}.")


async def backup(
    path: Annotated[str, typer.Argument(metavar="FILE", help="A file that does not exist yet.")],
    db: Database,
    as_json: AsJson = False,
) -> None:
    """Write a consistent copy of a SQLite database, which may be in use."""
    if "://" in path:
        raise UsageError("backup writes a file; to move a database to PostgreSQL, use `kit copy`")
    async with admin.client(db) as engine:
        await engine.backup(path)
    terminal.report(as_json, {"path": path}, f"Backed up to {path}.")


async def copy(
    target: Annotated[str, typer.Argument(metavar="URL", help="An empty PostgreSQL database.")],
    db: Database,
    as_json: AsJson = False,
) -> None:
    """Copy a stopped SQLite database, open runs included, to PostgreSQL."""
    copied = await copy_database(db, target)
    sentence = f"Copied {counted(copied, 'run')} to {admin.label(Engine(target))}. Start engines only on the copy."
    terminal.report(as_json, {"copied": copied}, sentence)
