from collections import Counter

import numpy as np
import parselmouth
import pytest
import python_speech_features
from parselmouth.praat import call
from scipy.signal import lfilter
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import RATE, synthesize_tone

from emovote.classifiers import RBFClassifier
from emovote.core.errors import EmovoteError
from emovote.features import MFCC, Contours, EnergyPCA, Part, Prosody, Supervector, ZScore
from emovote.features.acoustic.prosody import FEATURE_NAMES

FORMANTS = (600, 1400, 2500, 3500, 4600)
parametrize_analysis = pytest.mark.parametrize("analysis", ["full", "reduced", "fast"])


def measure_prosody(samples, **options):
    (statistics,) = Prosody(**options).transform([(0.5 * samples / np.abs(samples).max(), RATE)])
    return dict(zip(FEATURE_NAMES, statistics, strict=True))


def synthesize_pulses(periods, amplitudes=None):
    """Synthesize damped 700 Hz pulses at exact times, not rounded to samples."""
    starts = np.cumsum(periods)
    elapsed = np.maximum(np.arange(int(starts[-1] * RATE))[:, None] / RATE - starts, 0)
    responses = np.exp(-900 * elapsed) * np.sin(2 * np.pi * 700 * elapsed)
    return responses @ (np.ones(len(starts)) if amplitudes is None else amplitudes)


def test_the_85_statistics_have_the_papers_group_counts():
    groups = Counter("formant" if name[0] == "f" else name.split("_")[0] for name in set(FEATURE_NAMES))
    assert groups == {"pitch": 21, "intensity": 19, "formant": 36, "duration": 2, "hnr": 3, "jitter": 2, "shimmer": 2}


@parametrize_analysis
@pytest.mark.parametrize("frequency_hz", [90, 220, 750])
def test_pitch_intensity_and_duration_of_a_tone(frequency_hz, analysis):
    measured = measure_prosody(synthesize_tone(frequency_hz), analysis=analysis)
    assert measured["pitch_median"] == pytest.approx(frequency_hz, rel=0.002)
    assert measured["intensity_mean"] == pytest.approx(20 * np.log10(0.5 / np.sqrt(2) / 2e-5), abs=0.2)
    assert (measured["duration_total"], measured["duration_voiced_share"]) == pytest.approx((1, 1), abs=0.01)


@pytest.mark.parametrize("step", [0.01, 0.02])
def test_pitch_slope_of_a_chirp(step):
    time = np.arange(RATE) / RATE
    measured = measure_prosody(np.sin(2 * np.pi * (150 * time + 50 * time**2)), step=step)
    assert measured["pitch_slope_median"] == pytest.approx(100, rel=0.02)
    assert measured["pitch_trend"] == pytest.approx(12 * np.log2(250 / 150), rel=0.03)


@parametrize_analysis
def test_formants_of_a_vowel_with_known_resonances(analysis):
    vowel = lfilter([1], [1, -0.97], np.arange(RATE) % 160 == 0)
    for frequency_hz in FORMANTS:
        radius = np.exp(-np.pi * 80 / RATE)
        vowel = lfilter([1], [1, -2 * radius * np.cos(2 * np.pi * frequency_hz / RATE), radius**2], vowel)
    noise = np.random.default_rng(0).normal(0, vowel.std(), 2 * RATE)  # unvoiced frames must not contribute formants
    measured = measure_prosody(np.concatenate([noise, vowel - vowel.mean()]), analysis=analysis)
    assert [measured[f"f{index}_median"] for index in (1, 2, 3, 4)] == pytest.approx(FORMANTS[:4], rel=0.04)


@parametrize_analysis
@pytest.mark.parametrize("hnr_db", [10, 20])
def test_hnr_of_a_tone_in_known_noise(hnr_db, analysis):
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=RATE))
    noise = np.fft.irfft(spectrum[:1800], RATE)  # within every analysed band
    noise *= synthesize_tone().std() / noise.std() * 10 ** (-hnr_db / 20)
    assert measure_prosody(synthesize_tone() + noise, analysis=analysis)["hnr_mean"] == pytest.approx(hnr_db, abs=1)


