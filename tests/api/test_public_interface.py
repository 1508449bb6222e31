"""The names, options, recipe keys and columns that the user docs show. A release may add to them, but not remove any.

`fixtures/public-interface.json` holds those of the last release. Extend it when the docs show a new name.
"""

import json
from inspect import signature
from pkgutil import resolve_name

import pytest
from support import ROOT, read_csv
from typer.main import get_command

import emovote
from emovote.cli.commands import app
from emovote.recipes.loading import load_recipe
from emovote.recipes.registry import find_component

INTERFACE = json.loads((ROOT / "tests" / "fixtures" / "public-interface.json").read_text("utf-8"))


def find_missing_attributes(instance, kind):
    return [name for name in INTERFACE["attributes"][kind] if not hasattr(instance, name)]


@pytest.mark.parametrize("module", INTERFACE["imports"])
def test_documented_names_can_be_imported(module):
    assert [name for name in INTERFACE["imports"][module] if not hasattr(resolve_name(module), name)] == []


@pytest.mark.parametrize("function", INTERFACE["parameters"])
def test_functions_keep_their_parameters(function):
    assert set(INTERFACE["parameters"][function]) <= set(signature(resolve_name(function)).parameters)


@pytest.mark.parametrize("command", INTERFACE["options"])
def test_commands_keep_their_options(command):
    options = {option for parameter in get_command(app).commands[command].params for option in parameter.opts}
    assert set(INTERFACE["options"][command]) <= options


@pytest.mark.parametrize("component", INTERFACE["components"])
def test_components_keep_their_recipe_keys(component):
    assert set(INTERFACE["components"][component]) <= set(signature(find_component(component)).parameters)


@pytest.mark.parametrize("key", INTERFACE["recipe_keys"])
def test_recipes_accept_their_documented_keys(key):
    value = INTERFACE["recipe_keys"][key]
    assert load_recipe("paper-ann", {key: value}) != load_recipe("paper-ann")


def test_a_run_keeps_its_attributes_and_columns(ann_run):
    assert find_missing_attributes(ann_run, "run") == []
    assert find_missing_attributes(ann_run.folds[0], "fold") == []
    assert find_missing_attributes(emovote.select(ann_run, rule="sum"), "selection") == []
    assert set(INTERFACE["columns"]["metrics.json"]) <= set(json.loads((ann_run.path / "metrics.json").read_text()))
    assert list(read_csv(ann_run.path / "predictions.csv")[0]) == INTERFACE["columns"]["predictions.csv"]


def test_a_model_keeps_its_attributes_and_columns(model_file, speech, tmp_path):
    model, rows, summary = emovote.load(model_file), tmp_path / "rows.csv", tmp_path / "summary.csv"
    prediction = emovote.predict(speech, rows, model=model, summary=summary, turns=[(0, 1.5, "agent")])[0]
    assert find_missing_attributes(model, "model") == []
    assert find_missing_attributes(prediction, "prediction") == []
    for path in (rows, summary):
        expected = INTERFACE["columns"][path.name]
        assert [column for column in read_csv(path)[0] if column in expected] == expected
