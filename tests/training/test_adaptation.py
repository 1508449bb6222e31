"""Adaptation of a saved model with `base`, and calibration on held-out corpora."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, SMALL_OVERRIDES, read_csv, resample_to, run_command, write_table, write_wav

import emovote
from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.core.probability import softmax
from emovote.evaluation.held_out_votes import Fold
from emovote.evaluation.model_card import fit_fold_inverse_temperature
from emovote.fusion.anchored import AnchoredFusion
from emovote.pipeline.cache import Cache
from emovote.training import fit

FIXTURES = ROOT / "tests" / "fixtures"


def select_speakers(rows, *speaker_indices):
    speakers = sorted({row["speaker"] for row in rows})
    return [row for row in rows if speakers.index(row["speaker"]) in speaker_indices]


def predict_probabilities(model, table):
    return np.array([list(prediction.probabilities.values()) for prediction in emovote.predict(table, model=model)])


@pytest.fixture
def base(rows, tmp_path):
    """The path of a model trained on half of the first speaker's utterances."""
    table = write_table(tmp_path / "base.csv", select_speakers(rows, 0)[::2])
    return emovote.train(table, tmp_path / "first.emovote", config="quick", split="none", jobs=1).path


@pytest.fixture
def other_rows(rows):
    return select_speakers(rows, 1, 2, 3)


@pytest.mark.parametrize("recipe", [{}, {"config": "paper-ann", "overrides": SMALL_OVERRIDES["paper-ann"]}])
def test_an_adapted_model_is_self_contained_and_matches_the_fold(base, other_rows, tmp_path, recipe):
    options = {"base": base, "jobs": 1, **recipe}
    run = emovote.evaluate(write_table(tmp_path / "all.csv", other_rows), split="column", **options)
    train_table, test = (
        write_table(tmp_path / f"{fold_name}.csv", [row for row in other_rows if row["fold"] == fold_name])
        for fold_name in "21"
    )
    emovote.train(train_table, tmp_path / "adapted", split="none", **options)
    base_probabilities = predict_probabilities(base, test)
    base.unlink()
    fold = run.folds[0]
    np.testing.assert_allclose(
        predict_probabilities(tmp_path / "adapted", test), fold.fused["fusion:adapted"], atol=1e-4
    )
    np.testing.assert_allclose(base_probabilities, fold.votes["base"], atol=1e-4)


def test_the_corpus_only_fusion_equals_the_recipe_without_a_base(base, other_rows, tmp_path):
    table = write_table(tmp_path / "t.csv", other_rows)
    adapted, alone = (emovote.evaluate(table, config="quick", base=base_model, jobs=1) for base_model in (base, None))
    np.testing.assert_equal(adapted.probabilities("fusion:alone"), alone.probabilities("fusion:alone"))
    scores = [100 * adapted.metrics["systems"][name]["uar"] for name in ("base", "fusion:alone", "fusion:adapted")]
    assert "base alone: {:.1f}; of the corpus alone: {:.1f}; of both: {:.1f}".format(*scores) in adapted.notes[-1]


def test_by_default_only_the_extractors_of_the_base_run(base, other_rows, tmp_path):
    table = write_table(tmp_path / "t.csv", other_rows)
    for config in (None, "quick"):
        model = emovote.train(table, base=base, config=config, split="none", jobs=1)
        assert model.fitted.recipe.extractors == emovote.load(base).fitted.recipe.extractors


def test_classes_may_be_fewer_spelled_otherwise_or_new(model_file, rows, tmp_path):
    names = {"anger": "Angry", "sadness": "low", "neutral": "NEUTRAL"}
    renamed = [row | {"emotion": names[row["emotion"]]} for row in rows if row["emotion"] in names]
    run = emovote.evaluate(write_table(tmp_path / "t.csv", renamed), base=model_file, config="quick", jobs=1)
    recalls = {
        name: [scores["recall"] for scores in run.metrics["systems"][name]["classes"].values()] for name in run.systems
    }
    assert [label.lower()[:3] for label in run.classes] == ["ang", "low", "neu"]
    assert recalls["base"][::2] == [1, 1]  # the base model was trained on these recordings
    assert recalls["base-relabelled"] == [1, 1, 1]
    assert "lacks low" in " ".join(run.notes)