@parametrize_analysis
def test_jitter_and_shimmer_of_known_perturbations(analysis):
    rng, constant_periods = np.random.default_rng(0), np.full(150, 1 / 125)
    periods, amplitudes = constant_periods * rng.normal(1, 0.008, 150), rng.normal(1, 0.05, 150)
    assert measure_prosody(synthesize_pulses(periods), analysis=analysis)["jitter_local"] == pytest.approx(
        np.abs(np.diff(periods)).mean() * 125, rel=0.1
    )
    assert measure_prosody(synthesize_pulses(constant_periods, amplitudes), analysis=analysis)[
        "shimmer_local"
    ] == pytest.approx(np.abs(np.diff(amplitudes)).mean(), rel=0.1)
    assert measure_prosody(synthesize_pulses(constant_periods), analysis=analysis)["jitter_local"] < 1e-4


def test_defaults_match_praat_on_the_full_recording():
    periods = np.random.default_rng(0).normal(1 / 125, 1e-4, 100)
    samples = np.pad(0.5 * synthesize_pulses(periods), RATE // 2).astype(np.float32)
    measured = dict(zip(FEATURE_NAMES, Prosody().extract(samples), strict=True))
    sound = parselmouth.Sound(samples.astype(float), RATE)
    assert measured["duration_total"] == pytest.approx(len(samples) / RATE)
    assert measured["hnr_mean"] == pytest.approx(call(sound.to_harmonicity_cc(), "Get mean", 0, 0))
    formants, pitch = sound.to_formant_burg(0.01), sound.to_pitch_ac(0.01)
    f1_values = [formants.get_value_at_time(1, time) for time in formants.xs() if pitch.get_value_at_time(time) > 0]
    assert measured["f1_mean"] == pytest.approx(np.mean(f1_values), rel=0.005)


def test_trim_silence_leaves_100_ms_at_each_end():
    padded = np.pad(synthesize_tone(), RATE)
    assert measure_prosody(padded, trim_silence=True)["duration_total"] == pytest.approx(1.2)
    assert [len(MFCC(trim_silence=trim).extract(padded)) for trim in (True, False)] == [119, 299]


@parametrize_analysis
def test_noise_has_no_pitch_and_zscore_imputes_it(analysis):
    noise = np.random.default_rng(0).normal(0, 0.1, RATE)
    table = Prosody(analysis=analysis).transform(
        [(noise, RATE), (synthesize_tone(200), RATE), (synthesize_tone(300), RATE)]
    )
    assert np.isnan(table[0, FEATURE_NAMES.index("pitch_mean")])
    assert ZScore().fit_transform(table)[:, FEATURE_NAMES.index("pitch_mean")] == pytest.approx([0, -1, 1], abs=1e-4)


@pytest.mark.parametrize("step", [0.01, 0.016])
def test_mfcc_in_blocks_equals_the_library_in_one_call(step):
    samples = np.random.default_rng(0).normal(0, 0.1, 31 * RATE).astype(np.float32)
    static = python_speech_features.mfcc(samples, RATE, winstep=step, numcep=14, preemph=0.97, winfunc=np.hamming)
    velocity = python_speech_features.delta(static, 2)
    expected = np.hstack([static, velocity, python_speech_features.delta(velocity, 2)])
    assert expected.shape[1] == 42
    np.testing.assert_allclose(MFCC(step=step).extract(samples), expected, atol=1e-4)


def test_supervector_matches_map_adaptation_by_scikit_learn():
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 3, (4, 6))
    utterances = [centers[rng.integers(4, size=200)] + rng.normal(size=(200, 6)) for _ in range(20)]
    supervector = Supervector(mixtures=8, relevance=5).fit(utterances)
    mixture = GaussianMixture(8, covariance_type="diag")
    mixture.weights_, mixture.means_ = (
        supervector.weights_,
        supervector.means_ * supervector.scale_ + supervector.center_,
    )
    deviations = np.sqrt(supervector.variances_) * supervector.scale_
    mixture.precisions_cholesky_ = 1 / deviations
    posteriors = mixture.predict_proba(utterances[0])
    adapted = (posteriors.T @ utterances[0] + 5 * mixture.means_) / (posteriors.sum(0)[:, None] + 5)
    expected = np.sqrt(mixture.weights_)[:, None] * (adapted - mixture.means_) / deviations
    np.testing.assert_allclose(supervector.transform(utterances[:1])[0], expected.ravel(), atol=1e-4)
    frames = np.concatenate(utterances)
    assert (
        mixture.score(frames)
        > GaussianMixture(4, covariance_type="diag", random_state=0).fit(frames).score(frames) - 0.1
    )


@pytest.mark.parametrize("shape", [(30, 80), (80, 30)])
def test_pca_matches_scikit_learn(shape):
    X = np.random.default_rng(0).normal(size=shape) * np.linspace(1, 4, shape[1])
    np.testing.assert_allclose(EnergyPCA(threshold=0.6).fit_transform(X), PCA(0.6).fit_transform(X), atol=1e-8)
    assert np.array_equal(EnergyPCA(threshold=1).fit_transform(X), X)


def test_randomised_pca_finds_the_exact_components_up_to_its_bound(monkeypatch):
    monkeypatch.setattr("emovote.features.transforms.pca._INITIAL_RANK", 2)
    X = np.random.default_rng(0).normal(size=(200, 90)) * 0.9 ** np.arange(90)
    exact = PCA(0.9).fit_transform(X)
    assert exact.shape[1] > 8
    np.testing.assert_allclose(EnergyPCA(threshold=0.9, max_components=50).fit_transform(X), exact, atol=1e-2)
    assert EnergyPCA(threshold=0.9, max_components=5).fit(X).n_components_ == 5


def test_zscore_matches_scikit_learn():
    X = np.random.default_rng(0).normal(5, 3, (40, 7))
    np.testing.assert_allclose(ZScore().fit_transform(X), StandardScaler().fit_transform(X))


def test_part_selects_an_equal_slice_of_the_columns():
    X = np.arange(12.0).reshape(2, 6)
    assert Part(number=2, of=3).fit_transform(X).tolist() == [[2, 3], [8, 9]]
    for options, message in (
        ({"of": 4}, "6 features cannot be cut into 4"),
        ({"number": 3, "of": 2}, "and part.of .2.; got 3"),
    ):
        with pytest.raises(EmovoteError, match=message):
            Part(**options).fit(X)


@parametrize_with_checks([ZScore(), Part(), EnergyPCA(), EnergyPCA(max_components=2)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_contours_follow_pitch_and_ignore_level():
    signals = [
        synthesize_pulses(np.full(frequency_hz, 1 / frequency_hz)).astype(np.float32) for frequency_hz in (110, 220)
    ]
    low, high = Contours().extract_batch(signals)
    assert np.isclose(low, 12 * np.log2(110), atol=0.1).any()
    assert np.isclose(high[np.isclose(low, 12 * np.log2(110), atol=0.1)], 12 * np.log2(220), atol=0.1).sum() >= 6
    assert np.nanmedian(np.abs(Contours().extract(signals[0] / 10) - low)) < 1e-4


def test_scikit_learn_pipeline_accepts_paths(rows):
    files, labels = [row["file"] for row in rows], [row["emotion"] for row in rows]
    spectral = make_pipeline(MFCC(), Supervector()).fit(files[:16])
    assert spectral.transform(files[:2]).shape == (2, 2688)
    union = make_union(make_pipeline(Prosody(), ZScore()), make_pipeline(MFCC(), Supervector(mixtures=4), EnergyPCA()))
    assert make_pipeline(union, RBFClassifier()).fit(files[::2], labels[::2]).score(files[1::2], labels[1::2]) > 0.6
