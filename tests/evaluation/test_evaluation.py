import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, balanced_accuracy_score, confusion_matrix, precision_recall_fscore_support
from support import RATE, ROOT, SMALL_OVERRIDES, read_csv, synthesize_tone, write_table, write_wav

import emovote
from emovote import EmovoteError, api
from emovote.audio import load_audio
from emovote.core.folds import assign_folds
from emovote.features import Prosody
from emovote.tasks.classification.metrics import compute_recall_interval
from emovote.training import fit

NETWORKS = [
    f"{features}-{kind}" for features in ("prosody", "supervector") for kind in ("pnn", "rbf", "bp", "elman", "svm")
]


def evaluate_quick(corpus, **options):
    return emovote.evaluate(corpus, config="quick", jobs=1, **options)


def test_predictions_have_the_documented_columns_in_corpus_order(ann_run, rows):
    written = read_csv(ann_run.path / "predictions.csv")
    fixed = ["utterance", "file", "start", "end", "speaker", "fold", "label", "predicted"]
    assert list(written[0]) == [*fixed, *NETWORKS, "fusion:ann", "fusion:ann-fixed", "fusion:ann-all", "fusion:svm"]
    assert [(row["file"], row["label"]) for row in written] == [(row["file"], row["emotion"]) for row in rows]
    assert all(row["predicted"] == row["fusion:ann"] for row in written)


def test_metrics_match_scikit_learn(ann_run):
    predictions, metrics = ann_run.predictions, json.loads((ann_run.path / "metrics.json").read_text())
    for system in [*NETWORKS, "fusion:ann", "fusion:svm"]:
        scores, pair = metrics["systems"][system], (predictions["label"], predictions[system])
        assert (scores["uar"], scores["accuracy"]) == pytest.approx(
            (balanced_accuracy_score(*pair), accuracy_score(*pair))
        )
        assert scores["confusion"] == confusion_matrix(*pair).tolist()
        weighted = precision_recall_fscore_support(*pair, average="weighted", zero_division=0)[:3]
        assert list(scores["weighted"].values()) == pytest.approx(weighted)
        by_fold = [
            accuracy_score(fold_rows["label"], fold_rows[system]) for _, fold_rows in predictions.groupby("fold")
        ]
        assert scores["fold_mean"]["accuracy"] == pytest.approx(np.mean(by_fold))


def test_the_papers_ensemble_is_the_two_best_networks_of_each_feature_set(ann_run):
    for fold in ann_run.folds:
        labels = ann_run.all_y_true[fold.train]
        inner = {name: balanced_accuracy_score(labels, fold.inner[name].argmax(1)) for name in NETWORKS}
        for networks in (NETWORKS[:4], NETWORKS[5:9]):
            selected_scores = [inner[name] for name in networks if name in fold.panels["fusion:ann"]]
            assert sorted(selected_scores) == pytest.approx(sorted(inner[name] for name in networks)[2:])
        assert next(iter(fold.panels["fusion:ann-fixed"])) == "supervector-bp"


def test_a_saved_run_round_trips(ann_run):
    reopened = emovote.load_run(ann_run.path)
    np.testing.assert_equal([vars(fold) for fold in reopened.folds], [vars(fold) for fold in ann_run.folds])
    assert reopened.metrics == ann_run.metrics


def test_a_run_of_format_1_still_opens():
    run = emovote.load_run(ROOT / "tests" / "fixtures" / "run-format-1")
    assert run.metrics["uar"] == balanced_accuracy_score(run.predictions["label"], run.predictions["predicted"]) > 0.5
    assert emovote.select(run).voters


def test_a_run_of_format_3_still_opens():
    """Two targets with missing values, two corpora, two repeats and selected features. Never regenerate this file."""
    run = emovote.load_run(ROOT / "tests" / "fixtures" / "run-format-3")
    assert [repeat["mean_ccc"] for repeat in run.metrics["repeats"]] == pytest.approx([0.635766, 0.621247], abs=1e-6)
    assert (list(run.metrics["by_corpus"]), len(run.folds[0].kept["few"])) == (["a.csv", "b.csv"], 6)
    assert emovote.select(run).voters


def test_a_run_of_format_2_still_opens():
    """It has a dev partition, a channel and a rejection. Never regenerate this file."""
    run = emovote.load_run(ROOT / "tests" / "fixtures" / "run-format-2")
    assert (run.metrics["uar"], run.metrics["dev"]["uar"]) == pytest.approx((0.4125, 0.9375))
    assert (list(run.refusals), run.test_utterances[0].channel) == (["tone.wav#channel1"], 1)
    assert emovote.select(run).voters


@pytest.mark.parametrize(
    ("split", "folds", "tested", "seen"),
    [
        ("speaker", 2, 64, False),
        ("loso", 4, 64, False),
        ("column", 2, 64, False),
        ("random", 2, 64, True),
        ("holdout", 1, 6, True),
    ],
)
def test_splits_report_whether_speakers_were_seen(rows, tmp_path, split, folds, tested, seen):
    run = evaluate_quick(write_table(tmp_path / "t.csv", rows), split=split, folds=2)
    assert (len(run.folds), run.split["speakers_seen"], "SEEN" in run.split["words"]) == (folds, seen, seen)
    assert len(run.test_utterances) in (tested, tested + 1)
    assert len({utterance.speaker for utterance in run.test_utterances}) == 4


