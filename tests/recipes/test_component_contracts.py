"""The contract that every registered component must satisfy, including plugins."""

from inspect import signature

import numpy as np
import pytest
from sklearn.base import clone
from support import synthesize_tone

from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.core.contracts import get_role
from emovote.core.storage.state import get_state, read_state, set_state, write_state
from emovote.recipes.registry import find_component, list_component_names

SMALL_OPTIONS = {"model": "openai/whisper-tiny", "mixtures": 4, "epochs": 1, "width": 1 / 32}
LABELS = np.array([0, 2, 5] * 8)


def parametrize_components(*roles):
    return pytest.mark.parametrize(
        "name", [name for name in list_component_names() if get_role(find_component(name)) in roles]
    )


def build_component(name):
    return find_component(name)(
        **{key: value for key, value in SMALL_OPTIONS.items() if key in signature(find_component(name)).parameters}
    )


def make_inputs(component):
    rng = np.random.default_rng(0)
    if getattr(component, "takes", "vectors") == "frames":
        return [rng.normal(label, 1, (60 + 15 * row, 128)).astype(np.float32) for row, label in enumerate(LABELS)]
    return rng.normal(LABELS[:, None], 1, (len(LABELS), 6)).astype(np.float32)


def compute_output(component, X):
    return component.predict_proba(X) if hasattr(component, "predict_proba") else component.transform(X)


def test_every_component_has_a_role():
    assert {get_role(find_component(name)) for name in list_component_names()} == {
        "extractor",
        "transform",
        "classifier",
    }


@parametrize_components("extractor")
def test_an_extractor_is_stateless_and_independent_of_the_batch(name, rows):
    extractor = build_component(name)
    click = np.r_[np.zeros(800), 0.5, np.zeros(800)].astype(np.float32)
    utterances = [*(load_audio(row["file"]) for row in rows[:3]), synthesize_tone(seconds=0.1), click]
    batch_outputs = extractor.extract_batch(utterances)
    assert not get_state(extractor)
    for samples, values in zip(utterances, batch_outputs, strict=True):
        np.testing.assert_allclose(clone(extractor).extract_batch([samples])[0], values, atol=5e-3)
        assert values.shape[-1] == batch_outputs[0].shape[-1]
        assert values.ndim == (2 if extractor.gives == "frames" else 1)
        assert not np.isinf(values).any()
    assert not np.array_equal(batch_outputs[0], batch_outputs[1])


@parametrize_components("transform", "classifier")
def test_a_fit_is_deterministic_and_its_state_round_trips(name, tmp_path):
    component = build_component(name)
    X = make_inputs(component)
    expected = compute_output(component.fit(X, LABELS), X)
    write_state(tmp_path / "state", get_state(component), kind="test", version=1)
    loaded = set_state(clone(component), read_state(tmp_path / "state", kind="test", version=1))
    assert np.array_equal(compute_output(loaded, X), expected)
    assert np.array_equal(compute_output(clone(component).fit(X, LABELS), X), expected)
    np.testing.assert_allclose(compute_output(component, X[3:4]), expected[3:4], atol=1e-4)
    assert all(np.array_equal(a, b) for a, b in zip(X, make_inputs(component), strict=True))


@parametrize_components("transform")
def test_a_transform_ignores_labels(name):
    X = make_inputs(component := build_component(name))
    assert np.array_equal(component.fit_transform(X, LABELS), clone(component).fit_transform(X))


@parametrize_components("classifier")
def test_a_classifier_takes_groups_and_gives_probabilities(name):
    X = make_inputs(component := build_component(name))
    probabilities = component.fit(X, LABELS, groups=np.arange(len(X)) // 6).predict_proba(X)
    assert component.classes_.tolist() == [0, 2, 5]
    assert probabilities.min() >= 0
    assert probabilities.sum(1) == pytest.approx(np.ones(len(X)))


@parametrize_components("extractor", "transform", "classifier")
def test_an_invalid_option_is_rejected_by_name(name):
    for option in set(build_component(name).get_params()) - {"device", "model", "revision", "checksum"}:
        component = build_component(name).set_params(**{option: "nonsense"})
        with pytest.raises(EmovoteError, match=option):
            component.fit(make_inputs(component), LABELS)
    assert clone(build_component(name)).get_params() == build_component(name).get_params()
