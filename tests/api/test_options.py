"""The Python API, the command line and the server offer every declared option, with the same default."""

import re
import subprocess
import sys
from inspect import Parameter, signature
from pathlib import Path

import pytest
from typer.main import get_command

from emovote import api
from emovote.api.options import (
    CORPUS_OPTIONS,
    EXPERIMENT_OPTIONS,
    INPUT_OPTIONS,
    PREDICTION_OPTIONS,
    SAVED_MODEL_OPTIONS,
    UNLABELLED_CORPUS_OPTIONS,
)
from emovote.cli.commands import app
from emovote.inference.model import Model
from emovote.server.options import PredictQuery, StreamQuery

COMMANDS = get_command(app).commands
SPECS_BY_COMMAND = {
    "check": UNLABELLED_CORPUS_OPTIONS,
    "features": UNLABELLED_CORPUS_OPTIONS,
    "evaluate": CORPUS_OPTIONS | EXPERIMENT_OPTIONS | SAVED_MODEL_OPTIONS,
    "sweep": CORPUS_OPTIONS | EXPERIMENT_OPTIONS,
    "train": CORPUS_OPTIONS | EXPERIMENT_OPTIONS,
    "matrix": CORPUS_OPTIONS | EXPERIMENT_OPTIONS,
    "predict": INPUT_OPTIONS | PREDICTION_OPTIONS,
}
# `vary` is `key` and `values` in Python, and `encoders` goes to `load`.
COMMAND_LINE_ONLY = {"as_json", "vary", "encoders"}
PYTHON_ONLY = {"key", "values", "options", "sampling_rate", "on_start", "on_result", "collect"}


@pytest.mark.parametrize("name", SPECS_BY_COMMAND)
def test_a_function_and_its_command_have_the_declared_options_and_defaults(name):
    specs = SPECS_BY_COMMAND[name]
    expected = {option: spec.default for option, spec in specs.items()}
    parameters = signature(getattr(api, name)).parameters
    assert {option: parameters[option].default for option in specs if option in parameters} == expected
    defaults = {option.name: option.default for option in COMMANDS[name].params if option.name in specs}
    assert defaults == {option: default for option, default in expected.items() if not specs[option].python_only}


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"serve"}))
def test_a_function_and_its_command_have_the_same_parameters(name):
    python_names = list(signature(getattr(api, name)).parameters)
    if any(not parameter.opts[0].startswith("-") for parameter in COMMANDS[name].params):
        python_names.pop(0)  # the positional argument
    option_names = {parameter.name for parameter in COMMANDS[name].params if parameter.opts[0].startswith("-")}
    assert option_names - COMMAND_LINE_ONLY == set(python_names) - PYTHON_ONLY


def test_the_server_has_every_prediction_option_that_is_not_a_path():
    expected = {
        name: spec.default
        for name, spec in PREDICTION_OPTIONS.items()
        if spec.text_type is not Path and not spec.python_only
    }
    assert PredictQuery().model_dump(exclude={"name"}) == expected
    assert "turns" not in PredictQuery.model_fields
    assert set(StreamQuery.model_fields) - {"votes"} == set(signature(Model.listen).parameters) - {"self"}


@pytest.mark.parametrize("name", [name for name in api.__all__ if callable(getattr(api, name))])
def test_a_docstring_describes_every_parameter_and_the_result(name):
    function = getattr(api, name)
    parameters = signature(function).parameters
    assert Parameter.VAR_KEYWORD not in {parameter.kind for parameter in parameters.values()}
    documented = re.findall(r"^ *\*?(\w+)(?: : .*)?$", function.__doc__, re.MULTILINE)
    assert {*parameters, "Parameters", "Returns"} <= set(documented)


def test_the_help_imports_no_heavy_library():
    line = [sys.executable, "-X", "importtime", "-m", "emovote", "--help"]
    process = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic"}


def test_the_help_names_other_options_by_their_flags():
    help_texts = [option.help for command in COMMANDS.values() for option in command.params]
    assert any("Without --config," in text for text in help_texts)
    assert not [text for text in help_texts if "`" in text]
