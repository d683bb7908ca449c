"""The pipeline's behaviour is tested beside it, in the file that users copy."""

import shutil

from .programs import EXAMPLES, python


def test_the_program_runs_its_seven_stages(tmp_path):
    output = python(EXAMPLES / "research_pipeline.py", cwd=tmp_path)
    assert "Stage 7: publish" in output
    assert "published=True, escalated=False" in output
    assert "bees-experiment is completed" in output


def test_its_tests_pass_when_copied_out_of_the_project(tmp_path):
    for name in ("research_pipeline.py", "test_research_pipeline.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    assert "6 passed" in python("-m", "pytest", "-p", "no:asyncio", cwd=tmp_path)
