"""The import rules of docs/development/architecture.md."""

import ast
import os
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest
from support import ROOT

from emovote.tasks import ClassificationTask, RegressionTask

# From the bottom up. A package imports only from itself and from the layers before its own.
LAYERS = [
    ["core"],
    ["audio"],
    ["features", "classifiers", "fusion"],
    ["recipes", "corpus"],
    ["pipeline", "tasks"],
    ["training", "cnn_plugin"],
    ["inference"],
    ["evaluation"],
    ["analysis"],
    ["report"],
    ["api"],
    ["server"],
    ["cli"],
]
LAYER_INDICES = {package: index for index, layer in enumerate(LAYERS) for package in layer}
TASK_TYPE_CHECKS = [f", {task_type.__name__})" for task_type in (ClassificationTask, RegressionTask)]


def find_modules(root):
    """Map each module's dotted name to its file, in subpackages at any depth."""
    modules = {}
    for package in LAYER_INDICES:
        directory = root / package if (root / package).is_dir() else root / "emovote" / package
        for file in directory.rglob("*.py"):
            parts = ("emovote", package, *file.relative_to(directory).with_suffix("").parts)
            modules[".".join(parts).removesuffix(".__init__")] = file
    return modules


MODULES = find_modules(ROOT)


def iter_imports(file):
    """Yield every dotted name that a file imports, also inside functions and for types only."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_upward_imports(modules):
    """List (module, imported name) pairs that break the layer order. cnn_plugin is reached only by its entry point."""
    upward_imports = []
    for module, file in modules.items():
        package = module.split(".")[1]
        for name in iter_imports(file):
            imported = name.split(".")[1] if name.startswith("emovote.") else package
            if imported in (package, "__version__"):
                continue
            if imported == "cnn_plugin" or LAYER_INDICES[imported] >= LAYER_INDICES[package]:
                upward_imports.append((module, name))
    return upward_imports


def sort_by_imports(modules):
    dependencies = {
        module: {name if name in modules else name.rpartition(".")[0] for name in iter_imports(file)} & set(modules)
        for module, file in modules.items()
    }
    return list(TopologicalSorter(dependencies).static_order())


def list_loaded_modules(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def write_module(root, path, code):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(code)


def test_every_source_file_is_in_a_layer():
    directories = [ROOT / name for name in ("emovote", "features", "classifiers", "fusion", "cnn_plugin")]
    files = {Path(parent, name) for top in directories for parent, _, names in os.walk(top) for name in names}
    unchecked = {file for file in files if file.suffix == ".py"} - set(MODULES.values())
    assert unchecked == {ROOT / "emovote" / "__init__.py", ROOT / "emovote" / "__main__.py"}


def test_packages_import_only_from_lower_layers():
    assert find_upward_imports(MODULES) == []


def test_a_planted_upward_import_in_a_subpackage_is_found(tmp_path):
    write_module(tmp_path, "emovote/audio/io/nested/planted.py", "def run():\n    from emovote.report import tables\n")
    assert find_upward_imports(find_modules(tmp_path)) == [("emovote.audio.io.nested.planted", "emovote.report.tables")]


def test_imports_have_no_cycle():
    assert len(sort_by_imports(MODULES)) == len(MODULES)


def test_a_planted_cycle_between_subpackages_is_found(tmp_path):
    write_module(tmp_path, "emovote/audio/io/first.py", "from emovote.audio.dsp.second import VALUE\n")
    write_module(tmp_path, "emovote/audio/dsp/second.py", "from emovote.audio.io import first\n")
    with pytest.raises(CycleError):
        sort_by_imports(find_modules(tmp_path))


def test_nothing_is_pickled():
    assert not [name for file in MODULES.values() for name in iter_imports(file) if "pickle" in name]


def test_only_tasks_and_report_test_for_the_kind_of_task():
    packages = set()
    for module, file in MODULES.items():
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Compare | ast.Match) or getattr(getattr(node, "func", 0), "id", 0) == "isinstance":
                code = ast.unparse(node)
                if any(text in code for text in ("task.kind", "'numbers'", *TASK_TYPE_CHECKS)):
                    packages.add(module.split(".")[1])
    assert packages <= {"tasks", "report"}


def test_fusion_rules_and_the_help_import_no_heavy_library():
    heavy_modules = {"sklearn", "scipy", "pandas", "av", "emovote.features"}
    assert not list_loaded_modules("from emovote.fusion import Fusion") & heavy_modules
    assert not list_loaded_modules("import emovote.cli.commands") & {"numpy", "pydantic"}
