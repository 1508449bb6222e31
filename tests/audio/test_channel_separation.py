"""Two parties on two channels, in synthetic speech: they are segmented separately, and other stereo is mixed."""

import io

import numpy as np
import pytest
from scipy.signal import fftconvolve
from support import RATE, read_csv, resample_to, synthesize_chord, write_wav

import emovote
from emovote.audio import Clip, load_audio
from emovote.audio.io.pipes import Pipe
from emovote.audio.segmentation.channel_separation import has_separate_channels
from emovote.audio.segmentation.reader import SegmentReader
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.corpus.records import Utterance
from emovote.inference.options import PredictionOptions
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.resources import open_resources
from emovote.pipeline.variants import TrainingVariants

CLIP_NAMES = ("female1_neutral_0", "male1_anger_0", "female1_neutral_1", "male1_anger_2")
EXPECTED_ROWS = [(1, "neutral"), (2, "anger")] * 2


def build_call(table, gap_seconds=0.1):
    """Return the shape (sample_count, 2), with the parties in alternation."""
    blocks = []
    for index, name in enumerate(CLIP_NAMES):
        samples = np.pad(load_audio(table.parent / f"{name}.wav") / 2, (0, round(gap_seconds * RATE)))
        blocks.append(np.outer(samples, np.eye(2, dtype=np.float32)[index % 2]))
    return np.concatenate(blocks)


def delay_samples(samples, seconds):
    return np.concatenate([np.zeros_like(samples[: round(seconds * RATE)]), samples])[: len(samples)]


