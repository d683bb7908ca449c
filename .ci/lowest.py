"""Prints pip constraints that pin each dependency to the lowest version that pyproject.toml allows."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + [it for extra in extras.values() for it in extra]:
    if ">=" in requirement:
        print(requirement.replace(">=", "==", 1))
