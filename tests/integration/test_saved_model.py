"""`evaluate --model`, and its agreement with `predict` and with a fold of `evaluate`."""

import shutil

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from support import RATE, ROOT, read_csv, resample_to, run_command, synthesize_tone, write_table, write_wav

import emovote
from emovote import EmovoteError
from emovote.audio import load_audio

RECIPE = {"config": "quick", "jobs": 1}


def write_narrowband_copy(row, path):
    return row | {"file": write_wav(path, resample_to(load_audio(row["file"]), 8000), 8000)}


@pytest.fixture
def train_test_rows(rows, tmp_path):
    """A training set, and a test set with short, long, telephone-band, stereo and speechless recordings."""
    training = [row for row in rows if row["fold"] == "2"]
    test = [row for row in rows if row["fold"] == "1"][::2]
    monologue = np.concatenate([np.pad(load_audio(row["file"]), RATE) for row in rows[:12]])
    unusual_samples = {
        "word": load_audio(test[0]["file"])[: RATE // 2],
        "talk": monologue,
        "stereo": np.stack([monologue[: 8 * RATE], monologue[-8 * RATE :]], 1),
        "tone": synthesize_tone(440, 2),
    }
    test += [
        test[0] | {"file": write_wav(tmp_path / f"{name}.wav", samples)} for name, samples in unusual_samples.items()
    ]
    return training, [*test, write_narrowband_copy(rows[1], tmp_path / "telephone.wav")]


@pytest.mark.parametrize("telephone_model", [False, True])
def test_a_fold_a_saved_model_and_predict_give_the_same_predictions_and_rejections(
    train_test_rows, tmp_path, telephone_model
):
    training, test = train_test_rows
    if telephone_model:
        training = [write_narrowband_copy(row, tmp_path / f"{index}.wav") for index, row in enumerate(training)]
    run = emovote.evaluate(write_table(tmp_path / "all.csv", training + test), split="column", **RECIPE)
    emovote.train(write_table(tmp_path / "training.csv", training), tmp_path / "model", split="none", **RECIPE)
    scored = emovote.evaluate(write_table(tmp_path / "test.csv", test), model=tmp_path / "model", jobs=1)
    predictions = emovote.predict(tmp_path / "test.csv", model=tmp_path / "model")

    predicted = [list(prediction.probabilities.values()) or [np.nan] * 4 for prediction in predictions]
    errors = [prediction.error for prediction in predictions if prediction.error]
    for fold in (run.folds[0], scored.folds[0]):
        np.testing.assert_allclose(fold.fused["fusion:alone"], predicted, atol=1e-5)
        assert list(fold.refusals.values()) == errors
    assert [error.split(":")[0] for error in errors] == ["no speech", "telephone band"][: 1 if telephone_model else 2]


def test_rejected_speech_counts_as_an_error_in_every_score(train_test_rows, tmp_path):
    training, test = (write_table(tmp_path / f"{index}.csv", subset) for index, subset in enumerate(train_test_rows))
    emovote.train(training, tmp_path / "model", split="none", **RECIPE)
    assert run_command("evaluate", test, "--model", tmp_path / "model", "--out", tmp_path / "run").returncode == 0
    run, output_rows = emovote.load_run(tmp_path / "run"), read_csv(tmp_path / "run" / "predictions.csv")
    assert (len(output_rows), run.metrics["refused"], run.metrics["left_out"]) == (len(train_test_rows[1]), 2, [])
    assert [row["predicted"] for row in output_rows if row["error"]] == ["", ""]
    with pytest.warns(UserWarning, match="classes not in y_true"):
        uar = balanced_accuracy_score([row["label"] for row in output_rows], [row["predicted"] for row in output_rows])
    assert run.metrics["uar"] == pytest.approx(uar)
    assert "Refused, and counted as errors" in (tmp_path / "run" / "report.html").read_text("utf-8")

    emovote.predict(test, tmp_path / "answers.csv", model=tmp_path / "model")
    systems = emovote.compare(run, tmp_path / "answers.csv").systems
    assert systems["answers/outside"]["uar"] == pytest.approx(uar)


def test_compare_accepts_predicted_rows_with_time_ranges_and_relative_paths(rows, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clips = [load_audio(row["file"]) for row in rows]
    write_wav(tmp_path / "all.wav", np.concatenate(clips))
    edges = np.cumsum([0, *map(len, clips)]) / RATE
    range_rows = [
        row | {"file": "all.wav", "start": edges[index], "end": edges[index + 1]} for index, row in enumerate(rows)
    ]
    run = emovote.evaluate(write_table(tmp_path / "spans.csv", range_rows), **RECIPE)
    (tmp_path / "out").mkdir()
    emovote.predict("spans.csv", "out/answers.csv", model=model_file)
    scored = emovote.evaluate("spans.csv", "scored", model=model_file, jobs=1)
    systems = emovote.compare(scored, run, "out/answers.csv").systems
    assert systems["answers/outside"]["uar"] == systems["scored/fusion:logistic"]["uar"] == scored.metrics["uar"]


def test_a_score_reports_overlap_with_the_training_set(rows, tmp_path):
    def describe_split(subset, model):
        return emovote.evaluate(write_table(tmp_path / "t.csv", subset), model=model, jobs=1).split

    model = emovote.train(write_table(tmp_path / "training.csv", rows[:32:2]), split="none", **RECIPE)
    renamed = [row | {"speaker": "somebody"} for row in rows[:8]]
    assert "4 of these 8 recordings were SEEN" in describe_split(renamed, model)["words"]
    assert "2 of these 3 speakers" in describe_split(rows[1:48:2], model)["words"]
    assert [describe_split(subset, model)["speakers_seen"] for subset in (renamed, rows[1:48:2], rows[32:])] == [
        True,
        True,
        False,
    ]
    old = describe_split(rows[32:], ROOT / "tests" / "fixtures" / "model-format-2.emovote")
    assert old["speakers_seen"] is None
    assert "too old to tell" in old["words"]


def test_a_speaker_name_is_overlap_only_if_the_corpora_may_be_the_same(rows, tmp_path):
    def write_corpus(name, subset, stem, speaker):
        stems = [stem.format(a=index // 8 + 1, b=index % 8 + 1) for index in range(len(subset))]
        files = [
            shutil.copy(row["file"], tmp_path / f"{new_stem}.wav") for row, new_stem in zip(subset, stems, strict=True)
        ]
        table_rows = [row | {"file": file, "speaker": speaker} for row, file in zip(subset, files, strict=True)]
        return write_table(tmp_path / f"{name}.csv", table_rows)

    def detect_speaker_overlap(*arguments):
        return emovote.evaluate(write_corpus("test", rows[16:32], *arguments), model=model, jobs=1).split[
            "speakers_seen"
        ]

    model = emovote.train(write_corpus("training", rows[:16], "03a{a}{b}Wa", "Otto"), split="none", **RECIPE)
    assert detect_speaker_overlap("03b{a}{b}Wa", "anybody") is True  # EMO-DB's speaker 03, whatever the table says
    assert detect_speaker_overlap("08b{a}{b}Wa", "03") is False
    assert detect_speaker_overlap("03-01-0{b}-01-0{a}-01-03", "03") is False  # RAVDESS's actor 03
    assert [detect_speaker_overlap("clip{a}{b}", speaker) for speaker in ("03", "Otto", "04")] == [None, None, False]

    shared_speaker_rows = [row | {"speaker": "Anna"} for row in rows[32:40]]
    train_test_rows = [
        read_csv(write_corpus(name, rows[start : start + 16], stem, "03")) + shared_speaker_rows[start // 16 :: 2]
        for name, start, stem in (("german", 0, "03a{a}{b}Wa"), ("english", 16, "03-01-0{b}-01-0{a}-01-03"))
    ]
    for count, expected in ((16, False), (20, True)):  # Anna is in both tables, beside their known corpora
        training, test = (
            write_table(tmp_path / f"{index}.csv", subset[:count]) for index, subset in enumerate(train_test_rows)
        )
        model = emovote.train([training], split="none", **RECIPE)
        assert emovote.evaluate(test, model=model, jobs=1).split["speakers_seen"] is expected
        assert emovote.evaluate(training, test=test, **RECIPE).split["speakers_seen"] is expected


def test_classes_that_the_model_lacks_are_named_and_training_options_are_rejected(rows, model_file, tmp_path):
    relabelled = [row | {"emotion": row["emotion"].upper().replace("SADNESS", "boredom")} for row in rows[:16]]
    run = emovote.evaluate(corpus := write_table(tmp_path / "t.csv", relabelled), model=model_file, jobs=1)
    assert len(run.test_utterances) == 12
    assert "boredom (4)" in " ".join(run.notes)
    with pytest.raises(EmovoteError, match="takes no `config`"):
        emovote.evaluate(corpus, model=model_file, config="quick")


def test_scoring_a_model_keeps_a_reading_option_of_zero(rows, model_file, tmp_path):
    table = write_table(tmp_path / "t.csv", [row | {"channel": 1} for row in rows[:8]])
    with pytest.raises(EmovoteError, match="no such channel"):  # counted from 0, that is a second one
        emovote.evaluate(table, model=model_file, first_channel=0, jobs=1)