def add_reverberation(samples, seed):
    response = np.random.default_rng(seed).standard_normal(RATE // 2) * np.logspace(0, -3, RATE // 2)
    return fftconvolve(samples, response / np.linalg.norm(response))[: len(samples)]


def stream_in_chunks(model, samples, chunk_count):
    session = model.listen(RATE)
    return [row for chunk in np.array_split(samples, chunk_count) for row in session.feed(chunk)] + session.close()


def get_channels_and_labels(rows):
    return [(row.channel, row.label) for row in rows]


@pytest.fixture(scope="module")
def call(table):
    return build_call(table)


@pytest.fixture(scope="module")
def model(table):
    return emovote.train(table, config="quick", split="none", jobs=1)


def test_timeline_has_each_party_and_file_has_one_row(model, call, tmp_path):
    path = write_wav(tmp_path / "call.wav", resample_to(call, 44_100), 44_100)
    mono_path = write_wav(tmp_path / "mono.wav", call.sum(1))
    dual_mono_path = write_wav(tmp_path / "dual.wav", np.c_[call.sum(1), call.sum(1)])
    tables = {}
    for name, inputs in {"call": [mono_path, path], "mono": mono_path, "dual": dual_mono_path}.items():
        emovote.predict(inputs, tmp_path / f"{name}.csv", model=model, timeline=True)
        tables[name] = read_csv(tmp_path / f"{name}.csv")
    assert [(int(row["channel"]), row["label"]) for row in tables["call"][-4:]] == EXPECTED_ROWS
    assert list(tables["call"][0]) == [*tables["mono"][0], "channel"]
    assert [row | {"file": ""} for row in tables["dual"]] == [row | {"file": ""} for row in tables["mono"]]
    emovote.predict(path, tmp_path / "whole.csv", model=model)
    (row,) = read_csv(tmp_path / "whole.csv")
    assert list(row) == list(tables["mono"][0])
    assert [row["channel"] for row in model.summary(path)] == [1, 2]


LEAKS = {
    "none": lambda other: 0 * other,
    "crosstalk": lambda other: 0.2 * other,
    "echo": lambda other: 0.1 * delay_samples(other, 0.2),
    "reverberant": lambda other: 0.08 * np.c_[add_reverberation(other[:, 0], 0), add_reverberation(other[:, 1], 1)],
}


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize("gap_seconds", [0.1, 0.9])
def test_array_and_live_audio_separate_parties_despite_leaks(model, table, leak, gap_seconds):
    clean = build_call(table, gap_seconds)
    expected_times = [row.times for row in model.predict((clean, RATE), timeline=True)]
    samples = np.float32(clean + LEAKS[leak](clean[:, ::-1]))
    for rows in (model.predict((samples, RATE), timeline=True), stream_in_chunks(model, samples, 37)):
        assert [row.channel for row in rows] == [1, 2, 1, 2]
        np.testing.assert_allclose([row.times for row in rows], expected_times, atol=0.45)


def test_live_rows_do_not_depend_on_chunk_size(model, call):
    samples = call + 0.1 * call[:, ::-1]
    assert stream_in_chunks(model, samples, 1) == stream_in_chunks(model, samples, 301)


def test_second_party_may_start_late(model, call, tmp_path):
    monologue = np.tile(np.pad(call[: np.flatnonzero(call[:, 1])[0]], ((0, RATE), (0, 0))), (12, 1))
    path = write_wav(tmp_path / "call.wav", np.concatenate([monologue, call]))
    rows = model.predict(path, timeline=True)
    assert get_channels_and_labels(rows) == [(1, "neutral")] * 12 + EXPECTED_ROWS
    piped = [Utterance("stdin", "stdin", audio=Pipe(io.BytesIO(path.read_bytes())))]
    assert "channel" in model.make_columns(piped, PredictionOptions(timeline=True)).metadata_columns
    piped_rows = model.predict(piped, timeline=True)
    assert get_channels_and_labels(piped_rows) == get_channels_and_labels(rows)
    np.testing.assert_allclose([row.times for row in piped_rows], [row.times for row in rows], atol=0.07)


def test_parties_that_always_overlap_are_separated(table):
    first, second = (load_audio(table.parent / f"{name}.wav")[: round(1.3 * RATE)] for name in CLIP_NAMES[:2])
    assert has_separate_channels(Clip((np.c_[first / first.std(), second / second.std()] / 20, RATE)))


STEREO_LAYOUTS = {
    "dual mono": lambda mono: (mono, mono),
    "opposite phase": lambda mono: (mono, -mono),
    "short delay": lambda mono: (mono, 0.8 * delay_samples(mono, 0.02)),
    "long delay": lambda mono: (mono, 0.8 * delay_samples(mono, 0.2)),
    "spaced microphones": lambda mono: (
        mono + add_reverberation(mono, 0),
        delay_samples(mono, 0.003) + add_reverberation(mono, 1),
    ),
    "distant microphone": lambda mono: (mono, 0.2 * add_reverberation(mono, 0)),
    "dead channel": lambda mono: (0 * mono, mono),
    "channel of noise": lambda mono: (mono, np.random.default_rng(0).normal(0, 0.003, len(mono))),
    "channel of music": lambda mono: (mono, np.resize(synthesize_chord(1), len(mono)) / 10),
}


@pytest.mark.parametrize("layout", STEREO_LAYOUTS)
def test_other_stereo_is_segmented_as_its_downmix(model, table, layout):
    samples = np.float32(np.stack(STEREO_LAYOUTS[layout](build_call(table, 0.9).sum(1)), 1))
    infos = [segment.info for segment in SegmentReader(Clip((samples, RATE)), Segmentation())]
    assert infos == [
        segment.info for segment in SegmentReader(Clip((load_audio((samples, RATE)), RATE)), Segmentation())
    ]
    live_times = [row.times for row in stream_in_chunks(model, samples, 20)]
    np.testing.assert_allclose(live_times, [(info.start, info.end) for info in infos], atol=0.3)


def test_dual_mono_pipe_has_no_channel_column(model, call, tmp_path):
    path = write_wav(tmp_path / "dual.wav", np.c_[call.sum(1), call.sum(1)])
    piped = [Utterance("stdin", "stdin", audio=Pipe(io.BytesIO(path.read_bytes())))]
    assert model.make_columns(piped, PredictionOptions(timeline=True)).metadata_columns == []
    assert [row.label for row in model.predict(piped, timeline=True)] == [
        row.label for row in model.predict(path, timeline=True)
    ]


def test_training_segments_keep_their_channels_in_the_cache(call, tmp_path):
    path = str(write_wav(tmp_path / "call.wav", call))
    with open_resources(1, "cpu") as resources:
        extraction = Extraction.from_steps(Segmentation(), TrainingVariants(), [], resources, cached=True)
        for _ in range(2):
            dataset = Dataset.extract([Utterance(path, path)], extraction)
            assert [speech.info.channel for speech in dataset.segments] == [1, 2, 1, 2]


def test_real_calls_get_the_segments_of_each_channel(shared):
    path = min((shared / "harper" / "calls").glob("*.opus"))
    infos = [segment.info for segment in SegmentReader(Clip(path), Segmentation())]
    for channel in (1, 2):
        expected = [segment.start for segment in SegmentReader(Clip(path, channel=channel), Segmentation())]
        assert [info.start for info in infos if info.channel == channel] == pytest.approx(expected, abs=0.2)
    assert [info.start for info in infos] == sorted(info.start for info in infos)


def test_turns_without_channels_are_read_from_their_partys_channel(model, table):
    neutral, angry = (load_audio(table.parent / f"{name}.wav") / 2 for name in CLIP_NAMES[:2])
    samples = np.zeros((4 * RATE, 2), np.float32)
    samples[: len(neutral), 0], samples[RATE // 2 :][: len(angry), 1] = neutral, angry
    turns = [(0, len(neutral) / RATE, "Ann"), (0.5, 0.5 + len(angry) / RATE, "Bob")]
    samples = np.concatenate([samples, build_call(table)])
    rows = model.predict((samples, RATE), turns=turns, timeline=True)
    assert [(row.speaker, row.label, row.mixed) for row in rows] == [("Ann", "neutral", False), ("Bob", "anger", False)]
    (expected,) = model.predict((samples, RATE), turns=turns[:1], channel=1, timeline=True)
    assert rows[0].probabilities == pytest.approx(expected.probabilities, abs=1e-5)


def test_turns_that_are_too_short_are_named_as_the_cause(model, call):
    samples = np.pad(call.sum(1), RATE)
    turns = [(0.17 * index, 0.17 * (index + 1), "AB"[index % 2]) for index in range(4)]
    (row,) = model.predict((samples, RATE), turns=turns)
    assert "the longest speaker turn lasts 0.17 s" in row.error
    rows = model.predict((samples, RATE), turns=[(1.0, 2.0, "A"), (2.0, 2.11, "B"), (2.11, 4.0, "A")])
    assert rows[0].is_predicted
    assert "the longest speaker turn lasts 0.11 s" in rows[1].error