@pytest.mark.parametrize("columns", [("file", "emotion"), ("file", "emotion", "speaker")])
def test_two_clips_per_class_of_one_speaker_suffice(base, rows, tmp_path, columns):
    clips = [{name: row[name] for name in columns} for row in select_speakers(rows, 1)[::2]]
    table = write_table(tmp_path / "t.csv", clips)
    model, scored = (emovote.train(table, base=base, split=split, jobs=1) for split in (None, "random"))
    assert model.card["cross_validation"] is None
    assert "unseen" not in scored.card["cross_validation"]["split"]
    assert model.card["utterances"] == dict.fromkeys(model.classes, 2)
    assert np.isfinite(predict_probabilities(model, table)).all()


def test_training_data_of_any_ancestor_model_is_reported_as_seen(base, rows, other_rows, tmp_path):
    def evaluate_split(corpus_rows, base_model):
        return emovote.evaluate(write_table(tmp_path / "t.csv", corpus_rows), base=base_model, jobs=1).split

    first, last = select_speakers(rows, 0), select_speakers(rows, 2, 3)
    duplicates, new_utterances = [], first[1::2]
    for index, row in enumerate(first[::2]):
        samples = load_audio(row["file"])
        duplicates.append(row | {"file": write_wav(tmp_path / f"copy{index}.wav", samples / 2), "speaker": "somebody"})
    second = emovote.train(write_table(tmp_path / "2.csv", select_speakers(rows, 1)), base=base, split="none", jobs=1)
    second.save(tmp_path / "second.emovote")
    for base_model in (base, tmp_path / "second.emovote"):
        assert evaluate_split(last, base_model)["speakers_seen"] is False
        for seen, expected_text in (
            (duplicates, "8 of these 40 recordings were SEEN"),
            (new_utterances, "1 of these 3 speakers"),
        ):
            split = evaluate_split(last + seen, base_model)
            assert split["speakers_seen"] is True
            assert expected_text in split["words"]
            assert "unseen" not in split["words"]
    shuffled = emovote.evaluate(write_table(tmp_path / "t.csv", last), base=base, split="random", jobs=1).split
    assert shuffled["speakers_seen"] is True
    assert "unseen" not in shuffled["words"]
    assert evaluate_split(other_rows, second)["speakers_seen"] is True


def test_telephone_audio_is_rejected_if_the_base_rejects_it(base, other_rows, tmp_path):
    table = write_table(tmp_path / "t.csv", other_rows)
    telephone_file = write_wav(tmp_path / "call.wav", resample_to(load_audio(other_rows[0]["file"]), 8000), 8000)
    augmented_options = {"overrides": {"augment": ["telephone"]}, "split": "none", "jobs": 1}
    for base_model, is_rejected in ((base, True), (emovote.train(table, config="quick", **augmented_options), False)):
        model = emovote.train(table, base=base_model, **augmented_options)
        assert ("telephone band" in (model.predict(telephone_file)[0].error or "")) == is_rejected


