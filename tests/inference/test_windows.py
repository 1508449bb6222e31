"""Fixed windows, against a timeline that is sampled every millisecond. All speech is synthetic."""

import io
import tracemalloc

import numpy as np
import pytest
from support import RATE, read_csv, write_wav

import emovote
from emovote import EmovoteError
from emovote.audio import load_audio
from emovote.audio.io.pipes import Pipe
from emovote.corpus.records import Utterance
from emovote.inference.formatting import make_formatter
from emovote.inference.options import PredictionOptions
from emovote.inference.prediction import Prediction
from emovote.inference.windows import WindowResampler, compute_moving_average
from emovote.pipeline.variants import TELEPHONE_BAND

DURATION_SECONDS = 21.5


@pytest.fixture(scope="module")
def model(model_file, ratings_model_file):
    return emovote.load(model_file, jobs=1).with_head("dimensions", emovote.load(ratings_model_file, jobs=1))


@pytest.fixture(scope="module")
def samples(table):
    """Three sentences, with silence from about 7 s to 16 s and from about 19 s."""
    samples = np.zeros(int(DURATION_SECONDS * RATE), np.float32)
    for start, name in ((1, "anger_0"), (4, "neutral_0"), (16, "sadness_0")):
        sentence = load_audio(table.parent / f"male1_{name}.wav")
        samples[start * RATE :][: len(sentence)] = sentence
    return samples


@pytest.fixture(scope="module")
def recording(samples, tmp_path_factory):
    path = tmp_path_factory.mktemp("windows") / "talk.wav"
    write_wav(path, samples)
    return path


def create_resampler(model, window_seconds):
    return WindowResampler(Utterance("a", "a"), window_seconds, [make_formatter(model.stored, PredictionOptions())])


def create_segment(model, start, end, label, **fields):
    return Prediction("a", start, end, label, {name: float(name == label) for name in model.classes}, **fields)


def assert_windows_resample_segments(windows, segments):
    for window in windows:
        times = np.arange(round(1000 * window.start), round(1000 * window.end)) / 1000 + 0.0005
        voice = window.channel, window.speaker
        track = [row for row in segments if (row.channel, row.speaker) == voice]
        sampled = [row.probabilities | row.values for time in times for row in track if row.start < time < row.end]
        expected = {name: np.mean([row[name] for row in sampled]) for name in sampled[0]} if sampled else {}
        assert window.probabilities | window.values == pytest.approx(expected, abs=1e-6)
        assert window.label == max(window.probabilities, key=window.probabilities.get, default=None)
        assert (window.is_predicted, window.error) == (bool(sampled), None)


@pytest.mark.parametrize("window_seconds", [0.7, 5, 60])
def test_windows_cover_the_recording_and_average_its_segments(model, recording, window_seconds):
    windows = model.predict(recording, window=window_seconds)
    starts = np.arange(0, DURATION_SECONDS, window_seconds)
    assert [row.start for row in windows] == pytest.approx(starts)
    assert [row.end for row in windows] == pytest.approx([*starts[1:], DURATION_SECONDS])
    assert_windows_resample_segments(windows, model.predict(recording, timeline=True))


def test_every_speaker_has_every_window(model, recording):
    turns = [(0.5, 3.8, "A"), (3.8, 8, "B"), (9, 12, "silent"), (14, 19, "A")]
    windows = model.predict(recording, window=10, turns=turns)
    expected = [(start, speaker) for start in (0, 10, 20) for speaker in ("A", "B", "silent")]
    assert [(row.start, row.speaker) for row in windows] == expected
    assert_windows_resample_segments(windows, model.predict(recording, timeline=True, turns=turns))


def test_a_time_range_keeps_the_grid_of_its_file(model, recording):
    windows = model.predict(Utterance("part", str(recording), start=3.5, end=16.5), window=5)
    assert [row.times for row in windows] == [(3.5, 5), (5, 10), (10, 15), (15, 16.5)]


def test_a_recording_without_speech_has_one_rejection(model):
    (row,) = model.predict((np.zeros(3 * RATE, np.float32), RATE), window=1)
    assert row.error


def test_a_session_returns_windows_during_silence(model, samples):
    def listen(**options):
        session = model.listen(RATE, **options)
        rows = [(row, session.seconds) for chunk in np.split(samples, 43) for row in session.feed(chunk)]
        return rows + [(row, session.seconds) for row in session.close()]

    windows = listen(window=2)
    assert [row.start for row, _ in windows] == list(range(0, 22, 2))
    assert next(seconds for row, seconds in windows if row.end == 10) < 13
    assert_windows_resample_segments([row for row, _ in windows], [row for row, _ in listen()])


