"""Training, saving and loading a model, and the validation of model files."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import RATE, ROOT, SMALL_OVERRIDES, read_csv, write_table

import emovote
from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.core.storage.state import read_state, write_state
from emovote.inference.serialization.model_file import FORMAT_VERSION

FIXTURES = ROOT / "tests" / "fixtures"
RELOAD_SCRIPT = """
import json, sys, emovote
results = [emovote.load(path).predict(sys.argv[1]) for path in sys.argv[2:]]
print(json.dumps([[list(row.probabilities.values()) for row in rows] for rows in results]))
"""


def stack_probabilities(predictions):
    return np.array([list(prediction.probabilities.values()) for prediction in predictions])


@pytest.mark.slow
def test_every_recipe_gives_equal_probabilities_after_loading_in_a_new_process(own_table, tmp_path):
    (tmp_path / "new").mkdir()
    for file in own_table.parent.glob("female2_*_0.wav"):
        shutil.copy(file, tmp_path / "new")
    expected = []
    for name, overrides in SMALL_OVERRIDES.items():
        model = emovote.train(own_table, tmp_path / name, config=name, overrides=overrides, split="none", jobs=1)
        expected.append(stack_probabilities(model.predict(tmp_path / "new")).tolist())
    shutil.rmtree(own_table.parent)
    command = [sys.executable, "-c", RELOAD_SCRIPT, tmp_path / "new", *(tmp_path / name for name in SMALL_OVERRIDES)]
    process = subprocess.run(
        command, env=os.environ | {"EMOVOTE_CACHE": str(tmp_path / "none")}, capture_output=True, check=True
    )
    assert json.loads(process.stdout) == expected
    assert np.shape(expected) == (len(SMALL_OVERRIDES), 4, 4)


@pytest.mark.parametrize("recipe", SMALL_OVERRIDES)
def test_train_then_predict_matches_evaluate_and_is_gain_invariant(rows, tmp_path, recipe):
    options = {"config": recipe, "overrides": SMALL_OVERRIDES[recipe], "jobs": 1}
    run = emovote.evaluate(write_table(tmp_path / "all.csv", rows), split="column", **options)
    fold = run.folds[0]
    model = emovote.train(
        write_table(tmp_path / "train.csv", [rows[row] for row in fold.train]), split="none", **options
    )
    actual = model.predict([rows[row]["file"] for row in fold.test])
    np.testing.assert_allclose(stack_probabilities(actual), fold.fused[run.fusions[0]], atol=1e-4)
    if not recipe.startswith("paper-"):
        attenuated = model.predict([(load_audio(rows[row]["file"]) / 10, RATE) for row in fold.test])
        assert [prediction.label for prediction in attenuated] == [prediction.label for prediction in actual]
        np.testing.assert_allclose(stack_probabilities(attenuated), stack_probabilities(actual), atol=0.02)


def test_the_card_has_the_cross_validated_score_and_no_paths(model_file, table):
    card = emovote.load(model_file).card
    assert (
        card["cross_validation"]["uar"]
        == emovote.evaluate(table, overrides=SMALL_OVERRIDES["classic"], jobs=1).metrics["uar"]
    )
    assert (card["speakers"], card["utterances"]["anger"]) == (4, 16)
    assert "learned from degraded copies" in card["robustness"]
    assert str(table.parent).encode() not in model_file.read_bytes()


def test_several_corpora_train_one_model(rows, tmp_path):
    first = write_table(tmp_path / "a.csv", [row for row in rows[:32] if row["emotion"] != "anger"])
    second = write_table(tmp_path / "b.csv", [row | {"emotion": row["emotion"].title()} for row in rows[32:]])
    card = emovote.train([first, second], config="quick", jobs=1).card
    assert card["utterances"] == {"Anger": 8, "happiness": 16, "neutral": 16, "sadness": 16}


def test_an_encoder_is_stored_by_reference_and_can_be_a_directory(table, speech, tmp_path):
    shutil.copytree(
        snapshot_download("openai/whisper-tiny", allow_patterns=["config.json", "model.safetensors"]),
        tmp_path / "here",
        copy_function=os.symlink,
    )
    overrides = SMALL_OVERRIDES["modern"] | {"features.encoder.encoder.model": str(tmp_path / "here")}
    expected = emovote.train(table, tmp_path / "m", config="modern", overrides=overrides, split="none", jobs=1).predict(
        speech
    )
    assert (tmp_path / "m").stat().st_size < 5 * 2**20
    (tmp_path / "here").rename(tmp_path / "moved")
    with pytest.raises(EmovoteError, match="neither a folder nor a hub name"):
        emovote.load(tmp_path / "m").predict(speech)
    assert emovote.load(tmp_path / "m", encoders=[tmp_path / "moved"]).predict(speech) == expected


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_model_of_each_format_gives_its_recorded_prediction(version):
    """The models were trained on synthetic speech. Never regenerate these files."""
    (actual,) = emovote.load(FIXTURES / f"model-format-{version}.emovote").predict(FIXTURES / "synthetic-speech.flac")
    expected = json.loads((FIXTURES / f"model-format-{version}.json").read_text())
    assert actual.probabilities == pytest.approx(expected["probabilities"], abs=1e-3)
    assert actual.votes == expected["votes"]


def test_a_model_of_format_5_keeps_its_baseline_parameters_and_class_positions(tmp_path):
    audio_file, expected = (
        FIXTURES / "synthetic-speech.flac",
        json.loads((FIXTURES / "model-format-5.json").read_text()),
    )
    emovote.load(FIXTURES / "model-format-5.emovote").save(tmp_path / "copy")
    for model in map(emovote.load, (FIXTURES / "model-format-5.emovote", tmp_path / "copy")):
        assert model.predict(audio_file)[0].values == pytest.approx(expected["values"], abs=1e-3)
        (corrected,) = model.predict(audio_file, baseline=audio_file)
        assert corrected.probabilities == pytest.approx(expected["probabilities_as_own_baseline"], abs=1e-3)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("baseline", {"neutral_index": 0}, "baseline parameters do not fit"),
        ("baseline", {"neutral_mean": [0.0, 0.0]}, "baseline parameters do not fit"),
        ("baseline", {"neutral_bias": float("nan")}, "baseline parameters do not fit"),
        ("baseline", {"whitening": [[1.0], []]}, "incomplete"),
        ("class_positions", {"fear": [0.5, -0.5]}, "class positions must"),
        ("class_positions", {"anger": [2.0, 0.0]}, "class positions must"),
    ],
)
def test_parameters_that_do_not_fit_the_classes_are_rejected(tmp_path, key, change, message):
    state = read_state(FIXTURES / "model-format-5.emovote", kind="emovote model", version=5)
    write_state(tmp_path / "model", state | {key: state[key] | change}, kind="emovote model", version=5)
    with pytest.raises(EmovoteError, match=f"model: .*{message}"):
        emovote.load(tmp_path / "model")


def test_an_adapted_model_inherits_no_baseline_parameters_or_class_positions(table, speech, tmp_path):
    emovote.train(table, tmp_path / "adapted", base=FIXTURES / "model-format-5.emovote", split="none", jobs=1)
    model = emovote.load(tmp_path / "adapted")
    assert (model.stored.baseline_parameters, model.predict(speech)[0].values) == (None, {})


def test_a_regression_model_of_format_4_gives_its_recorded_prediction():
    """The model was trained with missing ratings and `keep_features`. Never regenerate this file."""
    (actual,) = emovote.load(FIXTURES / "model-format-4-numbers.emovote").predict(FIXTURES / "synthetic-speech.flac")
    assert actual.values == pytest.approx({"arousal": 4.031, "valence": 3.801}, abs=5e-3)
    assert actual.intervals["arousal"] == pytest.approx((3.333, 4.729), abs=5e-3)


def test_foreign_newer_and_modified_files_are_rejected(model_file, ann_run, tmp_path):
    state = read_state(model_file, kind="emovote model", version=FORMAT_VERSION)
    write_state(tmp_path / "newer", state, kind="emovote model", version=FORMAT_VERSION + 1)
    write_state(tmp_path / "partial", state | {"panels": {}}, kind="emovote model", version=FORMAT_VERSION)
    state["recipe"]["recognizers"]["prosody-ridge"]["classifier"] = "subprocess:Popen"
    write_state(tmp_path / "forged", state, kind="emovote model", version=FORMAT_VERSION)
    (tmp_path / "pickle").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "edited").write_bytes(model_file.read_bytes().replace(b"anger", b"angst"))
    save_file({"weights": np.ones(3)}, tmp_path / "other")
    shutil.copy(ann_run.path / "probabilities.safetensors", tmp_path / "run")
    messages = {
        "newer": "Upgrade emovote",
        "partial": "incomplete",
        "forged": "Unknown component",
        "edited": "checksum",
    }
    for name in (*messages, "pickle", "other", "run"):
        with pytest.raises(EmovoteError, match=f"{name}: .*{messages.get(name, 'not an emovote model')}"):
            emovote.load(tmp_path / name)


@given(position=st.floats(0, 1, exclude_max=True), truncate=st.booleans(), bit=st.integers(0, 7))
def test_any_truncation_or_bit_flip_is_rejected(tmp_path, position, truncate, bit):
    content = bytearray((FIXTURES / "model-format-1.emovote").read_bytes())
    index = int(position**3 * len(content))  # mostly in the header, where corruption is hardest to detect
    content[index] ^= 1 << bit
    (tmp_path / "m").write_bytes(content[:index] if truncate else content)
    with pytest.raises(EmovoteError):
        emovote.load(tmp_path / "m")


@given(
    st.recursive(
        st.none() | st.integers() | st.text() | st.floats(allow_nan=False),
        lambda children: (
            st.lists(children) | st.dictionaries(st.sampled_from(["$array", "$text", "$$", "a"]), children)
        ),
        max_leaves=8,
    )
)
def test_any_json_state_round_trips(tmp_path, value):
    write_state(tmp_path / "s", {"value": value}, kind="test", version=1)
    assert read_state(tmp_path / "s", kind="test", version=1) == {"value": value}


def test_training_needs_no_speakers_and_then_gives_no_score(rows, tmp_path):
    table = write_table(tmp_path / "t.csv", [{"file": row["file"], "emotion": row["emotion"]} for row in rows])
    assert emovote.train(table, config="quick", jobs=1).card["cross_validation"] is None


def test_a_saved_model_with_a_reserved_recognizer_name_opens_and_overwrites_no_column(tmp_path):
    state = read_state(FIXTURES / "model-format-4.emovote", kind="emovote model", version=4)
    renamed = {"ridge": "corpus", "few": "p_anger"}
    for table in (state["recipe"]["recognizers"], state["classifiers"]):
        table.update({new: table.pop(old) for old, new in renamed.items()})
    state["recipe"]["fusions"]["both"]["voters"] = state["panels"]["both"]["voters"] = list(renamed.values())
    write_state(tmp_path / "model", state, kind="emovote model", version=4)
    emovote.predict(FIXTURES / "synthetic-speech.flac", tmp_path / "rows.csv", model=tmp_path / "model", votes=True)
    (row,), expected = read_csv(tmp_path / "rows.csv"), json.loads((FIXTURES / "model-format-4.json").read_text())
    assert float(row["p_anger"]) == pytest.approx(expected["probabilities"]["anger"], abs=1e-3)
    assert {old: row[f"vote:{new}"] for old, new in renamed.items()} == expected["votes"]


def test_intervals_stay_within_the_training_range(ratings_model_file, rated_table):
    rows, model = read_csv(rated_table), emovote.load(ratings_model_file)
    predictions = model.predict([row["file"] for row in rows[:16]])
    for name, half_width in zip(("arousal", "valence"), model.fitted.interval_half_widths, strict=True):
        ratings = [float(row[name]) for row in rows]
        unclipped = np.array(
            [[prediction.values[name] - half_width, prediction.values[name] + half_width] for prediction in predictions]
        )
        assert unclipped.min() < min(ratings) or unclipped.max() > max(ratings)
        np.testing.assert_allclose(
            [prediction.intervals[name] for prediction in predictions], unclipped.clip(min(ratings), max(ratings))
        )


def test_a_run_gives_the_training_range_of_each_fold(ratings_run):
    for fold in ratings_run.folds:
        training_ratings = ratings_run.all_y_true[fold.train]
        expected = np.column_stack([training_ratings.min(0), training_ratings.max(0)])
        assert (ratings_run.rating_limits[ratings_run.fold_names == fold.name] == expected).all()


def test_a_saved_model_with_targets_x_and_x_low_overwrites_no_column(tmp_path):
    fixture, audio_file = FIXTURES / "model-format-4-numbers.emovote", FIXTURES / "synthetic-speech.flac"
    state = read_state(fixture, kind="emovote model", version=4)
    state["task"]["names"] = ["x", "x_low"]
    write_state(tmp_path / "model", state, kind="emovote model", version=4)
    emovote.predict(audio_file, tmp_path / "rows.csv", model=tmp_path / "model")
    (row,), (expected,) = read_csv(tmp_path / "rows.csv"), emovote.load(fixture).predict(audio_file)
    assert float(row["x_low"]) == pytest.approx(expected.intervals["arousal"][0], abs=1e-3)
    assert float(row["predicted_x_low"]) == pytest.approx(expected.values["valence"], abs=1e-3)
