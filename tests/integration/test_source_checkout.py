"""In the root of a fresh clone, the source directory shadows the installed package."""

import shutil
import subprocess
import sys
import tomllib

from support import ROOT

SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
PACKAGE_DIRECTORIES = SETUPTOOLS["package-dir"]


def test_the_library_imports_from_a_clone_without_the_makefile_links(tmp_path):
    for directory in PACKAGE_DIRECTORIES.values():
        excluded = shutil.ignore_patterns(*PACKAGE_DIRECTORIES.values(), "*.emovote")
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=excluded)
    code = f"""
import importlib, emovote
emovote.predict
print(*(importlib.import_module(name).__path__[0] for name in {list(PACKAGE_DIRECTORIES)}), sep="\\n")
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == [str(tmp_path / name) for name in PACKAGE_DIRECTORIES.values()], result.stderr


def test_pyproject_lists_every_package():
    packages = {
        ".".join([name, *file.parent.relative_to(ROOT / directory).parts])
        for name, directory in PACKAGE_DIRECTORIES.items()
        for file in (ROOT / directory).rglob("__init__.py")
    }
    assert packages == set(SETUPTOOLS["packages"])
