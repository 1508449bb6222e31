"""No data leaks from a test fold into training, and one seed gives one result."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL_OVERRIDES, encode_audio, write_table, write_wav

import emovote
from emovote.audio import load_audio
from emovote.corpus.records import Utterance
from emovote.evaluation.splits import exclude_test_overlap
from emovote.pipeline.cache import Cache
from emovote.training import fit
from emovote.training.chain import subtract_speaker_means
from emovote.training.fit import ChainFitter

RECIPES = {name: SMALL_OVERRIDES[name] for name in ("classic", "paper-ann", "ann-cnn", "paper-dscnn", "modern")}
RECIPES["quick"] = {"augment": ["noise", "faster"]}
RECIPES["classic"] = SMALL_OVERRIDES["classic"] | {"recognizers.prosody-ridge.keep_features": 10}


def evaluate_first_fold(rows, path, recipe):
    """Return the first fold's test outputs and out-of-fold votes.

    Cached transforms are deleted first, as they would mask a leak. `classic` also selects features, and is checked in
    its second repeat.
    """
    for component in ("supervector", "pca", "shifts"):
        shutil.rmtree(Cache.from_environment().root / "entries" / component, ignore_errors=True)
    options = {"config": recipe, "overrides": RECIPES[recipe], "repeats": 2 if recipe == "classic" else 1}
    run = emovote.evaluate(write_table(path, rows), split="column", jobs=1, **options).repeats[-1]
    fold = run.folds[0]
    outputs = fold.votes | fold.fused | {"best-single": run.probabilities("best-single")[fold.test]}
    if recipe == "paper-ann":
        for rule in ("sign", "logistic"):
            outputs[f"select {rule}"] = np.array(emovote.select(run, rule=rule).predicted)[fold.test]
    return outputs, fold.inner


def assert_no_leakage(rows, directory, recipe):
    before, inner = evaluate_first_fold(rows, directory / "a.csv", recipe)
    test_rows = [row for row in rows if row["fold"] == "1"]
    for row, label in zip(
        test_rows, np.random.default_rng(0).choice(["anger", "neutral"], len(test_rows)), strict=True
    ):
        row["emotion"] = label
    scrambled, same_inner = evaluate_first_fold(rows, directory / "b.csv", recipe)
    np.testing.assert_equal(scrambled, before)
    np.testing.assert_equal(same_inner, inner)

    halves = np.array_split(load_audio(test_rows[5]["file"]), 2)
    test_rows[0]["file"] = write_wav(directory / "other.wav", 0.5 * np.concatenate(halves[::-1]))
    replaced, same_inner = evaluate_first_fold(rows, directory / "c.csv", recipe)
    np.testing.assert_equal(same_inner, inner)
    for name, values in before.items():
        if values.ndim == 1:
            np.testing.assert_equal(replaced[name][1:], values[1:])
        else:
            np.testing.assert_allclose(replaced[name][1:], values[1:], atol=1e-5)
    return before, replaced


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_test_folds_labels_and_recordings_do_not_affect_training(rows, tmp_path, recipe):
    before, replaced = assert_no_leakage(rows, tmp_path, recipe)
    assert any(not np.array_equal(replaced[name][0], before[name][0]) for name in before)


def add_transform_leak(monkeypatch, component):
    """Fit one transform to every row of the corpus. Its cache key still names only the training rows."""
    original_apply = ChainFitter.apply_step

    def apply_with_leak(fitter, chain, values):
        if chain[-1].name != component:
            return original_apply(fitter, chain, values)
        all_features = fitter._context.dataset.features[chain[0].key]
        for step in chain[1:-1]:
            all_features = fitter.transforms[step.key].transform(all_features)
        original_fit = chain[-1].component_class.fit_transform

        def fit_with_leak(transform, X, **shifts):
            original_fit(transform, all_features, **shifts)
            return transform.transform(X)

        with monkeypatch.context() as patch:
            patch.setattr(chain[-1].component_class, "fit_transform", fit_with_leak)
            return original_apply(fitter, chain, values)

    monkeypatch.setattr(ChainFitter, "apply_step", apply_with_leak)


def add_outer_fold_leak(monkeypatch, component):
    """Fit either the classifiers or the fusions to every utterance."""

    def fit_to_all(problem):
        all_indices = np.arange(len(problem.y_true))
        return fit.merge_partial_fits(
            problem, all_indices, [fit.fit_voters(problem, all_indices, problem.voter_names, grouped=True)]
        )

    def fit_voters(problem, *arguments, **options):
        fitted, inner = fit.fit_voters(problem, *arguments, **options)
        return replace(fitted, voters=fit_to_all(problem).voters), inner

    leaks = {"fit_voters": fit_voters, "fit_fusions": lambda problem, *_: fit_to_all(problem).ensembles}
    monkeypatch.setattr(f"emovote.evaluation.cross_validation.{component}", leaks[component])


@pytest.mark.parametrize(
    ("recipe", "plant_leak", "component"),
    [
        ("quick", add_transform_leak, "zscore"),
        ("classic", add_transform_leak, "robust"),
        ("paper-ann", add_transform_leak, "supervector"),
        ("paper-ann", add_transform_leak, "pca"),
        ("quick", add_outer_fold_leak, "fit_voters"),
        ("quick", add_outer_fold_leak, "fit_fusions"),
    ],
)
@pytest.mark.slow
def test_a_planted_leak_is_detected(rows, tmp_path, monkeypatch, cold_cache, recipe, plant_leak, component):
    plant_leak(monkeypatch, component)
    with pytest.raises(AssertionError, match=r"not equal|Not equal"):
        assert_no_leakage(rows, tmp_path, recipe)


def test_the_split_changes_the_cards_score_but_not_the_model(table, speech):
    models = [emovote.train(table, config="quick", split=split, jobs=1) for split in ("speaker", "random", "holdout")]
    assert len({model.card["cross_validation"]["split"] for model in models}) == 3
    assert [model.predict(speech) for model in models[1:]] == 2 * [models[0].predict(speech)]


def test_augmented_samples_do_not_count_toward_a_speakers_mean():
    X = np.array([[1.0], [2], [3], [4], [5], [100]])
    normalized = subtract_speaker_means(X, np.array(["a"] * 6), np.arange(6) == 5)
    assert normalized.ravel().tolist() == [-2, -1, 0, 1, 2, 97]


@pytest.mark.slow
def test_results_are_identical_whatever_the_jobs_and_the_cache(table, ann_run, cold_cache, tmp_path, monkeypatch):
    for name, jobs, rows_for_threads in (("cold", 2, 1000), ("cached", 1, 1000), ("in processes", 2, 0)):
        monkeypatch.setattr("emovote.evaluation.cross_validation._MAX_ROWS_FOR_THREADS", rows_for_threads)
        run = emovote.evaluate(table, tmp_path / name, config="paper-ann", jobs=jobs)
        for file in ("predictions.csv", "metrics.json"):
            assert (run.path / file).read_bytes() == (ann_run.path / file).read_bytes()
        np.testing.assert_equal([vars(fold) for fold in run.folds], [vars(fold) for fold in ann_run.folds])


def test_another_seed_gives_other_folds(table):
    first, second = (emovote.evaluate(table, config="quick", split="random", seed=seed, jobs=1) for seed in (0, 1))
    assert not np.array_equal(first.fold_names, second.fold_names)


def test_a_duplicate_with_another_name_and_format_is_excluded_from_training(rows, tmp_path):
    duplicates = [
        shutil.copy(rows[0]["file"], tmp_path / "copy.wav"),
        encode_audio(tmp_path / "copy.flac", load_audio(rows[0]["file"]), "flac", "flac"),
    ]
    rows += [rows[-1] | {"file": duplicate} for duplicate in duplicates]
    run = emovote.evaluate(write_table(tmp_path / "t.csv", rows), config="quick", split="column", jobs=1)
    assert not {64, 65} & set(run.folds[0].train)
    assert 0 not in run.folds[1].train
    assert run.notes[0].startswith("3 training utterances shared audio")


def test_overlapping_segments_of_a_file_are_excluded_from_training():
    spans = [(2, 4), (0, 2), (3, 5), (4, 6), (None, None)]
    utterances = [Utterance(str(span), "call.wav", "anger", *span) for span in spans]
    assert exclude_test_overlap(np.array([0]), utterances, np.arange(5)).tolist() == [1, 3]


def test_embedded_audio_of_two_corpora_may_share_a_name():
    utterances = [Utterance(corpus, "0.wav", audio=b"RIFF", corpus=corpus) for corpus in ("a", "b")]
    assert exclude_test_overlap(np.array([0]), utterances, np.arange(2)).tolist() == [1]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 12), st.integers(1, 5)), min_size=4, max_size=20))
def test_the_training_set_is_everything_that_does_not_overlap_the_test_set(segments):
    utterances = [Utterance("", file, "anger", start, start + length) for file, start, length in segments]
    seconds = [{(file, start + second) for second in range(length)} for file, start, length in segments]
    expected = [row for row, row_seconds in enumerate(seconds) if not row_seconds & set().union(*seconds[:3])]
    assert exclude_test_overlap(np.arange(3), utterances, np.arange(len(utterances))).tolist() == expected


def test_inner_votes_come_from_unseen_speakers(rows, tmp_path):
    """Each speaker has one label, so only a leak of speaker identity could predict it."""
    for row in rows:
        row["emotion"] = row["speaker"]
    run = emovote.evaluate(write_table(tmp_path / "t.csv", rows), config="quick", overrides=RECIPES["quick"], jobs=1)
    for fold in run.folds:
        assert np.mean(fold.inner["contours-ridge"].argmax(1) == run.all_y_true[fold.train]) < 0.1
