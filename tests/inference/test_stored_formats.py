"""The keys of the model and run formats. Renaming or removing one in `stored_keys.json` needs a migration."""

import json
from dataclasses import MISSING, fields, replace

import numpy as np
import pytest
from support import ROOT, simulate_run, write_table

import emovote
from emovote import EmovoteError
from emovote.cnn_plugin.spectrogram import BIN_COUNT
from emovote.core.contracts import get_role
from emovote.core.storage.state import get_state, read_state, write_state
from emovote.corpus.records import DataIssue, Utterance
from emovote.evaluation import run_file
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.leakage.confounds import Confound
from emovote.features import ZScore
from emovote.fusion import REGRESSION_RULES, RULE_NAMES, Fusion, NumberFusion
from emovote.inference.baseline.parameters import BaselineParameters
from emovote.inference.serialization import model_file
from emovote.recipes.registry import find_component, list_component_names
from emovote.recipes.schema import parse_step

EXPECTED_KEYS = json.loads((ROOT / "tests" / "stored_keys.json").read_text("utf-8"))
COMPONENTS = [name for name in list_component_names() if find_component(name).__module__.startswith("emovote.")]
SMALL_OPTIONS = {
    "dscnn": {"epochs": 1, "width": 0.1, "batch_norm": True, "device": "cpu"},
    "vggish": {"epochs": 1, "width": 1 / 64, "device": "cpu"},
    "supervector": {"mixtures": 2},
}
RECIPE = {
    "features": {"contours": {"steps": ["contours", "zscore"]}},
    "recognizers": {"ridge": {"features": "contours", "classifier": "ridge", "keep_features": 3}},
    "fusions": {"decision": {"rule": "logistic"}},
}
# The keys of these tables are data, such as class names. `versions` depends on the installed libraries.
DATA_TABLES = ("versions", "recall", "speakers")


def list_keys(value, prefix=""):
    """Return the dotted paths of all leaves, with `[]` for the items of a list."""
    if isinstance(value, dict) and value and not prefix.endswith(DATA_TABLES):
        return sorted({path for key, item in value.items() for path in list_keys(item, f"{prefix}.{key}")})
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return sorted({path for item in value for path in list_keys(item, f"{prefix}[]")})
    return [prefix.removeprefix(".")]


def assert_pinned_keys(name, state):
    assert list_keys(state) == EXPECTED_KEYS.get(name), f"The stored keys of {name} differ from stored_keys.json."


def read_model_state(path):
    return read_state(path, kind="emovote model", version=model_file.FORMAT_VERSION)


def read_run_state(directory):
    return read_state(directory / run_file.STATE_FILE, kind="emovote run", version=run_file.FORMAT_VERSION)


@pytest.mark.parametrize("name", COMPONENTS)
def test_the_options_and_learned_keys_of_each_component_are_pinned(name):
    component_class, rng = find_component(name), np.random.default_rng(0)
    state = {"options": dict(parse_step(name, name, {}).options)}
    if get_role(component_class) != "extractor":
        component, labels = component_class(**SMALL_OPTIONS.get(name, {})), np.arange(12) % 2
        shape = (12, 100, BIN_COUNT) if getattr(component, "takes", "") == "frames" else (12, 4)
        X = rng.normal(size=shape).astype(np.float32)
        estimators = {"state": (component, labels)}
        if get_role(component_class) == "classifier":
            estimators["regressor_state"] = (component.as_regressor(), rng.normal(size=(12, 2)))
        if name == "ridge":
            estimators["state_with_rows"] = (component_class(keep_rows=True), labels)
        for key, (estimator, y) in estimators.items():
            assert "stored_attributes" in vars(type(estimator))
            state[key] = get_state(estimator.fit(X, y))
    assert_pinned_keys(f"component {name}", state)


def test_the_learned_keys_of_each_fusion_rule_are_pinned():
    rng = np.random.default_rng(0)
    votes, labels = rng.dirichlet(np.ones(3), (2, 12)), np.arange(12) % 3
    states = {rule: get_state(Fusion(rule).fit(votes, labels)) for rule in RULE_NAMES}
    assert_pinned_keys("classification rules", states)
    states = {rule: get_state(NumberFusion(rule).fit(votes, votes[0])) for rule in REGRESSION_RULES}
    assert_pinned_keys("regression rules", states)


def test_the_keys_of_a_calibrated_and_an_adapted_model_are_pinned(rows, tmp_path):
    corpora = [write_table(tmp_path / f"{index}.csv", rows[32 * index : 32 * (index + 1)]) for index in range(2)]
    emovote.train(corpora, tmp_path / "base", config=RECIPE, jobs=1)
    assert_pinned_keys("classification model", read_model_state(tmp_path / "base"))
    emovote.train(corpora[0], tmp_path / "adapted", config=RECIPE, base=tmp_path / "base", split="none", jobs=1)
    state, base_state = read_model_state(tmp_path / "adapted"), read_model_state(tmp_path / "base")
    assert list_keys(state["card"]["base"].pop("card")) == list_keys(base_state["card"])
    model_keys = ("card", "provenance", "prior", "baseline", "class_positions")
    fitted_state = {key: value for key, value in base_state.items() if key not in model_keys}
    assert list_keys(state.pop("base")) == list_keys(fitted_state)
    assert_pinned_keys("adapted model", state)


