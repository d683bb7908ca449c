import json

import pytest
from crash_and_resume import WORKFLOWS, build_index, query

from kit.testing import crash_everywhere

from .programs import EXAMPLES, python

DEMO = EXAMPLES / "crash_and_resume.py"


def test_the_demo_proves_its_claims(tmp_path):
    assert python(DEMO, cwd=tmp_path).count("\nok ") == 7


def test_the_demo_fails_if_the_result_differs(tmp_path):
    source = DEMO.read_text().replace('await run.send(query, "socket")', 'await run.send(query, "loop")')
    (tmp_path / "demo.py").write_text(source)
    with pytest.raises(AssertionError, match="FAILED the result equals"):
        python("demo.py", cwd=tmp_path)


async def test_a_crash_at_any_commit_gives_the_same_index(tmp_path):
    target = tmp_path / "index.json"

    async def scenario(box):
        target.unlink(missing_ok=True)
        run = await box.start(build_index(["tomllib", "zoneinfo"], target))
        await run.send(query, "TOMLDecodeError")
        return await box.finish(run), json.loads(target.read_text())

    answer, index = (await crash_everywhere(scenario, WORKFLOWS)).result
    assert "tomllib/_parser.py" in answer
    assert index["zoneinfo/_zoneinfo.py"]["ZoneInfo"] >= 1
