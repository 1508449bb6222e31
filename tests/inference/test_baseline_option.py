"""The option `baseline` in `predict`, streams, `evaluate` and the server. All speech is synthetic."""

import json
import os
import shutil
from dataclasses import replace

import httpx
import numpy as np
import pandas
import pytest
from support import RATE, ROOT, read_csv, resample_to, run_command, write_table, write_wav
from support.server import run_server
from websockets.sync.client import connect

import emovote
from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.inference.baseline.estimation import estimate_baseline, estimate_reference_baseline
from emovote.inference.model import Model
from emovote.inference.options import PredictionOptions

FIXTURES = ROOT / "tests" / "fixtures"
# It has a mostly neutral prior, baseline parameters and class positions.
MODEL_FILE = FIXTURES / "model-format-5.emovote"
CLIP_NAMES = ("neutral_0", "neutral_1", "sadness_0", "neutral_2", "anger_0", "neutral_3")


@pytest.fixture(scope="module")
def model():
    return emovote.load(MODEL_FILE, jobs=1)


@pytest.fixture(scope="module")
def clips(table):
    """The padded sentences of two speakers."""
    return {
        speaker: [np.pad(load_audio(table.parent / f"{speaker}_{name}.wav") / 2, RATE // 2) for name in CLIP_NAMES]
        for speaker in ("female1", "male1")
    }


@pytest.fixture(scope="module")
def monologue(clips):
    return np.concatenate(clips["male1"]), RATE


@pytest.fixture(scope="module")
def call(clips):
    """Both speakers in alternation: the samples with one channel each, and the turns."""
    blocks, turns, start = [], [], 0.0
    for sentences in zip(*clips.values(), strict=True):
        for index, (speaker, samples) in enumerate(zip(clips, sentences, strict=True)):
            blocks.append(np.outer(samples, np.eye(2, dtype=np.float32)[index]))
            turns.append((start, start + len(samples) / RATE, speaker))
            start = turns[-1][1]
    return np.concatenate(blocks), turns


@pytest.fixture
def neutral_rows(rows):
    """Two neutral sentences of each of two speakers."""
    names = tuple(f"{speaker}_neutral_{index}.wav" for speaker in ("female1", "male1") for index in (0, 1))
    return [{"file": row["file"], "speaker": row["speaker"]} for row in rows if row["file"].endswith(names)]


def stack_rows(predictions, field="probabilities"):
    return np.array([list(getattr(prediction, field).values()) for prediction in predictions])


def get_scores(model, inputs, **options):
    """Return the equal-prior probabilities and the durations of the segments."""
    segments = model.predict(inputs, timeline=True, prior="equal", **options)
    return stack_rows(segments), np.array([segment.seconds for segment in segments])


def rename_classes(model, names, prior=None):
    fitted = replace(model.fitted, task=replace(model.fitted.task, names=names))
    stored = replace(model.stored, fitted=fitted, prior=prior, baseline_parameters=None, class_positions=None)
    return Model(stored, model.resources)


def test_timeline_and_values_are_the_estimators_output_and_the_file_row_is_their_mean(model, monologue):
    scores, stored = get_scores(model, monologue), model.stored
    baseline = estimate_baseline(stored.baseline_parameters, model.resolve_prior().probabilities, *scores)
    segments, (whole,) = model.predict(monologue, timeline=True), model.predict(monologue)
    assert {row.baseline for row in (*segments, whole)} == {"recording"}
    np.testing.assert_allclose(stack_rows(segments), baseline.predict_proba(*scores), atol=1e-6)
    positions = np.array([stored.class_positions[label] for label in model.classes])
    np.testing.assert_allclose(
        stack_rows(segments, "values"), baseline.compute_evidence(*scores) @ positions, atol=1e-6
    )
    for field in ("probabilities", "values"):
        expected = np.average(stack_rows(segments, field), 0, scores[1])
        np.testing.assert_allclose(stack_rows([whole], field)[0], expected, atol=1e-6)
    (summary,) = model.summary(monologue)
    assert {name: summary[name] for name in whole.values} == pytest.approx(whole.values, abs=1e-6)


def test_without_a_baseline_only_the_prior_applies(model, monologue):
    probabilities, _ = get_scores(model, monologue)
    weighted = probabilities * model.resolve_prior().probabilities
    segments = model.predict(monologue, timeline=True, baseline="None")
    np.testing.assert_allclose(stack_rows(segments), weighted / weighted.sum(1, keepdims=True), atol=1e-6)
    positions = np.array(list(model.stored.class_positions.values()))
    np.testing.assert_allclose(stack_rows(segments, "values"), probabilities @ positions, atol=1e-6)


def test_a_file_does_not_depend_on_the_other_files(model, clips, monologue, speech):
    other = np.concatenate(clips["female1"]), RATE
    assert model.predict([other, monologue, speech])[1:] == model.predict(monologue) + model.predict(speech)


@pytest.mark.parametrize("separation", ["turns", "all channels", "detected channels"])
def test_each_speaker_or_channel_has_its_own_baseline(model, call, separation):
    channels, turns = call
    inputs = channels.sum(1) if separation == "turns" else channels, RATE
    options = {"turns": {"turns": turns}, "all channels": {"channel": "all"}}.get(separation, {})
    rows, (probabilities, seconds) = (
        model.predict(inputs, timeline=True, **options),
        get_scores(model, inputs, **options),
    )
    assert [row.baseline for row in rows] == ["recording"] * 12
    for own in (slice(0, None, 2), slice(1, None, 2)):
        scores = probabilities[own], seconds[own]
        baseline = estimate_baseline(model.stored.baseline_parameters, model.resolve_prior().probabilities, *scores)
        np.testing.assert_allclose(stack_rows(rows[own]), baseline.predict_proba(*scores), atol=1e-6)


def test_a_stream_uses_only_the_past(model, monologue):
    def stream_samples(**options):
        session = model.listen(RATE, **options)
        return session.feed(monologue[0]) + session.close()

    rows, uncorrected = stream_samples(), stream_samples(prior="equal")
    probabilities, seconds = stack_rows(uncorrected), np.array([row.seconds for row in uncorrected])
    assert (rows[0].baseline, rows[-2].baseline) == ("none", "stream")
    assert rows[:3] == stream_samples(baseline="none")[:3]
    past = probabilities[:-1], seconds[:-1]
    baseline = estimate_baseline(model.stored.baseline_parameters, model.resolve_prior().probabilities, *past)
    np.testing.assert_allclose(stack_rows(rows)[-2], baseline.predict_proba(*past)[-1], atol=1e-6)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_saved_model_keeps_its_prediction_of_a_slow_sentence(version):
    """Pauses split it into segments. As ever, they are pooled, and the prior is applied to their mean."""
    model = emovote.load(FIXTURES / f"model-format-{version}.emovote", jobs=1)
    sentence = load_audio(FIXTURES / "synthetic-speech.flac")
    words = [sentence[start : start + RATE // 2] for start in (0, RATE // 4, RATE // 2, 0, RATE // 4)]
    slow = np.concatenate([np.pad(word, RATE // 2) for word in words]), RATE
    probabilities, seconds = get_scores(model, slow)
    assert len(seconds) >= 4
    weighted = np.average(probabilities, 0, seconds) * model.resolve_prior("neutral=0.7").probabilities
    np.testing.assert_allclose(stack_rows(model.predict(slow, prior="neutral=0.7"))[0], weighted / weighted.sum(), 1e-3)


def test_class_spelling_does_not_matter(model, monologue):
    spellings = model.classes, ["ANG", "happy", "Neutral", "sad"], ["angry", "HAP", "NEU", "SAD"]
    expected, *others = (rename_classes(model, names).predict(monologue, prior="neutral=0.6") for names in spellings)
    assert expected[0].baseline == "recording"
    for actual in others:
        np.testing.assert_array_equal(stack_rows(actual), stack_rows(expected))


def test_excluded_classes_get_no_probability(model, monologue):
    segments = model.predict(monologue, timeline=True, classes="neutral,sadness")
    assert {(row.baseline, *row.probabilities) for row in segments} == {("recording", "neutral", "sadness")}
    assert stack_rows(segments).sum(1) == pytest.approx(1)
    assert model.predict(monologue, classes="anger,sadness")[0].baseline == "none"


@pytest.mark.parametrize("prior", [None, "equal"])
def test_a_reference_corrects_a_single_clip_in_every_form(model, neutral_rows, speech, tmp_path, prior):
    files = [row["file"] for row in neutral_rows if row["speaker"] == "male1"]
    parameters, probabilities = model.stored.baseline_parameters, model.resolve_prior(prior).probabilities
    baseline = estimate_reference_baseline(parameters, probabilities, *get_scores(model, files))
    expected = baseline.predict_proba(*get_scores(model, speech))
    (tmp_path / "neutral").mkdir()
    for file in files:
        shutil.copy(file, tmp_path / "neutral")
    frame = pandas.DataFrame({"file": files, "speaker": "male1"})
    for source in (files, tmp_path / "neutral", str(write_table(tmp_path / "t.csv", frame.to_dict("records"))), frame):
        predictions = model.predict(speech, baseline=source, prior=prior)
        assert predictions[0].baseline == "reference"
        np.testing.assert_allclose(stack_rows(predictions), expected, atol=1e-6)
    session = model.listen(RATE, baseline=files, prior=prior)
    np.testing.assert_allclose(stack_rows(session.feed(load_audio(speech)) + session.close()), expected, atol=0.01)


def test_a_table_is_matched_to_turns_and_a_missing_speaker_is_named(model, call, neutral_rows, tmp_path, caplog):
    mono, turns = (call[0].sum(1), RATE), call[1]
    table = write_table(tmp_path / "t.csv", [row | {"speaker": row["speaker"].upper()} for row in neutral_rows])
    actual = model.predict(mono, turns=turns, baseline=table)
    assert not caplog.text
    for index, row in enumerate(actual):
        files = [entry["file"] for entry in neutral_rows if entry["speaker"] == row.speaker]
        assert row == model.predict(mono, turns=turns, baseline=files)[index]
    assert "without a speaker, which is used for all of: female1, male1" in caplog.text
    only_male = write_table(tmp_path / "male.csv", [row for row in neutral_rows if row["speaker"] == "male1"])
    assert [row.baseline for row in model.predict(mono, turns=turns, baseline=only_male)] == ["recording", "reference"]
    assert "has no speech of female1" in caplog.text


def test_a_two_channel_reference_is_matched_by_channel(model, call):
    stereo = call[0], RATE
    actual = model.predict(stereo, channel="all", baseline=stereo)
    (expected,) = model.predict(stereo, channel=2, baseline=(call[0][:, 1].copy(), RATE))
    assert actual[1].probabilities == pytest.approx(expected.probabilities, abs=2e-3)


def test_an_unusable_reference_is_an_error(model, table, speech, neutral_rows, ratings_model_file, tmp_path):
    two_speakers = write_table(tmp_path / "two.csv", neutral_rows)
    stranger = write_table(tmp_path / "stranger.csv", [{"file": speech, "speaker": "Zoe"}])
    for tested_model, inputs, baseline, message in (
        (model, speech, "atuo", "atuo: no such file or directory. `baseline` takes"),
        (model, speech, "", "empty string"),
        (model, speech, False, "got False"),
        (model, speech, write_wav(tmp_path / "silence.wav", np.zeros(RATE)), "silence.wav cannot be part.*silent"),
        (model, speech, table, "must be neutral speech.*'anger'"),
        (model, speech, two_speakers, "has 2 speakers, but the inputs name none"),
        (model, stranger, two_speakers, "none of the inputs' speakers.*Zoe"),
        (rename_classes(model, list("abcd")), speech, speech, "needs a model with a neutral class"),
        (emovote.load(ratings_model_file), speech, speech, "`baseline` is for classes"),
    ):
        with pytest.raises(EmovoteError, match=message):
            tested_model.predict(inputs, baseline=baseline)


def test_the_descriptions_name_what_was_used(model, monologue, speech):
    def describe_baseline(inputs, **options):
        formatter = model.make_columns([], PredictionOptions(**options)).formatter
        return formatter.describe_baseline(model.predict(inputs, **options))

    assert describe_baseline(monologue) == "estimated from the recording"
    assert describe_baseline(speech) == "none (too little speech)"
    assert describe_baseline(monologue, prior="equal") == describe_baseline(monologue, baseline="none") == "none"
    assert describe_baseline(speech, baseline=speech) == f"neutral speech in {speech.name}"


def test_the_command_appends_arousal_and_valence(model, monologue, speech, tmp_path):
    path = write_wav(tmp_path / "talk.wav", monologue[0])
    options = ["--model", MODEL_FILE, "--baseline", speech, "--channel", 1, "--jobs", 1, "--out", tmp_path / "rows.csv"]
    assert run_command("predict", path, tmp_path / "missing.wav", *options).returncode == 1
    row, rejected = read_csv(tmp_path / "rows.csv")
    assert list(row)[-5:] == ["error", "lost_seconds", "channel", "arousal", "valence"]
    assert float(row["valence"]) == pytest.approx(model.predict(path, baseline=speech)[0].values["valence"])
    assert rejected["arousal"] == ""


def test_no_output_replaces_a_baseline_file(model, table, speech, tmp_path):
    audio_file = shutil.copy(speech, tmp_path / "neutral.txt")
    baseline = write_table(tmp_path / "report.csv", [{"file": audio_file}])
    for outputs in ({"out": baseline}, {"summary": baseline}, {"audacity": audio_file}):
        with pytest.raises(EmovoteError, match="also an input"):
            emovote.predict(speech, model=model, baseline=baseline, overwrite=True, **outputs)
    directory = write_wav(tmp_path / "neutral" / "a.wav", load_audio(speech)).parent
    with pytest.raises(EmovoteError, match="also an input"):
        emovote.evaluate(table, directory, model=model, baseline=directory, overwrite=True, jobs=1)


def test_resume_needs_the_same_baseline(model, neutral_rows, speech, tmp_path):
    baseline = shutil.copy(speech, tmp_path / "neutral.wav")
    inputs, out = [row["file"] for row in neutral_rows], tmp_path / "rows.csv"

    def interrupt_at_third_row(prediction):
        if prediction.file == inputs[2]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        emovote.predict(inputs, out, model=model, baseline=baseline, on_result=interrupt_at_third_row)
    modified_ns = baseline.stat().st_mtime_ns
    os.utime(baseline, ns=(0, 0))
    for other in ("auto", speech, baseline):
        with pytest.raises(EmovoteError, match=r"baseline was neutral\.wav"):
            emovote.predict(inputs, out, model=model, baseline=other, resume=True)
    os.utime(baseline, ns=(0, modified_ns))
    expected = model.predict(inputs, baseline=baseline)
    assert emovote.predict(inputs, out, model=model, baseline=baseline, resume=True) == expected


def test_a_score_excludes_the_baselines_audio_and_equals_predict(model, rows, neutral_rows, tmp_path):
    planted = write_wav(tmp_path / "copy.wav", resample_to(load_audio(neutral_rows[0]["file"]), 44_100) / 3, 44_100)
    test_rows = [{key: row[key] for key in ("file", "speaker", "emotion")} for row in rows]
    test_rows = [row for row in test_rows if row["speaker"] in ("female1", "male1")]
    test_rows.append(neutral_rows[0] | {"file": str(planted), "emotion": "neutral"})
    corpus = write_table(tmp_path / "corpus.csv", test_rows)
    baseline = write_table(tmp_path / "neutral.csv", neutral_rows)
    emovote.evaluate(corpus, tmp_path / "run", model=model, baseline=baseline, jobs=1)
    run, excluded = emovote.load_run(tmp_path / "run"), {str(planted), *(row["file"] for row in neutral_rows)}
    assert {issue.file for issue in run.left_out} == excluded
    assert {utterance.file for utterance in run.utterances} == {row["file"] for row in test_rows} - excluded
    assert "speaker baseline (neutral speech in neutral.csv)" in run.split["words"]
    expected = stack_rows(model.predict(run.test_utterances, baseline=baseline))
    np.testing.assert_allclose(run.probabilities(run.fusions[0]), expected, atol=1e-4)


def test_a_score_excludes_time_ranges_that_overlap_the_baseline(model, call, tmp_path):
    path = write_wav(tmp_path / "call.wav", call[0].sum(1))
    labels = [name.partition("_")[0] for name in CLIP_NAMES for _ in range(2)]
    ranges = [{"file": path, "start": start, "end": end} for start, end, _ in call[1]]
    corpus = write_table(tmp_path / "t.csv", [row | {"emotion": labels[index]} for index, row in enumerate(ranges)])
    baseline = write_table(tmp_path / "neutral.csv", [ranges[0] | {"end": ranges[2]["start"] + 1}])
    run = emovote.evaluate(corpus, model=model, baseline=baseline, jobs=1)
    assert [utterance.start for utterance in run.utterances] == pytest.approx([row["start"] for row in ranges[3:]])
    with pytest.raises(EmovoteError, match="none is left to score"):
        emovote.evaluate(corpus, model=model, baseline=path, jobs=1)
    with pytest.raises(EmovoteError, match="`baseline` is for a saved model"):
        emovote.evaluate(corpus, baseline=pandas.DataFrame(ranges), jobs=1)


def test_a_score_of_long_recordings_says_that_it_estimated_a_baseline(model, monologue, speech, tmp_path):
    files = {"neutral": write_wav(tmp_path / "long.wav", monologue[0]), "anger": speech}
    corpus = write_table(tmp_path / "t.csv", [{"file": file, "emotion": label} for label, file in files.items()])
    for baseline in ("auto", "none"):
        run = emovote.evaluate(corpus, model=model, baseline=baseline, jobs=1)
        expected = stack_rows(model.predict(run.test_utterances, baseline=baseline))
        np.testing.assert_allclose(run.probabilities(run.fusions[0]), expected, atol=1e-4)
        assert ("estimated from the recording" in run.split["words"]) == (baseline == "auto")


def test_the_server_gives_values_and_takes_no_path(model, monologue, speech, tmp_path):
    path = write_wav(tmp_path / "talk.wav", monologue[0])
    with run_server(model) as server, httpx.Client(base_url=server.page_url, trust_env=False) as client:
        for baseline in ("auto", "none"):
            (row,) = client.post("/v1/predict", params={"baseline": baseline}, content=path.read_bytes()).json()
            assert row["arousal"] == pytest.approx(model.predict(path, baseline=baseline)[0].values["arousal"])
        response = client.post("/v1/predict", params={"baseline": str(speech)}, content=path.read_bytes())
        assert (response.status_code, response.json()["detail"]) == (422, "baseline: Input should be 'auto' or 'none'.")
        url = f"ws{server.page_url.removeprefix('http').rstrip('/')}/v1/stream?sampling_rate={RATE}&baseline="
        with connect(url + str(speech), proxy=None) as websocket:
            assert "'auto' or 'none'" in json.loads(websocket.recv())["detail"]
        with connect(url + "none", proxy=None) as websocket:
            websocket.send(np.int16(load_audio(speech) * 32767).tobytes())
            websocket.send("end")
            _, answer, _ = map(json.loads, websocket)
        assert answer["row"]["valence"] == pytest.approx(model.predict(speech)[0].values["valence"], abs=0.02)