def test_the_keys_of_the_baseline_parameters_are_pinned():
    assert_pinned_keys("baseline parameters", BaselineParameters.create_default(3, 0).to_dict())


def test_the_keys_of_a_regression_model_are_pinned(rated_table, tmp_path):
    emovote.train(rated_table, tmp_path / "model", config=RECIPE, target="arousal", jobs=1)
    assert_pinned_keys("regression model", read_model_state(tmp_path / "model"))


@pytest.mark.parametrize(("name", "target"), [("classification run", None), ("regression run", "arousal")])
def test_the_keys_of_a_run_are_pinned(rated_table, tmp_path, name, target):
    run = emovote.evaluate(rated_table, config=RECIPE, target=target, jobs=1)
    confound = Confound("codec", "anger", 0.9, 0.25, "reason").as_record()
    run = replace(run, left_out=[DataIssue("a.wav", "silent", "reason")], confounds=[confound], dev=run.folds[0])
    run_file.save_run(replace(run, later_folds=[run.folds]), tmp_path)
    state = read_run_state(tmp_path)
    assert list_keys(state.pop("dev")) == list_keys(state.pop("later_folds")[0][0]) == list_keys(state["folds"][0])
    assert_pinned_keys(name, state)


def assert_no_default_values(instance, excluded=()):
    for field in fields(instance):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        assert field.name in excluded or repr(getattr(instance, field.name)) != repr(default), field.name


def test_every_field_of_a_run_survives_a_round_trip(tmp_path):
    """A field that is added to `Run`, `Fold` or `Utterance` fails here until the serializer stores it."""
    votes = [{"ridge": np.full((1, 2), index / 10)} for index in range(3)]
    segments = {"cnn": {"probabilities": np.ones((1, 2)), "counts": np.ones(1)}}
    details = ({"sum": {"ridge": 1.0}}, segments, {"id": "silent"}, "ridge", {"ridge": ["pitch"]}, np.ones(2))
    fold = Fold("1", np.array([0]), np.array([1]), *votes, *details)
    utterance = Utterance(
        "id", "a.wav", "anger", 1.0, 2.0, "s", "female", "g", "1", 1, 2, ratings={"a": 3.0}, corpus="c"
    )
    run = replace(
        simulate_run([1], speakers=5, utterances_per_speaker=4),
        utterances=[utterance],
        folds=[fold],
        left_out=[DataIssue("b.wav", "silent", "reason")],
        notes=["note"],
        costs={"ridge": {"step": 0.1}},
        path=tmp_path,
        dev=replace(fold, name="dev"),
        confounds=[{"trait": "codec"}],
        later_folds=[[replace(fold, name="2")]],
        versions={"numpy": "2"},
        known_corpora=["EMO-DB"],
    )
    assert_no_default_values(run)
    assert_no_default_values(fold)
    assert_no_default_values(utterance, excluded=("columns", "audio", "votes", "by_channel", "turns"))
    run_file.save_run(run, tmp_path)
    loaded = run_file.load_run(tmp_path)
    for field in fields(run):
        assert repr(getattr(loaded, field.name)) == repr(getattr(run, field.name))
    assert loaded.utterances[0].ratings == utterance.ratings


def test_a_renamed_attribute_of_a_built_in_component_cannot_be_saved():
    class PluginZScore(ZScore):
        pass

    built_in, plugin = ZScore().fit(np.eye(3)), PluginZScore().fit(np.eye(3))
    for component in (built_in, plugin):
        component.deviation_ = vars(component).pop("scale_")
    with pytest.raises(TypeError, match=r"stored_attributes does not list .*deviation_"):
        get_state(built_in)
    assert "deviation_" in get_state(plugin)


def test_a_key_that_is_missing_from_the_current_format_is_not_filled_in(tmp_path):
    state = read_model_state(ROOT / "tests" / "fixtures" / "model-format-4.emovote")
    del state["panels"]["both"]["sharpness"]
    write_state(tmp_path / "model", state, kind="emovote model", version=4)
    with pytest.raises(EmovoteError, match=r"incomplete.*sharpness"):
        emovote.load(tmp_path / "model")
    state = read_run_state(ROOT / "tests" / "fixtures" / "run-format-3")
    del state["later_folds"]
    write_state(tmp_path / run_file.STATE_FILE, state, kind="emovote run", version=3)
    with pytest.raises(EmovoteError, match=r"incomplete.*later_folds"):
        emovote.load_run(tmp_path)
