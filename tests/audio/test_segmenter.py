"""Segmentation, on synthetic sentences with known times."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RATE, synthesize_chord, synthesize_tone

from emovote.audio import load_audio
from emovote.audio.clip import Clip
from emovote.audio.copies import signature
from emovote.audio.dsp.silence import trim_silence
from emovote.audio.segmentation.reader import SegmentReader, load_speech
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.features import Prosody


def segment_samples(samples, split_indices=(), **options):
    segmenter = Segmentation(**options).create_segmenter()
    blocks = np.split(np.asarray(samples, np.float32), sorted(split_indices))
    return [segment for block in blocks for segment in segmenter.feed(block)] + segmenter.close()


def find_segment_times(samples, split_indices=(), **options):
    return [(segment.start, segment.end) for segment in segment_samples(samples, split_indices, **options)]


@pytest.fixture(scope="module")
def sentence(speech):
    return trim_silence(load_audio(speech))


def generate_clicks():
    samples = np.zeros(3 * RATE)
    samples[2000::5000] = 0.9
    return samples


OTHER_SOUNDS = {
    "chords": synthesize_chord(4),
    "a hum": synthesize_tone(120, 3),
    "a beep": synthesize_tone(1000, 0.5),
    "clicks": generate_clicks(),
    "hiss": np.random.default_rng(0).normal(0, 0.05, 3 * RATE),
    "silence": np.zeros(40 * RATE),
}


@pytest.mark.parametrize("sound", OTHER_SOUNDS)
def test_non_speech_around_and_between_sentences_is_in_no_segment(sentence, sound):
    other = OTHER_SOUNDS[sound]
    edges = np.cumsum([len(other), len(sentence), len(other), len(sentence)]) / RATE
    actual = find_segment_times(np.concatenate([other, sentence, other, sentence, other]))
    np.testing.assert_allclose(actual, edges.reshape(2, 2), atol=0.2)
    assert find_segment_times(other) == []


@pytest.mark.parametrize("seconds", [0, 5, 27, 29, 31, 200])
def test_a_sentence_is_the_same_segment_in_a_recording_of_any_length(sentence, seconds):
    padded = np.pad(sentence, RATE)
    (expected,), (actual,) = segment_samples(padded), segment_samples(np.pad(padded, (0, seconds * RATE)))
    assert actual.start == expected.start
    assert np.array_equal(actual.samples, expected.samples)


@settings(max_examples=15)
@given(split_indices=st.lists(st.integers(0, 12 * RATE), max_size=30), pause=st.sampled_from([0.05, 0.4, 2]))
def test_segments_do_not_depend_on_block_size(sentence, split_indices, pause):
    samples = np.concatenate(
        [sentence, synthesize_chord(1), sentence, np.zeros(RATE // 2), sentence, sentence, sentence]
    )
    times = find_segment_times(samples, pause=pause, longest=4)
    assert find_segment_times(samples, split_indices, pause=pause, longest=4) == times
    assert np.all(np.diff(np.ravel(times)) > -1e-9)
    assert 0 < np.diff(times).max() <= 4


def test_pause_determines_which_gaps_split_segments(sentence):
    samples = np.concatenate([sentence, np.zeros(RATE // 2), sentence, np.zeros(2 * RATE), sentence])
    assert [len(find_segment_times(samples, pause=pause)) for pause in (0.4, 1, 3)] == [3, 2, 1]


def test_segments_do_not_depend_on_level(sentence):
    samples = np.pad(sentence, RATE) + np.random.default_rng(0).normal(0, 1e-3, len(sentence) + 2 * RATE)
    np.testing.assert_allclose(find_segment_times(samples / 30), find_segment_times(samples), atol=0.04)


def test_every_sound_is_kept_without_voice_activity_detection():
    sounds = np.concatenate([synthesize_tone(440, 1), np.zeros(2 * RATE), synthesize_tone(440, 1)])
    np.testing.assert_allclose(find_segment_times(sounds, speech_only=False), [(0, 1.2), (2.8, 4)], atol=0.05)


def test_band_removes_higher_frequencies():
    (segment,) = SegmentReader(
        Clip((synthesize_tone(1000) + synthesize_tone(6000), RATE)), Segmentation(speech_only=False, band=3400)
    )
    spectrum = np.abs(np.fft.rfft(segment.samples[:RATE]))
    assert spectrum[6000] < spectrum[1000] / 1000
    assert segment.info.is_narrowband


def test_a_streamed_signature_is_that_of_the_whole_recording(sentence):
    samples = np.concatenate([np.pad(sentence, 777 * index) for index in range(12)])
    reader = SegmentReader(Clip((samples, RATE)), Segmentation())
    list(reader)
    assert reader.info.signature == signature(samples).tobytes()


def test_an_extractor_measures_the_speech_or_else_the_whole_sound(sentence):
    assert len(load_speech((np.r_[synthesize_chord(4), sentence], RATE))) == pytest.approx(
        len(sentence), abs=0.2 * RATE
    )
    frequencies_hz = np.linspace(200, 800, 2 * RATE)
    glide = sum(
        np.sin(2 * np.pi * harmonic * frequencies_hz.cumsum() / RATE) / (10 * harmonic) for harmonic in range(1, 8)
    )
    (row,) = Prosody().transform([(glide, RATE)])
    assert row[list(Prosody().get_feature_names_out()).index("pitch_maximum")] == pytest.approx(800, rel=0.03)
