"""The pitch tracks of `prosody` and `contours`. All but the last two tests use synthetic voices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import butter, sosfilt
from support import RATE

from emovote.audio.decoding import load_audio
from emovote.core.errors import EmovoteError
from emovote.features import Contours, Prosody
from emovote.features.acoustic.pitch import find_pitch_jumps
from emovote.features.acoustic.prosody import FEATURE_NAMES

# Index of the pitch contour's 98% quantile, after 26 statistics of 61 contours and 5 timing features.
PITCH_QUANTILE_INDEX = 26 * 61 + 5 + 8 * 4
CLASSIC_OPTIONS = {"analysis": "fast", "step": 0.0125, "normalize_level": True, "trim_silence": True}


def measure_default_pitch(samples, **options):
    return Prosody(**options).extract(samples)[FEATURE_NAMES.index("pitch_maximum")]


def measure_classic_pitch(samples, **options):
    return measure_default_pitch(samples, **CLASSIC_OPTIONS, **options)


def measure_contour_pitch(samples, **options):
    return 2 ** (Contours(**options).extract(samples)[PITCH_QUANTILE_INDEX] / 12)


parametrize_tracker = pytest.mark.parametrize(
    "measure_max_pitch", [measure_default_pitch, measure_classic_pitch, measure_contour_pitch]
)


def synthesize_voice(start_hz, end_hz, seconds):
    phase = 2 * np.pi * np.cumsum(np.geomspace(start_hz, end_hz, int(seconds * RATE))) / RATE
    return sum(0.1 / harmonic * np.sin(harmonic * phase) for harmonic in range(1, 9)).astype(np.float32)


def synthesize_consonant(seconds):
    noise = sosfilt(butter(2, [630, 770], "band", fs=RATE, output="sos"), np.random.default_rng(0).normal(size=RATE))
    return (0.05 * noise / noise.std())[: int(seconds * RATE)].astype(np.float32)


@parametrize_tracker
def test_resonant_consonant_is_not_tracked_as_pitch(measure_max_pitch):
    speech = np.concatenate(
        [synthesize_voice(100, 120, 0.4), synthesize_consonant(0.08), synthesize_voice(120, 100, 0.4)]
    )
    assert measure_max_pitch(speech, remove_jumps=False) > 600
    assert measure_max_pitch(speech) == pytest.approx(120, rel=0.1)


@parametrize_tracker
@pytest.mark.parametrize("seconds", [0.3, 1.5])
def test_glide_to_800_hz_is_tracked(measure_max_pitch, seconds):
    glide = np.concatenate(
        [synthesize_voice(100, 100, 1.5), synthesize_voice(100, 800, seconds), synthesize_voice(800, 800, 0.1)]
    )
    assert measure_max_pitch(glide) == pytest.approx(800, rel=0.02)


@parametrize_tracker
@pytest.mark.parametrize("seconds", [0.15, 0.5])
def test_a_scream_amid_low_speech_keeps_its_pitch(measure_max_pitch, seconds):
    speech = np.concatenate(
        [synthesize_voice(100, 120, 1), synthesize_voice(730, 730, seconds), synthesize_voice(120, 100, 1)]
    )
    assert measure_max_pitch(speech) == pytest.approx(730, rel=0.02)


@parametrize_tracker
@pytest.mark.parametrize(("frequency_hz", "options"), [(55, {"pitch_floor": 50}), (1150, {"pitch_ceiling": 1300})])
def test_floor_and_ceiling_widen_the_range(measure_max_pitch, frequency_hz, options):
    samples = synthesize_voice(frequency_hz, frequency_hz, 0.5)
    assert measure_max_pitch(samples) != pytest.approx(frequency_hz, rel=0.1)
    assert measure_max_pitch(samples, **options) == pytest.approx(frequency_hz, rel=0.03)


@parametrize_tracker
def test_pitch_floor_above_pitch_ceiling_is_rejected(measure_max_pitch):
    with pytest.raises(EmovoteError, match="pitch_ceiling is 200 Hz and pitch_floor 300 Hz"):
        measure_max_pitch(synthesize_voice(250, 250, 0.5), pitch_floor=300, pitch_ceiling=200)


@pytest.mark.parametrize("options", [{}, CLASSIC_OPTIONS])
def test_jitter_ignores_the_consonant(options):
    speech = np.concatenate(
        [synthesize_voice(110, 110, 0.4), synthesize_consonant(0.08), synthesize_voice(110, 110, 0.4)]
    )
    with_jumps, without_jumps = (
        Prosody(remove_jumps=remove_jumps, **options).extract(speech)[FEATURE_NAMES.index("jitter_local")]
        for remove_jumps in (False, True)
    )
    assert without_jumps < with_jumps / 2


def test_octave_error_is_detected_with_a_range_that_contains_the_true_pitch():
    frequency_hz = np.full(60, 100.0)
    frequency_hz[20:24], frequency_hz[40:43], frequency_hz[50:53] = 200, 50, np.nan
    jumps = find_pitch_jumps(frequency_hz, np.full(60, 0.9), step=0.01)
    assert jumps.frames.tolist() == [20, 21, 22, 23, 40, 41, 42]
    assert np.all((jumps.min_hz > 50) & (jumps.min_hz < 100) & (jumps.max_hz > 100) & (jumps.max_hz < 200))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from([50, 75, 400, 1280]),
    st.sampled_from([1.25, 3, 32]),
    st.sampled_from([0.005, 0.016]),
    st.sampled_from(["full", "reduced", "fast"]),
    st.sampled_from([0.1, 0.137, 0.3]),
)
def test_all_valid_options_work_on_minimum_length_audio(floor, ratio, step, analysis, seconds):
    options = {"pitch_floor": floor, "pitch_ceiling": min(floor * ratio, 1600), "step": step}
    for samples in (synthesize_voice(100, 800, seconds), synthesize_consonant(seconds)):
        assert Prosody(analysis=analysis, **options).extract(samples).shape == (85,)
        assert not np.isinf(Contours(**options).extract(samples)).any()


@parametrize_tracker
def test_calm_male_speech_stays_under_350_hz(shared, measure_max_pitch):
    paths = [path for path in shared.glob("emodb/wav/*") if path.stem[:2] in ("03", "10", "11", "12", "15")]
    calm = [load_audio(path) for path in paths if path.stem[5] in "NTL"]
    assert len(calm) == 99
    assert sum(measure_max_pitch(samples) > 350 for samples in calm) <= 5


@parametrize_tracker
def test_a_real_scream_keeps_its_pitch_after_a_low_voice(shared, measure_max_pitch):
    scream = load_audio(shared / "ravdess/Actor_06/03-01-06-02-02-01-06.flac")
    low_voice = load_audio(shared / "emodb/wav/03a01Nc.wav")
    praat_max_hz = measure_default_pitch(scream, analysis="reduced", remove_jumps=False)
    assert praat_max_hz > 700
    assert measure_max_pitch(np.concatenate([low_voice, scream])) == pytest.approx(praat_max_hz, rel=0.05)
