"""Predicting files, arrays and long recordings, in one process and in workers."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import parselmouth
import pytest
from parselmouth.praat import call
from support import (
    RATE,
    SMALL_OVERRIDES,
    encode_audio,
    read_csv,
    resample_to,
    run_command,
    synthesize_tone,
    write_table,
    write_wav,
)

import emovote
from emovote import EmovoteError, api
from emovote.audio import load_audio


@pytest.fixture(scope="module")
def model(model_file):
    return emovote.load(model_file, jobs=1)


@pytest.fixture
def call_recording(table):
    """Forty seconds of faint noise with three sentences and a melody in it, and the sentences' times."""
    samples, times = np.random.default_rng(0).normal(0, 1e-3, 40 * RATE), []
    for start, name in ((3, "anger_0"), (15.5, "anger_1"), (33, "sadness_2")):
        sentence = load_audio(table.parent / f"male1_{name}.wav")
        samples[int(start * RATE) :][: len(sentence)] += sentence
        times.append((start, start + len(sentence) / RATE))
    samples[22 * RATE : 26 * RATE] += (
        np.concatenate(
            [
                synthesize_tone(frequency_hz, 0.5) + synthesize_tone(1.5 * frequency_hz, 0.5)
                for frequency_hz in (262, 330, 392, 523) * 2
            ]
        )
        / 2
    )
    return samples.astype(np.float32), times


@pytest.mark.parametrize(
    ("samples", "error"),
    [
        (np.zeros(2 * RATE), "silent"),
        (np.random.default_rng(0).normal(0, 0.1, 3 * RATE), "no speech"),
        (np.random.default_rng(0).normal(0, 1e-3, 3 * RATE).cumsum(), "no speech"),
        (np.random.default_rng(0).normal(0, 0.1, 35 * RATE), "no speech"),
        (np.zeros(35 * RATE), "silent"),
        *((synthesize_tone(frequency_hz, 2), "no speech") for frequency_hz in (120, 170, 220, 440, 1000)),
        (synthesize_tone(seconds=0.02), "too short"),
    ],
)
def test_non_speech_is_rejected(model, samples, error):
    (prediction,) = model.predict(samples, sampling_rate=RATE)
    assert (prediction.label, prediction.probabilities, prediction.error.split(":")[0]) == (None, {}, error)


@pytest.mark.parametrize("timeline", [False, True])
def test_workers_give_the_predictions_of_one_process(model, model_file, table, call_recording, tmp_path, timeline):
    files = sorted(table.parent.glob("*.wav"))
    write_wav(tmp_path / "long.wav", call_recording[0])
    write_wav(tmp_path / "tone.wav", synthesize_tone(440, 2))
    unusual_inputs = [
        tmp_path / "long.wav",
        tmp_path / "missing.wav",
        tmp_path / "tone.wav",
        (load_audio(files[0]), RATE),
    ]
    inputs = [*files[:20], *unusual_inputs, *files[:45]]
    sequential, parallel = (
        predictor.predict(inputs, timeline=timeline) for predictor in (model, emovote.load(model_file, jobs=2))
    )
    assert parallel == sequential
    assert len(sequential) >= 69
    assert [prediction.error.split(":")[0] for prediction in sequential if prediction.error] == ["missing", "no speech"]


def test_workers_follow_a_change_of_working_directory(model_file, table, tmp_path, monkeypatch):
    parallel_model = emovote.load(model_file, jobs=2)
    for emotion in ("anger", "sadness"):
        write_wav(tmp_path / emotion / "clip.wav", load_audio(table.parent / f"male1_{emotion}_0.wav"))
        monkeypatch.chdir(tmp_path / emotion)
        assert {(prediction.file, prediction.label) for prediction in parallel_model.predict(["clip.wav"] * 64)} == {
            ("clip.wav", emotion)
        }


def test_a_path_and_arrays_give_the_same_prediction(model, speech):
    samples = load_audio(speech)
    first, *others = model.predict([speech, (samples, RATE), ((samples * 32768).astype(np.int16), RATE)])
    assert (first.label, first.start, first.end) == ("anger", 0, round(len(samples) / RATE, 3))
    assert all(other.probabilities == pytest.approx(first.probabilities) for other in others)
    with pytest.raises(EmovoteError, match="needs its rate"):
        model.predict(samples)