def test_grouping_by_sentence_keeps_sentences_in_one_fold_and_reports_seen_speakers(rows, tmp_path):
    run = evaluate_quick(
        write_table(tmp_path / "t.csv", [row | {"Sentence": row["file"][-5]} for row in rows]), group="sentence"
    )
    assert [len({run.utterances[row].file[-5] for row in fold.test}) for fold in run.folds] == [1] * 4
    assert run.split["speakers_seen"]
    assert "one fold per sentence" in run.split["words"]


def test_without_speakers_the_default_split_raises_and_names_two_remedies(rows, tmp_path):
    corpus = write_table(tmp_path / "t.csv", [{"file": row["file"], "label": row["emotion"]} for row in rows])
    with pytest.raises(EmovoteError, match=r"column 'speaker'.*`split=\"random\"`"):
        evaluate_quick(corpus)
    assert evaluate_quick(corpus, split="random").split["speakers_seen"] is None


def test_a_class_missing_from_a_training_set_has_zero_recall_and_a_note(rows, tmp_path):
    selected_rows = [row for row in rows[:32] if row["emotion"] != "anger"] + rows[:3]
    run = emovote.evaluate(
        write_table(tmp_path / "t.csv", selected_rows),
        config="paper-ann",
        overrides=SMALL_OVERRIDES["paper-ann"],
        jobs=1,
    )
    assert run.metrics["systems"]["fusion:ann"]["classes"]["anger"]["recall"] == 0
    assert np.isfinite([run.probabilities(system) for system in run.systems]).all()
    assert "none of it in training" in run.notes[0]


def test_custom_labels_keep_their_spelling(rows, tmp_path):
    names = {"anger": "Ärger", "happiness": "NA", "neutral": "-1", "sadness": "07"}
    corpus = write_table(tmp_path / "t.csv", [row | {"emotion": names[row["emotion"]]} for row in rows])
    evaluate_quick(corpus, out=tmp_path / "run")
    assert {row["predicted"] for row in read_csv(tmp_path / "run" / "predictions.csv")} == set(names.values())


def test_unusable_files_are_excluded_counted_and_listed(own_table):
    write_wav(own_table.parent / "male1_anger_0.wav", np.zeros(RATE))
    (own_table.parent / "male1_anger_1.wav").write_bytes(b"")
    (own_table.parent / "male1_anger_2.wav").unlink()
    (own_table.parent / "male1_neutral_0.wav").write_text("not audio")
    metrics = evaluate_quick(own_table).metrics
    assert [issue["kind"] for issue in metrics["left_out"]] == ["silent", "unreadable", "missing", "unreadable"]
    assert metrics["utterances"] == 60


@pytest.mark.parametrize(
    ("lost", "message"), [("male*", "32 of 64 files"), ("*_anger_[012]*", "12 of 16 files of 'anger'")]
)
@pytest.mark.parametrize("function", [emovote.evaluate, emovote.train])
def test_too_many_unusable_files_raise(own_table, function, lost, message):
    for file in own_table.parent.glob(lost):
        file.unlink()
    with pytest.raises(EmovoteError, match=message):
        function(own_table, config="quick", jobs=1)


def test_ids_survive_moving_the_corpus(table, own_table):
    assert [utterance.id for utterance in evaluate_quick(own_table).test_utterances] == [
        utterance.id for utterance in evaluate_quick(table).test_utterances
    ]


def test_a_test_on_another_corpus_uses_the_shared_classes(rows, tmp_path):
    training = write_table(tmp_path / "a.csv", [row for row in rows[:48] if row["emotion"] != "anger"])
    test = write_table(tmp_path / "b.csv", [row | {"emotion": row["emotion"].upper()} for row in rows[48:60]])
    run = evaluate_quick(training, test=test)
    assert run.classes == ["happiness", "neutral"]
    assert (
        len(run.folds[0].train),
        {utterance.speaker for utterance in run.test_utterances},
        run.split["speakers_seen"],
    ) == (
        24,
        {"female2"},
        False,
    )


def test_a_known_corpus_and_a_table_with_the_same_speaker_count_as_seen(rows, tmp_path):
    (tmp_path / "known").mkdir()
    for row in rows[:8]:
        shutil.copy(
            row["file"], tmp_path / "known" / f"03a0{row['file'][-5]}{'W' if 'anger' in row['emotion'] else 'F'}a.wav"
        )
    test = write_table(tmp_path / "t.csv", [row | {"speaker": "03"} for row in rows[16:24]])
    assert evaluate_quick(tmp_path / "known", test=test).split["speakers_seen"]


