"""Corpus loading and audio degradations for the bandwidth and duplicate benchmarks."""

import io
from contextlib import suppress

import av
import numpy as np

from emovote.audio import load_audio
from emovote.audio.decoding import AUDIO_SUFFIXES, SAMPLING_RATE, resample_blocks
from emovote.core.errors import AudioError

STEP_SAMPLES = 160


def read_recordings(data_directory):
    """Yield each corpus's name and a dictionary of its decodable recordings by path."""
    for directory in sorted(path for path in data_directory.iterdir() if path.is_dir()):
        recordings = {}
        for path in sorted(path for path in directory.rglob("*") if path.suffix in AUDIO_SUFFIXES):
            with suppress(AudioError):
                recordings[path] = load_audio(path)
        yield directory.name, recordings


def sample_evenly(recordings, count):
    samples = list(recordings.values())
    return [samples[index] for index in np.linspace(0, len(samples) - 1, count, dtype=int)]


def resample_to(samples, rate):
    return np.concatenate(list(resample_blocks([samples], SAMPLING_RATE, rate)))


def resample_round_trip(samples, rate):
    return load_audio((resample_to(samples, rate), rate))


def scale_to_peak(samples, peak):
    return samples * np.float32(peak / np.abs(samples).max())


def encode_round_trip(samples, container, codec, kilobits_per_second):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=SAMPLING_RATE, layout="mono")
        stream.codec_context.bit_rate = 1000 * kilobits_per_second
        frame = av.AudioFrame.from_ndarray(scale_to_peak(samples, 0.7)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = SAMPLING_RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return load_audio(file.getvalue())


def quantize_with_dither(samples, peak):
    dither = np.random.default_rng(0).triangular(-1, 0, 1, len(samples))
    return (np.rint(32768 * scale_to_peak(samples, peak) + dither) / 32768).astype(np.float32)


def add_white_noise(samples, snr_db):
    noise = np.random.default_rng(len(samples)).normal(0, samples.std() * 10 ** (-snr_db / 20), len(samples))
    return (samples + noise).astype(np.float32)


def trim_edges(samples, threshold_db):
    power = np.square(samples[: len(samples) // STEP_SAMPLES * STEP_SAMPLES]).reshape(-1, STEP_SAMPLES).mean(axis=1)
    active_steps = np.flatnonzero(power > power.max() * 10 ** (-threshold_db / 10))
    return samples[active_steps[0] * STEP_SAMPLES : (active_steps[-1] + 1) * STEP_SAMPLES]


# Encodings that preserve the bandwidth.
ENCODINGS = {
    "original": lambda samples: samples,
    "AAC, 32 kbit/s": lambda samples: encode_round_trip(samples, "adts", "aac", 32),
    "MP3, 48 kbit/s": lambda samples: encode_round_trip(samples, "mp3", "mp3", 48),
    "Opus, 24 kbit/s": lambda samples: encode_round_trip(samples, "ogg", "libopus", 24),
    "Opus, 12 kbit/s": lambda samples: encode_round_trip(samples, "ogg", "libopus", 12),
    "peak at -30 dB, dithered to 16 bits": lambda samples: quantize_with_dither(samples, 0.03),
    "clipped by 3 dB": lambda samples: np.clip(scale_to_peak(samples, 1.4), -1, 1),
}