def test_by_default_an_adapted_model_accepts_telephone_audio_if_its_base_does(other_rows, tmp_path):
    table = write_table(tmp_path / "t.csv", other_rows)
    telephone_file = write_wav(tmp_path / "call.wav", resample_to(load_audio(other_rows[0]["file"]), 8000), 8000)
    base_model = emovote.train(table, config="quick", overrides={"augment": ["telephone"]}, split="none", jobs=1)
    (prediction,) = emovote.train(table, base=base_model, split="none", jobs=1).predict(telephone_file)
    assert (prediction.error, prediction.label) == (None, other_rows[0]["emotion"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_base_without_provenance_works_and_its_overlap_is_unknown(rows, tmp_path, version):
    old = FIXTURES / f"model-format-{version}.emovote"
    train_table, test = (
        write_table(tmp_path / f"{index}.csv", select_speakers(rows, index, index + 1)) for index in (0, 2)
    )
    adapted = emovote.train(train_table, tmp_path / "adapted", base=old, jobs=1)
    assert "too old to tell" in adapted.card["cross_validation"]["split"]
    run = emovote.evaluate(test, base=tmp_path / "adapted", jobs=1)
    assert run.split["speakers_seen"] is None
    assert "too old to tell" in run.split["words"]
    np.testing.assert_allclose(run.probabilities("base"), predict_probabilities(adapted, test), atol=1e-4)


def assert_no_leakage(rows, directory, base):
    def predict_first_fold(name):
        shutil.rmtree(Cache.from_environment().root / "entries" / "supervector", ignore_errors=True)
        fold = emovote.evaluate(write_table(directory / name, rows), base=base, split="column", jobs=1).folds[0]
        return fold.votes | fold.fused, fold.inner

    before = predict_first_fold("a.csv")
    test_rows = [row for row in rows if row["fold"] == "1"]
    for row, label in zip(
        test_rows, np.random.default_rng(0).choice(["anger", "neutral"], len(test_rows)), strict=True
    ):
        row["emotion"] = label
    np.testing.assert_equal(predict_first_fold("b.csv"), before)
    test_rows[0]["file"] = write_wav(directory / "other.wav", load_audio(test_rows[5]["file"])[::-1])
    predictions, inner = predict_first_fold("c.csv")
    np.testing.assert_equal(inner, before[1])
    for name, values in before[0].items():
        np.testing.assert_allclose(predictions[name][1:], values[1:], atol=1e-5)


def test_labels_and_recordings_of_the_test_fold_do_not_leak(base, other_rows, tmp_path):
    assert_no_leakage(other_rows, tmp_path, base)


def test_a_planted_leak_in_the_base_voters_is_detected(base, other_rows, tmp_path, monkeypatch):
    original_fit = fit._fit_base_voters

    def fit_with_leak(context, rows, targets):
        all_rows = np.arange(len(context.dataset.segments))
        voters = original_fit(
            context, all_rows, fit._build_training_targets(context, context.dataset.utterance_indices, True)
        )
        return {name: (voter, votes[rows]) for name, (voter, votes) in voters.items()}

    monkeypatch.setattr(fit, "_fit_base_voters", fit_with_leak)
    with pytest.raises(AssertionError, match=r"not equal|Not equal"):
        assert_no_leakage(other_rows, tmp_path, base)


def test_few_utterances_correct_a_bias_and_many_override_an_uninformative_base():
    rng = np.random.default_rng(0)

    def simulate_votes(count, separations, confidences):
        labels = np.arange(count) % 4
        scores = np.array([separation * np.eye(4)[labels] + rng.normal(size=(count, 4)) for separation in separations])
        scores[0, :, 0] += 2.5
        return softmax(scores * np.reshape(confidences, (-1, 1, 1))), labels

    # The corpus's voter is calibrated, so its confidence is low when it is uninformative. The base model's need not be.
    for count, voters in ((8, [(2.5, 0), (1, 0.1)]), (400, [(0, 2.5), (1, 2.5)])):
        fusion, (test, labels) = AnchoredFusion().fit(*simulate_votes(count, *voters)), simulate_votes(2000, *voters)
        assert np.mean(test[0].argmax(1) == labels) < 0.65
        assert np.mean(fusion.predict(test) == labels) > 0.78  # the Bayes accuracy at these separations is 0.91


@pytest.mark.parametrize("voters", [["base", "contours-ridge"], ["base-relabelled"], ["contours-ridge"]])
def test_a_selected_subset_with_base_voters_becomes_a_recipe(base, other_rows, tmp_path, monkeypatch, voters):
    table, recipe = write_table(tmp_path / "t.csv", other_rows), tmp_path / "chosen.toml"
    run = emovote.evaluate(table, base=base, jobs=1)
    selection = replace(emovote.select(run), voters=voters)
    monkeypatch.setattr("emovote.api.runs.select_voters", lambda *_: selection)
    emovote.select(run, recipe)
    options = {"config": recipe, "base": None if voters == ["contours-ridge"] else base, "jobs": 1}
    rerun = emovote.evaluate(table, tmp_path / "rerun", **options)
    assert rerun.fusions == ["fusion:selected"]
    np.testing.assert_allclose(rerun.get_outputs("fusion:selected"), run.fuse_votes(voters, "logistic"), atol=1e-6)
    emovote.train(table, tmp_path / "model", split="none", **options)
    assert emovote.load(tmp_path / "model").fitted.ensembles["selected"].voters == voters


def test_commands_accept_a_base_and_reject_conflicting_options(base, other_rows, tmp_path):
    table, run, model = write_table(tmp_path / "t.csv", other_rows), tmp_path / "run", tmp_path / "adapted.emovote"
    assert "of the corpus alone" in run_command("evaluate", table, "--base", base, "--out", run, "--jobs", 1).stdout
    emovote.train(table, model, base=base, config=run / "recipe.toml", split="none", jobs=1)
    emovote.predict(other_rows[0]["file"], tmp_path / "predictions.csv", model=model, votes=True)
    assert {"base", "base-relabelled", "contours-ridge"} < set(read_csv(tmp_path / "predictions.csv")[0])
    assert emovote.load(model).resolve_prior().is_uniform
    assert len(emovote.select(run).sizes) == 3
    assert len(emovote.sweep(table, "recognizers.contours-ridge.alpha", [0.1, 1], base=base, jobs=1)) == 2
    with pytest.raises(EmovoteError, match="adapts a saved model"):
        emovote.evaluate(table, config=run / "recipe.toml")
    with pytest.raises(EmovoteError, match="takes no `base`"):
        emovote.evaluate(table, model=base, base=base)
    with pytest.raises(EmovoteError, match="input"):
        emovote.train(table, base, base=base, overwrite=True)


def test_the_inverse_temperature_corrects_overconfidence_on_the_training_classes():
    rng = np.random.default_rng(0)
    scores = 1.5 * rng.normal(size=(3000, 3))
    y_true = (rng.random((3000, 1)) > softmax(scores).cumsum(1)).sum(1)
    labels = np.r_[0, 1, 2, y_true, [3] * 500]
    overconfident = np.pad(softmax(2 * np.r_[scores, scores[:500]]), [(0, 0), (0, 1)])
    overconfident[:20] = np.nan
    fold = Fold("0", np.arange(3), np.arange(3, len(labels)), {}, {}, {"fusion:any": overconfident})
    assert fit_fold_inverse_temperature(fold, labels) == pytest.approx(0.5, abs=0.04)


def test_conflicting_corpora_lower_the_confidence_and_change_no_label(rows, tmp_path):
    swapped = {"anger": "sadness", "sadness": "anger"}
    mislabelled = [row | {"emotion": swapped.get(row["emotion"], row["emotion"])} for row in select_speakers(rows, 2)]
    one_class = [row for row in select_speakers(rows, 3) if row["emotion"] == "neutral"]
    corpora = {
        "a": select_speakers(rows, 0, 1),
        "b": [row for row in mislabelled if row["emotion"] != "happiness"],
        "c": one_class,
    }
    tables = [write_table(tmp_path / f"{name}.csv", corpus_rows) for name, corpus_rows in corpora.items()]
    joined = write_table(tmp_path / "joined.csv", [row for corpus_rows in corpora.values() for row in corpus_rows])
    options = {"config": "quick", "split": "none", "jobs": 1}
    uncalibrated, card = emovote.train(joined, **options), emovote.train(tables, tmp_path / "model", **options).card
    assert uncalibrated.card["calibration"] is None
    assert [entry["corpus"][0] for entry in card["calibration"]["left_out"]] == ["a", "b"]
    before, after = predict_probabilities(uncalibrated, joined), predict_probabilities(tmp_path / "model", joined)
    np.testing.assert_equal(after.argmax(1), before.argmax(1))
    assert (after.max(1) < before.max(1)).all()
