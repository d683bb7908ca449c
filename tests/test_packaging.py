"""The package works once installed, away from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from .conftest import missing
from .examples.programs import EXAMPLES
from .support import ROOT


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, cwd):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", cwd=cwd)


def check_install(source, folder):
    site = folder / "site"
    pip("install", "--target", site, source, cwd=folder)

    def python(*arguments):
        return run(sys.executable, *arguments, cwd=folder, PYTHONPATH=str(site))

    assert python("-c", "import kit.testing; print(kit.__file__)").startswith(str(site))
    assert "published=True" in python(EXAMPLES / "research_pipeline.py")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", ROOT, cwd=folder)
    (built,) = folder.glob("durable_kit-*-py3-none-any.whl")
    return built


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path for path in ROOT.glob("kit/**/[!.]*") if path.is_file() and "__pycache__" not in path.parts]
    moved = {"kit/testing/plugin.py": "_durable_kit_pytest.py"}
    assert held == {moved.get(name, name) for name in (str(path.relative_to(ROOT)) for path in files)}
    assert "kit/py.typed" in held


def test_it_works_from_the_wheel(wheel, tmp_path):
    check_install(wheel, tmp_path)


def test_it_works_from_a_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    check_install(f"git+{ROOT.as_uri()}", tmp_path)


@pytest.mark.parametrize("has_its_own_kit", [False, True])
def test_the_pytest_plugin_leaves_an_unrelated_project_alone(tmp_path, has_its_own_kit):
    test = "import sys\ndef test_it(pytestconfig):\n"
    test += "    assert pytestconfig.pluginmanager.has_plugin('kit') and 'kit' not in sys.modules\n"
    if has_its_own_kit:
        (tmp_path / "kit.py").write_text("DRUMS = 5")
        test += "    from kit import DRUMS\n"
    (tmp_path / "test_it.py").write_text(test)
    assert "1 passed" in run(sys.executable, "-m", "pytest", cwd=tmp_path)
