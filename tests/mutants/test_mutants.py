"""Quick checks that the table still fits the code, and that the runner is hard to please."""

import os
import re

import pytest

from ..support import ROOT
from .runner import complaint, mutated, run_tests
from .table import MUTANTS, Mutant


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda it: it.broken)
def test_it_still_applies_and_its_test_still_exists(mutant):
    compile(mutated(mutant, ROOT), mutant.file, "exec")
    file, name = re.match(r"(.+)::(\w+)", mutant.test).groups()
    assert f"def {name}(" in (ROOT / file).read_text()


def test_each_guarantee_has_a_mutant():
    numbers = re.findall(r"^(\d+)\. ", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE)
    assert {it.guarantee for it in MUTANTS} == set(map(int, numbers))


@pytest.mark.parametrize("source", ["other", "old old"])
def test_the_old_text_must_occur_once(tmp_path, source):
    (tmp_path / "code.py").write_text(source)
    with pytest.raises(LookupError, match="aim it again"):
        mutated(Mutant(1, "anything", "code.py", "old", "new", "", ""), tmp_path)


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("def test_it(): assert False, 'it was lost'", "None"),
        ("def test_it(): pass", "it survived"),
        ("def test_it(): assert len(), 'it was lost'", "gave this failure: TypeError"),
        ("import nothing_of_this_name", "gave this error"),
    ],
)
def test_only_a_failure_for_the_right_reason_counts(tmp_path, source, verdict):
    (tmp_path / "test_sample.py").write_text(source)
    mutant = Mutant(1, "anything", "", "", "", "test_sample.py::test_it", "it was lost")
    outcome = run_tests(tmp_path, [mutant.test], os.environ)
    assert verdict in str(complaint(mutant, outcome))