def test_a_stereo_session_has_a_complete_series_per_channel(model, samples):
    call = np.c_[samples, np.roll(samples[::-1], -2 * RATE)]

    def listen(**options):
        session = model.listen(RATE, **options)
        return [row for chunk in np.split(call, 43) for row in session.feed(chunk)] + session.close()

    windows = listen(window=2)
    for channel in (1, 2):
        assert [row.start for row in windows if row.channel == channel] == list(range(0, 22, 2))
    assert_windows_resample_segments(windows, listen())


def test_a_pipe_has_the_windows_of_its_own_timeline(model, recording):
    def predict_pipe(**options):
        pipe = Pipe(io.BufferedReader(io.BytesIO(recording.read_bytes())), "stdin")
        return model.predict(Utterance("stdin", "stdin", audio=pipe), **options)

    windows = predict_pipe(window=2)
    assert [row.start for row in windows] == list(range(0, 22, 2))
    assert_windows_resample_segments(windows, predict_pipe(timeline=True))


def test_resuming_gives_the_same_rows_and_the_summary_ignores_windows(model_file, recording, speech, tmp_path):
    def interrupt(row):
        if row.file == str(speech):
            raise KeyboardInterrupt

    def predict(name, **options):
        outputs = {"out": tmp_path / f"{name}.csv", "summary": tmp_path / f"{name}-summary.csv"}
        emovote.predict([recording, speech], model=model_file, jobs=1, **outputs, **options)
        return [read_csv(path) for path in outputs.values()]

    with pytest.raises(KeyboardInterrupt):
        predict("resumed", window=5, on_result=interrupt)
    with pytest.raises(EmovoteError, match=r"window was 5\.0"):
        predict("resumed", window=4, resume=True)
    (windows, summary), (segments, segment_summary) = predict("windows", window=5), predict("segments")
    assert predict("resumed", window=5, resume=True) == [windows, summary]
    assert summary == segment_summary
    assert list(windows[0]) == list(segments[0])
    assert [windows[2][name] for name in ("start", "end", "label", "p_anger", "error")] == ["10.0", "15.0", "", "", ""]


def test_votes_overlap_mixed_and_rejected_segments_are_weighted_by_time(model):
    resampler = create_resampler(model, 4)
    resampler.add_rows(
        [
            create_segment(model, 0, 1, "anger", votes={"svm": "anger"}, overlap=0.6),
            create_segment(model, 2, 5, "neutral", votes={"svm": "sadness"}),
            create_segment(model, 5, 8, "anger", votes={"svm": "anger"}, overlap=1, mixed=True),
            create_segment(model, 8, 9, "anger", votes={"svm": "anger"}),
            Prediction("a", 9, 12, refusal=TELEPHONE_BAND),
        ]
    )
    first, second, third = resampler.iter_remaining_windows(12)
    assert (first.votes, first.overlap) == ({"svm": "sadness"}, 0.2)
    assert (second.probabilities["neutral"], second.overlap, second.mixed) == (1, 0.75, False)
    assert third.refusal == TELEPHONE_BAND


def test_a_stream_retains_no_past_segments(model):
    resampler, sizes = create_resampler(model, 1), []
    tracemalloc.start()
    for index in range(600):
        resampler.add_rows([create_segment(model, 2 * index, 2 * index + 1.5, "anger")])
        assert list(resampler.iter_complete_windows())
        if index in (199, 599):
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000  # 400 segments take over 200 kB


def test_the_moving_average_equals_a_convolution_with_a_triangle():
    segments, values = [Prediction("a", 2, 9), Prediction("a", 11, 12), Prediction("a", 50, 58)], [1.0, -2.0, 0.5]
    weights, signal = np.zeros((2, 6000))
    for segment, value in zip(segments, values, strict=True):
        samples = slice(100 * segment.start, 100 * segment.end)
        weights[samples], signal[samples] = 1, value
    numerator, denominator = (np.convolve(series, np.bartlett(2001), "same") for series in (signal, weights))
    average = compute_moving_average(segments, values, np.array([5.0, 13, 18, 55, 30]), 20)
    indices = [500, 1300, 1800, 5500]
    assert average[:4] == pytest.approx(numerator[indices] / denominator[indices], abs=0.01)
    assert np.isnan(average[4])


@pytest.mark.parametrize("window", [0, -1, 0.01, float("nan"), float("inf"), "5", True])
def test_an_invalid_window_is_rejected(model, speech, window):
    with pytest.raises(EmovoteError, match="`window` must be a number of seconds"):
        model.predict(speech, window=window)