def test_a_half_second_word_is_predicted_from_one_second_windows(table, speech):
    network = emovote.train(table, config="dscnn", overrides=SMALL_OVERRIDES["dscnn"], split="none", jobs=1)
    assert network.predict((load_audio(speech)[: RATE // 2], RATE))[0].label in network.classes


@pytest.mark.slow
def test_real_speech_keeps_its_label_in_other_formats(shared, tmp_path):
    files = sorted((shared / "emodb" / "wav").iterdir())
    rows = [{"file": file, "label": file.stem[5], "speaker": file.stem[:2]} for file in files[:250]]
    model = emovote.train(write_table(tmp_path / "t.csv", rows), split="none", jobs=1)
    clips = [load_audio(file) for file in files[300::6]]
    writers = {
        "48 kHz stereo": lambda path, samples: write_wav(path, np.stack([resample_to(samples, 48000)] * 2, 1), 48000),
        "m4a": lambda path, samples: encode_audio(path, resample_to(samples, 44100), "ipod", "aac", 44100),
        "quiet": lambda path, samples: write_wav(path, samples / 10),
    }
    expected = np.array([predictions.label for predictions in model.predict(clips, sampling_rate=RATE)])
    for name, write in writers.items():
        predictions = model.predict([write(tmp_path / f"{index}.wav", clip) for index, clip in enumerate(clips)])
        assert np.mean(expected == [prediction.label or "" for prediction in predictions]) >= 0.95, name


def test_telephone_audio_is_rejected_unless_the_model_was_trained_on_it(table, rows):
    model = emovote.train(table, config="quick", split="none", jobs=1)
    narrow = [(resample_to(load_audio(row["file"]), 8000), 8000) for row in rows[::4]]
    for source in (narrow[0], (load_audio(narrow[0]), RATE)):
        assert "augment" in model.predict(source)[0].error
    robust = emovote.train(table, config="quick", overrides={"augment": ["telephone"]}, split="none", jobs=1)
    assert (
        np.mean(
            [
                prediction.label == row["emotion"]
                for prediction, row in zip(robust.predict(narrow), rows[::4], strict=True)
            ]
        )
        > 0.8
    )


def test_a_telephone_model_takes_wideband_audio(rows, tmp_path):
    narrow = [
        row | {"file": write_wav(tmp_path / f"{index}.wav", resample_to(load_audio(row["file"]), 8000), 8000)}
        for index, row in enumerate(rows)
    ]
    model = emovote.train(write_table(tmp_path / "t.csv", narrow), config="quick", split="none", jobs=1)
    assert [prediction.label for prediction in model.predict([row["file"] for row in rows[::4]])] == [
        row["emotion"] for row in rows[::4]
    ]


def test_a_long_recording_gets_the_weighted_mean_of_its_segments(model, call_recording):
    samples, times = call_recording
    segments = model.predict((samples, RATE), timeline=True)
    np.testing.assert_allclose([(prediction.start, prediction.end) for prediction in segments], times, atol=0.45)
    (whole,) = model.predict((samples, RATE))
    mean = np.average(
        [list(segment.probabilities.values()) for segment in segments],
        0,
        [segment.end - segment.start for segment in segments],
    )
    assert list(whole.probabilities.values()) == pytest.approx(mean, abs=1e-3)
    assert (whole.start, whole.end) == (0, 40)


@pytest.mark.slow
def test_memory_does_not_grow_with_a_recordings_length(model, call_recording, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "emovote.pipeline.extraction._BATCH_SECONDS", 20
    )  # so that the shorter recording also fills a batch
    peaks = []
    for repeats in (6, 33):  # 4 and 22 minutes
        path = write_wav(tmp_path / "long.wav", np.tile(call_recording[0], repeats))
        tracemalloc.start()
        assert model.predict(path)[0].end == 40 * repeats
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 10 * 2**20  # the samples alone are 70 MB more


def test_a_monologue_is_cut_into_sentence_lengths(model, rows):
    samples = np.concatenate([load_audio(row["file"])[:RATE] for row in rows[:45]])
    times = np.array(
        [(prediction.start, prediction.end) for prediction in model.predict((samples, RATE), timeline=True)]
    )
    assert np.diff(times).max() <= 10
    assert np.diff(times).sum() > 0.9 * 45
    assert (times[1:, 0] >= times[:-1, 1]).all()


def test_one_channel_of_a_call_as_textgrid_labels_and_plot(model_file, call_recording, tmp_path):
    path = write_wav(tmp_path / "call $1$.wav", np.stack([np.zeros(40 * RATE), call_recording[0]], 1))
    outputs = {
        name: tmp_path / file for name, file in (("textgrid", "a.TextGrid"), ("audacity", "a.txt"), ("plot", "a.png"))
    }
    segments = emovote.predict(path, model=model_file, channel=2, **outputs)
    grid = parselmouth.read(str(outputs["textgrid"]))
    assert [call(grid, "Get label of interval", 1, index) for index in (2, 4, 6)] == [
        segment.label for segment in segments
    ]
    assert (
        outputs["audacity"].read_text().splitlines()[2]
        == f"{segments[2].start:.3f}\t{segments[2].end:.3f}\t{segments[2].label}"
    )
    assert grid.xmax == 40
    assert outputs["plot"].read_bytes().startswith(b"\x89PNG")
    assert emovote.predict(path, model=model_file, channel=1)[0].refusal.kind == "silent"


def test_a_rejected_file_is_one_row_and_the_batch_continues(model_file, own_table, tmp_path):
    (own_table.parent / "female1_empty.wav").touch()
    process = run_command(
        "predict", own_table.parent, "--model", model_file, "--votes", "--out", tmp_path / "p.csv", "--jobs", 1
    )
    output_rows = read_csv(tmp_path / "p.csv")
    assert (process.returncode, len(output_rows)) == (1, 65)
    assert list(output_rows[0])[:10] == [
        "file",
        "start",
        "end",
        "label",
        "p_anger",
        "p_happiness",
        "p_neutral",
        "p_sadness",
        "error",
        "prosody-ridge",
    ]
    assert [(row["label"], row["error"]) for row in output_rows if "empty" in row["file"]] == [
        ("", "unreadable: the file is empty")
    ]
    assert np.mean([f"_{row['label']}_" in row["file"] for row in output_rows]) > 0.95


def test_predictions_are_lazy_and_may_be_unsure(model, own_table, tmp_path):
    files = sorted(own_table.parent.glob("*.wav"))
    predictions = model.stream(files, min_confidence=1)
    assert next(predictions).label == "unsure"
    files[-1].unlink()
    assert list(predictions)[-1].error.startswith("missing")
    emovote.predict(write_table(tmp_path / "t.csv", [{"file": files[0]}]), tmp_path / "p.jsonl", model=model)
    assert json.loads((tmp_path / "p.jsonl").read_text())["label"] == "anger"


def test_an_output_never_replaces_an_input_or_an_earlier_result(model, own_table):
    for overwrite, message in ((False, "also an input"), (True, "also an input")):
        with pytest.raises(EmovoteError, match=message):
            emovote.predict(own_table, own_table, model=model, overwrite=overwrite)
    with pytest.raises(EmovoteError, match="overwrite"):
        emovote.predict(own_table.parent, own_table, model=model)


def test_a_normalising_model_needs_speakers(table, speech):
    model = emovote.train(table, config="quick", overrides={"speaker_normalization": True}, split="none", jobs=1)
    assert np.mean([f"_{prediction.label}_" in prediction.file for prediction in model.predict(table)]) > 0.95
    with pytest.raises(EmovoteError, match="speaker column"):
        model.predict(speech)


def test_speaker_normalization_counts_utterances_and_not_segments(table, rows, tmp_path):
    options = {"config": "quick", "overrides": {"speaker_normalization": True}, "split": "none", "jobs": 1}
    long_rows = []
    for index, speaker in enumerate(sorted({row["speaker"] for row in rows})):
        own_rows = [
            row for row in rows if row["speaker"] == speaker and row["emotion"] == ("anger", "neutral")[index % 2]
        ]
        samples = np.concatenate([np.pad(load_audio(row["file"]), RATE // 2) for row in own_rows * 2])
        long_rows.append(own_rows[0] | {"file": write_wav(tmp_path / f"{speaker}.wav", samples)})
    with pytest.raises(EmovoteError, match=r"has 1\. A long recording counts once"):
        emovote.train(write_table(tmp_path / "long.csv", long_rows), **options)
    with pytest.raises(EmovoteError, match=r"has 1\. A long recording counts once"):
        emovote.train(table, **options).predict(tmp_path / "long.csv")


def test_feature_row_says_that_noise_has_no_speech(speech, tmp_path):
    write_wav(tmp_path / "audio" / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 2 * RATE))
    write_wav(tmp_path / "audio" / "speech.wav", load_audio(speech))
    for _ in range(2):  # the second call reads the cache
        warnings = api.features(tmp_path / "audio", kind="contours", jobs=1)["warning"]
        assert [warning.partition(":")[0] for warning in warnings] == ["no speech", ""]


def test_a_long_labelled_recording_trains_on_its_speech_segments(rows, tmp_path):
    """Each class has its own hum between the sentences, which must not leak into the model."""
    long_rows, hums = [], dict(zip(("anger", "happiness", "neutral", "sadness"), (120, 440, 1000, 3000), strict=True))
    for index in range(0, 64, 4):
        hum = synthesize_tone(hums[rows[index]["emotion"]], 2)
        samples = np.concatenate([part for row in rows[index : index + 4] for part in (hum, load_audio(row["file"]))])
        long_rows.append(rows[index] | {"file": write_wav(tmp_path / f"{index}.wav", samples)})
    table, with_rows = write_table(tmp_path / "t.csv", long_rows), {"recognizers.contours-ridge.keep_rows": True}
    model = emovote.train(table, config="quick", split="none", jobs=1, overrides=with_rows)
    assert len(model.fitted.voters["contours-ridge"].estimator.centers_) == 64
    misleading = [np.r_[synthesize_tone(hums["anger"], 8), load_audio(row["file"])] for row in rows[::4]]
    predictions = model.predict(misleading, sampling_rate=RATE)
    assert (
        np.mean([prediction.label == row["emotion"] for prediction, row in zip(predictions, rows[::4], strict=True)])
        > 0.8
    )


def test_lost_audio_is_in_the_row_and_on_stderr(model_file, call_recording, tmp_path):
    path = encode_audio(tmp_path / "call.mp3", call_recording[0], "mp3", "mp3")
    content = bytearray(path.read_bytes())
    content[len(content) // 4 : len(content) // 4 + 900] = np.random.default_rng(0).bytes(900)
    path.write_bytes(content)
    process = run_command("predict", path, "--model", model_file, "--json")
    row = json.loads(process.stdout)
    assert (row["end"], row["label"]) == (pytest.approx(40, abs=0.3), "anger")
    assert 0 < row["lost_seconds"] < 1
    assert f"{row['lost_seconds']:.2f} s of it could not be decoded" in process.stderr


def test_pause_determines_the_segment_count(model, call_recording):
    samples = np.r_[call_recording[0][2 * RATE : 5 * RATE], call_recording[0][15 * RATE : 18 * RATE]]
    assert [len(model.predict((samples, RATE), timeline=True, pause=pause)) for pause in (0.4, 3)] == [2, 1]
    with pytest.raises(EmovoteError, match="pause = 0"):
        model.predict((samples, RATE), pause=0)


@pytest.mark.slow
def test_the_output_file_is_complete_after_stdout_is_closed(model_file, table, tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "emovote",
        "predict",
        table,
        "--model",
        model_file,
        "--json",
        "--jobs",
        "1",
        "--out",
    ]
    with subprocess.Popen([*arguments, tmp_path / "rows.csv"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
    assert (process.returncode, len(read_csv(tmp_path / "rows.csv"))) == (0, 64)
