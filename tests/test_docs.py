"""The manual is true: its code runs, its links lead somewhere, and its reference is whole."""

import re

import pytest

import kit
import kit.testing
import kit.ui

from .examples import run_page
from .examples.programs import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if run_page.BLOCK.search(page.read_text("utf-8"))])
def test_the_code_of_a_page_runs(page, tmp_path):
    python(run_page.__file__, page, cwd=tmp_path)


@pytest.mark.parametrize(
    "fault", ["assert await asyncio.sleep(0, 1) == 2", "async def test_it():\n    assert 1 == 2", "asyncio.sleep(0)"]
)
def test_a_page_with_a_fault_fails(fault, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nimport asyncio\n```\n\nText.\n\n```python\n{fault}\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md|never awaited"):
        python(run_page.__file__, page, cwd=tmp_path)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each(PAGES)
def test_the_relative_links_of_a_page_lead_somewhere(page):
    links = re.findall(r"\]\(([^):]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_the_reference_has_every_public_name():
    names = [*kit.__all__, *kit.testing.__all__, *kit.ui.__all__]
    for kind in (kit.Engine, kit.Run, kit.RunInfo, kit.ScheduleInfo, kit.Checkpoint, kit.testing.Sandbox):
        names += [name for name in vars(kind) if not name.startswith("_")]
    code = " ".join(re.findall(r"`(.*?)`", prose(ROOT / "docs/reference.md")))
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []
