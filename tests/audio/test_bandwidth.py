import numpy as np
import pytest
from scipy.interpolate import interp1d
from support import RATE, encode_audio, resample_to

import emovote
from emovote.audio import load_audio
from emovote.audio.bandwidth import bandwidth

RNG = np.random.default_rng(0)


def resample_round_trip(rate, samples):
    return load_audio((resample_to(samples, rate), rate))


def scale_to_peak(peak, samples):
    return peak * samples / np.abs(samples).max()


def quantize_with_dither(samples):
    return (np.rint(32768 * samples + RNG.triangular(-1, 0, 1, len(samples))) / 32768).astype(np.float32)


DEGRADATIONS = {
    "none": lambda samples, path: samples,
    "aac": lambda samples, path: load_audio(encode_audio(path, samples, "adts", "aac")),
    "mp3": lambda samples, path: load_audio(encode_audio(path, resample_to(samples, 44100), "mp3", "mp3", 44100)),
    "opus": lambda samples, path: load_audio(encode_audio(path, samples, "ogg", "libopus")),
    "quiet": lambda samples, path: quantize_with_dither(scale_to_peak(0.02, samples)),
    "clipped": lambda samples, path: np.clip(scale_to_peak(1.4, samples), -1, 1),
    "gap": lambda samples, path: np.pad(quantize_with_dither(scale_to_peak(0.02, samples)), (5 * RATE, 0)),
}


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_limited_bandwidth_is_detected_after_reencoding(speech, tmp_path, degradation):
    degrade, wideband = DEGRADATIONS[degradation], load_audio(speech)
    assert bandwidth(degrade(wideband, tmp_path / "a")) == 8000
    assert 5000 <= bandwidth(degrade(resample_round_trip(11025, wideband), tmp_path / "b")) <= 5750
    assert 3000 <= bandwidth(degrade(resample_round_trip(8000, wideband), tmp_path / "c")) <= 4000


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize("method", ["linear", "previous"])
def test_telephone_band_is_detected_after_unfiltered_upsampling(speech, rate, method):
    narrowband = resample_to(load_audio(speech), 8000)
    positions = np.linspace(0, len(narrowband) - 1, len(narrowband) * rate // 8000)
    upsampled = interp1d(np.arange(len(narrowband)), narrowband, method)(positions)
    assert 3000 <= bandwidth(load_audio((upsampled, rate))) <= 4000


def test_wideband_model_rejects_linearly_upsampled_telephone_audio(table, speech):
    narrowband = resample_to(load_audio(speech), 8000)
    upsampled = np.interp(np.arange(2 * len(narrowband)) / 2, np.arange(len(narrowband)), narrowband)
    (row,) = emovote.train(table, config="quick", split="none", jobs=1).predict((upsampled, RATE))
    assert row.refusal.kind == "telephone band"


@pytest.mark.parametrize("snr_db", [10, 20, 35])
def test_noise_does_not_reduce_the_estimated_bandwidth(speech, snr_db):
    wideband = load_audio(speech)
    assert bandwidth(wideband + RNG.normal(0, wideband.std() * 10 ** (-snr_db / 20), len(wideband))) == 8000


@pytest.mark.parametrize("samples", [np.zeros(0), np.ones(100), np.zeros(RATE)])
def test_short_or_silent_audio_defaults_to_full_bandwidth(samples):
    assert bandwidth(samples.astype(np.float32)) == 8000


def test_quiet_sad_speech_has_full_bandwidth(shared):
    paths = [*shared.glob("emodb/**/*T?.wav"), *shared.glob("cremad/**/*_IOM_SAD_XX.opus")]
    assert len(paths) > 100
    assert {bandwidth(load_audio(path)) for path in paths} == {8000}


def test_every_synthetic_clip_has_full_bandwidth(table):
    assert {bandwidth(load_audio(path)) for path in table.parent.glob("*.wav")} == {8000}
