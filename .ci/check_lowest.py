"""Fail unless each dependency is installed at exactly its declared lower bound, so that every bound is tested."""

import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.version import Version

untested_bounds = []
for requirement in map(Requirement, requires("emovote")):
    if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
        continue
    lower_bounds = [Version(clause.version) for clause in requirement.specifier if clause.operator == ">="]
    if lower_bounds != [Version(version(requirement.name))]:
        untested_bounds.append(
            f"{requirement} is declared, but the lowest installable version is {version(requirement.name)}."
        )
if untested_bounds:
    sys.exit("\n".join(untested_bounds))