def test_speaker_normalization_is_labelled(table):
    run = evaluate_quick(table, overrides={"speaker_normalization": True})
    assert "each test speaker's own mean" in run.split["words"]
    assert not np.allclose(run.probabilities("contours-ridge"), evaluate_quick(table).probabilities("contours-ridge"))


def test_a_sweep_equals_separate_runs_and_retrains_only_what_changed(table, tmp_path, monkeypatch):
    trained, build = [], fit.TrainingContext.build_component
    monkeypatch.setattr(
        fit.TrainingContext, "build_component", lambda self, step: trained.append(step.key) or build(self, step)
    )
    key, options = "features.reduced.pca.threshold", {"config": "paper-ann", "folds": 2, "jobs": 1}
    runs = emovote.sweep(table, key, [0.5, 1.0], tmp_path / "sweep", overrides=SMALL_OVERRIDES["paper-ann"], **options)
    assert [trained.count(name) for name in ("prosody-rbf", "supervector-svm", "supervector-rbf")] == [2, 2, 4]
    assert (
        runs["1.0"].metrics
        == emovote.evaluate(table, overrides=SMALL_OVERRIDES["paper-ann"] | {key: 1.0}, **options).metrics
    )
    assert emovote.load_run(tmp_path / "sweep" / "2_1.0").metrics == runs["1.0"].metrics
    assert "supervector-bp" in (tmp_path / "sweep" / "sweep.svg").read_text()


def test_features_are_written_with_their_names(table, rows, tmp_path, caplog):
    api.features(table, tmp_path / "f.csv", jobs=1)
    first, expected = read_csv(tmp_path / "f.csv")[0], Prosody().transform([rows[0]["file"]])[0]
    assert np.array_equal(np.float32([first[name] for name in Prosody().get_feature_names_out()]), expected)
    assert "test audio" not in caplog.text
    assert api.features(table, kind="supervector", jobs=1).shape == (64, 7 + 2688)
    assert "learns from its test audio" in caplog.text


def test_segments_of_one_long_file_equal_separate_files(rows, tmp_path):
    clips = [load_audio(row["file"]) for row in rows[:32]]
    write_wav(tmp_path / "all.wav", np.concatenate(clips) * (32768 / 32767))
    edges = np.cumsum([0, *map(len, clips)]) / RATE
    segment_rows = [
        row | {"file": "all.wav", "start": start, "end": end}
        for row, start, end in zip(rows, edges, edges[1:], strict=False)
    ]
    runs = [evaluate_quick(write_table(tmp_path / "t.csv", table_rows)) for table_rows in (segment_rows, rows[:32])]
    np.testing.assert_allclose(*(run.probabilities("contours-ridge") for run in runs), atol=1e-6)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=2, max_size=60), st.integers(2, 6))
def test_assigned_folds_keep_groups_together_and_none_is_empty(pairs, count):
    labels, groups = np.array(pairs).T
    folds = assign_folds(labels, groups, count, 0)
    units = groups if len(set(groups)) > 1 else np.arange(len(groups))
    assert len(set(zip(units, folds, strict=True))) == len(set(units))
    assert len(set(folds)) == min(count, len(set(units)))
    ungrouped_folds = assign_folds(labels, None, count, 0)
    assert all(np.ptp(np.bincount(ungrouped_folds[labels == label], minlength=count)) <= 1 for label in set(labels))


def test_intervals_have_nominal_coverage_when_speakers_differ():
    rng, speakers, labels = np.random.default_rng(0), np.repeat(np.arange(10), 48), np.arange(480) % 4
    intervals = np.array(
        [compute_recall_interval(labels, rng.random(480) < rng.beta(7, 3, 10)[speakers], speakers) for _ in range(500)]
    )
    assert 0.92 < np.mean((intervals[:, 0] < 0.7) & (intervals[:, 1] > 0.7)) < 0.985


def test_the_real_emodb_is_recognised_well_above_chance(shared, tmp_path):
    for speaker in ("03", "08", "13", "14"):
        for file in (shared / "emodb" / "wav").glob(f"{speaker}*"):
            shutil.copy(file, tmp_path)
    assert evaluate_quick(tmp_path).metrics["uar"] > 0.71


def test_a_corpus_without_speech_raises_unless_speech_only_is_false(model_file, tmp_path):
    rows = []
    for index in range(24):
        label, frequency_hz = [("anger", 900), ("sadness", 150)][index % 2]
        file = write_wav(tmp_path / f"{index}.wav", synthesize_tone(frequency_hz + 3 * index))
        rows.append({"file": file, "emotion": label, "speaker": index // 6})
    corpus = write_table(tmp_path / "t.csv", rows)
    with pytest.raises(EmovoteError, match=r'no speech was detected in 24 of 24.*speech_only": False'):
        evaluate_quick(corpus)
    assert evaluate_quick(corpus, overrides={"segmenter.speech_only": False}).metrics["uar"] == 1
    scored = emovote.evaluate(corpus, tmp_path / "run", model=model_file, jobs=1)
    assert (scored.metrics["uar"], scored.metrics["refused"]) == (0, 24)
