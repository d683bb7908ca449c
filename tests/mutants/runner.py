"""Breaks each guarantee in a copy of the tree, and checks that a test fails for that reason."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from ..support import ROOT, postgres
from .table import MUTANTS

_SECONDS_PER_TEST = 60
_AT_ONCE = min(os.cpu_count() or 1, 4)


class Outcome(NamedTuple):
    kind: str
    """Either "passed", or JUnit's word: a "failure" in the test itself, an "error" around it, or a "skipped" test."""
    message: str
    """The exception's type and text. Not its traceback, in which a pattern would match the test's own source."""
    output: str


def mutated(mutant, tree):
    source = (tree / mutant.file).read_text()
    if (count := source.count(mutant.old)) != 1:
        raise LookupError(f"{mutant.file} has the old text of {mutant.broken!r} {count} times; aim it again")
    return source.replace(mutant.old, mutant.new)


def copy_tree(source, target):
    for folder in ("kit", "tests"):
        shutil.copytree(source / folder, target / folder)
    shutil.copy(source / "pyproject.toml", target)


def run_tests(tree, tests, environment):
    """The outcome of the first that does not pass, if there is one."""
    report = tree / "report.xml"
    command = [sys.executable, "-m", "pytest", f"--junit-xml={report}", f"--basetemp={tree / 'temp'}", *tests]
    command += ["--exitfirst", "--tb=short", f"--timeout={_SECONDS_PER_TEST}"]
    # The copy must come before the installed kit, in the processes that tests start as well.
    environment = environment | {"PYTHONPATH": str(tree)}
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    for case in cases:
        for kind in ("error", "skipped", "failure"):
            if (found := case.find(kind)) is not None:
                return Outcome(kind, found.get("message", ""), done.stdout)
    return Outcome("passed" if done.returncode == 0 else "error", "", done.stdout + done.stderr)


def complaint(mutant, outcome):
    """None if the mutant was caught, and for the right reason."""
    if outcome.kind == "passed":
        return f"it survived {mutant.test}"
    if outcome.kind != "failure" or not re.search(mutant.failure, outcome.message):
        return f"{mutant.test} should fail with {mutant.failure!r}, but gave this {outcome.kind}: {outcome.message}"
    return None


def try_mutant(clean, environment, mutant):
    with tempfile.TemporaryDirectory(dir=clean.parent) as folder:
        tree = Path(folder)
        copy_tree(clean, tree)
        (tree / mutant.file).write_text(mutated(mutant, clean))
        return complaint(mutant, run_tests(tree, [mutant.test], environment))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mutants", description=__doc__)
    parser.add_argument("guarantees", nargs="*", type=int, help="the numbers of those to break; by default, all")
    wanted = parser.parse_args().guarantees
    if not (mutants := [it for it in MUTANTS if not wanted or it.guarantee in wanted]):
        parser.error("there is no such guarantee")
    for mutant in mutants:
        mutated(mutant, ROOT)  # A stale entry should not take a minute to show.
    with ExitStack() as stack:
        clean = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kit-mutants-"))) / "clean"
        copy_tree(ROOT, clean)
        environment = dict(os.environ)
        if "KIT_TEST_POSTGRES_URL" not in environment and postgres.binaries():
            environment["KIT_TEST_POSTGRES_URL"] = stack.enter_context(postgres.Server()).url  # One for all.

        tests = list(dict.fromkeys(it.test for it in mutants))
        if (outcome := run_tests(clean, tests, environment)).kind != "passed":
            print(f"{outcome.output}\nEvery test must pass, with none skipped, before anything is broken")
            return 1
        print(f"{len(tests)} tests pass with nothing broken", flush=True)

        missed = 0
        pool = ThreadPoolExecutor(_AT_ONCE)
        stack.callback(pool.shutdown, cancel_futures=True)
        for mutant, problem in zip(mutants, pool.map(partial(try_mutant, clean, environment), mutants), strict=True):
            print(f"{'MISSED' if problem else 'caught'}  {mutant.guarantee}  {mutant.broken}", flush=True)
            if problem:
                missed += 1
                print(f"           {problem[:2000]}")
    print(f"{len(mutants) - missed} of {len(mutants)} mutants were caught")
    return 1 if missed else 0
