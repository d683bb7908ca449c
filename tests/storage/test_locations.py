"""What names a database means what it says, or is refused. Only a path makes a file."""

import traceback
from pathlib import Path

import pytest
import sqlalchemy

import kit

from ..support.workflows import job

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def files_made_by(location):
    async with kit.Engine(location) as engine:
        await engine.start(job())
    return [str(path) for path in Path().rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("location", "file"),
    [
        ("sqlite:///app.db", "app.db"),
        ("sqlite:///./app.db", "app.db"),
        ("sqlite:///{folder}/app.db", "app.db"),
        ("sqlite+aiosqlite:///app.db", "app.db"),
        ("sqlite+pysqlite:///app.db?check_same_thread=false&timeout=20", "app.db"),
        (' "sqlite:///app.db"\n', "app.db"),
        ("sqlite:///my%20app.db", "my app.db"),
        ("sqlite:///C:/x/app.db", "C:/x/app.db"),
        *((path, path) for path in ("C:/x/app.db", r"C:\x\app.db", "app", "me@example.com.db", "at 10:30 #1 5%?.db")),
        ("./tenant=3.db", "tenant=3.db"),
        ("./file:app.db", "file:app.db"),
    ],
)
async def test_a_file(location, file, tmp_path):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    assert await files_made_by(location.format(folder=tmp_path)) == [file]


@pytest.mark.parametrize("location", ["sqlite://", "sqlite:///:memory:", "sqlite+aiosqlite://", "sqlite://:memory:"])
async def test_memory(location):
    assert await files_made_by(location) == []


@pytest.mark.parametrize(("database", "files"), [("my app.db", ["my app.db"]), (":memory:", []), (None, [])])
async def test_a_sqlalchemy_url_object(database, files):
    assert await files_made_by(sqlalchemy.URL.create("sqlite+aiosqlite", database=database)) == files


NOT_PATHS = [
    f"host=db password={SECRET}",
    f"sslmode=require host=db password={SECRET}",
    f"Host=db;Username=app;Password={SECRET}",
    f"Driver={{PostgreSQL}};Server=db;Pwd={SECRET}",
    "Data Source=app.db",
    "service=billing",
    "DATABASE_URL=app.db",
    f"export DATABASE_URL=postgresql://app:{SECRET}@db/app",
    f"psql 'postgresql://app:{SECRET}@db/app'",
    f"jdbc:postgresql://db/app?password={SECRET}",
    f"mysql://app:{SECRET}@db/app",
    f"postgres:{SECRET}",
    f"a:{SECRET}@db",
    f"//app:{SECRET}@db/app",
    f'{{"username": "app", "password": "{SECRET}"}}',
    f"sqlite+pysqlcipher://:{SECRET}@/app.db",
    "jdbc:sqlite:app.db",
    "file:app.db",
    "file::memory:",
    "sqlite:app.db",
    "sqlite://app.db",
    "sqlite:///app.db?mode=ro",
    "sqlite:///file:app.db",
    "app.db?mode=ro",
    "127.0.0.1:5432",
    "db.example.com:5432/app",
    ":memory",
    "$DATABASE_URL",
    "${DATABASE_URL}",
    "%DATABASE_URL%",
    "'app.db'",
    "app.db\n",
    "app\0.db",
    "",
]


@pytest.mark.parametrize("location", [*NOT_PATHS, None, b"app.db", Path(f"postgresql://app:{SECRET}@db/app")], ids=repr)
def test_what_is_neither_a_path_nor_a_known_url_is_refused(location):
    with pytest.raises(kit.UsageError, match="postgresql://") as caught:
        kit.Engine(location)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


async def test_a_backup_goes_only_to_a_path():
    async with kit.Engine(":memory:") as engine:
        for target in (*NOT_PATHS, ":memory:"):
            with pytest.raises(kit.UsageError, match="cannot back up") as caught:
                await engine.backup(target)
            assert SECRET not in str(caught.value)
    assert list(Path().iterdir()) == []
