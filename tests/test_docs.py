"""The manual is true: its code runs."""

import pytest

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
