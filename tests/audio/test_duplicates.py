import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import RATE, encode_audio, resample_to, synthesize_tone

from emovote.audio import load_audio
from emovote.audio.copies import SIGNATURE_SIZE, find_copies, find_known, signature
from emovote.audio.dsp.silence import trim_silence

DEGRADATIONS = {
    "quieter": lambda samples, path: np.rint(samples * 3000).astype(np.float32) / 32768,
    "inverted": lambda samples, path: -samples,
    "8 kHz": lambda samples, path: load_audio((resample_to(samples, 8000), 8000)),
    "44.1 kHz": lambda samples, path: load_audio((resample_to(samples, 44100), 44100)),
    "trimmed": lambda samples, path: trim_silence(samples)[77:],
    "padded": lambda samples, path: np.pad(samples, (12345, 5 * RATE)),
    "aac": lambda samples, path: load_audio(encode_audio(path, samples, "adts", "aac")),
    "mp3": lambda samples, path: load_audio(encode_audio(path, samples, "mp3", "mp3")),
    "opus": lambda samples, path: load_audio(encode_audio(path, samples, "ogg", "libopus")),
}


@pytest.fixture(scope="module")
def clips(table):
    return [load_audio(path) for path in sorted(table.parent.glob("*.wav"))]


def generate_fingerprints(count):
    return np.random.default_rng(0).integers(0, 16, (count, SIGNATURE_SIZE), np.uint8)


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_degraded_duplicate_matches_only_its_original(clips, tmp_path, degradation):
    degraded = [DEGRADATIONS[degradation](samples, tmp_path / "copy") for samples in clips[::9]]
    original_indices = find_copies([signature(samples) for samples in [*clips, *degraded]])
    assert original_indices.tolist() == [*range(len(clips)), *range(0, len(clips), 9)]


def test_duplicates_are_found_in_a_reference_set(clips):
    known = np.array([signature(samples) for samples in clips[:20]])
    queries = [signature(0.5 * clips[index][40:]) for index in (7, 30, 30, 0)]
    assert find_known(queries, known).tolist() == [7, -1, -1, 0]
    assert find_known(queries, []).tolist() == [-1] * 4
    assert find_known([], known).tolist() == find_copies([]).tolist() == []


def test_tones_impulses_and_silence_match_only_exact_duplicates():
    signals = [
        synthesize_tone(frequency_hz, seconds)
        for frequency_hz in (220, 300, 440, 1020)
        for seconds in (0.1, 0.5, 1, 1.3)
    ]
    signals += [np.eye(1, RATE, position, np.float32)[0] for position in (0, 50)] + [np.zeros(RATE, np.float32)]
    original_indices = find_copies([signature(samples) for samples in [*signals, *signals]])
    assert original_indices.tolist() == [*range(len(signals))] * 2


def test_fingerprint_size_is_independent_of_duration():
    long_signal = np.random.default_rng(0).standard_normal(600 * RATE, np.float32)
    assert signature(long_signal).nbytes == SIGNATURE_SIZE
    assert find_copies(
        [signature(long_signal), signature(long_signal[::-1] * long_signal), signature(long_signal[999:])]
    ).tolist() == [0, 1, 0]


@given(st.lists(st.integers(0, 9), max_size=60))
def test_each_duplicate_maps_to_its_first_occurrence(recordings):
    fingerprints = generate_fingerprints(10)[recordings]
    is_corrupt = np.random.default_rng(1).random(fingerprints.shape) < 0.2
    assert find_copies(np.where(is_corrupt, 0, fingerprints)).tolist() == list(map(recordings.index, recordings))


def test_large_corpus_with_many_duplicates_of_one_recording():
    fingerprints = generate_fingerprints(20_000)
    fingerprints[5::2] = fingerprints[3]
    expected = np.arange(len(fingerprints))
    expected[5::2] = 3
    assert np.array_equal(find_copies(fingerprints), expected)


def test_real_takes_of_one_sentence_are_distinct_and_the_known_duplicate_is_found(shared):
    paths = sorted(shared.glob("ravdess/Actor_0[78]/*.flac"))
    original_indices = find_copies([signature(load_audio(path)) for path in paths])
    pairs = [
        (paths[original].stem, paths[index].stem)
        for index, original in enumerate(original_indices)
        if original != index
    ]
    assert pairs == [("03-01-03-01-02-01-07", "03-01-03-01-02-02-07")]
