"""Recording conditions for the robustness benchmark: formats, non-speech sounds, noise and telephone channels.

All added sounds are synthetic, except for music that the caller provides.
"""

import io

import av
import numpy as np
from scipy.signal import butter, resample_poly, sosfilt

from emovote.audio import load_audio

RATE = 16_000


def encode_audio(samples, container="wav", codec="pcm_s16le", rate=RATE):
    """Return the bytes of a file with `samples`, of shape (samples,) or (channels, samples)."""
    planes = np.atleast_2d(resample_poly(samples, rate, RATE, axis=-1)).astype(np.float32)
    layout = "stereo" if len(planes) == 2 else "mono"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(planes), format="fltp", layout=layout)
    frame.sample_rate, frame.pts = rate, 0
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def measure_level(speech):
    """Return the RMS of the 20 ms frames within 30 dB of the loudest, which excludes leading and trailing silence."""
    powers = speech[: len(speech) // 320 * 320].reshape(-1, 320).var(1)
    return np.sqrt(powers[powers > powers.max() / 1000].mean())


def generate_room_noise(length, speech, snr_db, rng):
    """Return pink noise at `snr_db` below the level of `speech`."""
    spectrum = np.fft.rfft(rng.standard_normal(length))
    noise = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + length / 300), length)
    return noise / noise.std() * measure_level(speech) * 10 ** (-snr_db / 20)


def generate_tones(frequencies, seconds, speech):
    time = np.arange(int(seconds * RATE)) / RATE
    chord = sum(np.sin(2 * np.pi * frequency_hz * time) for frequency_hz in frequencies)
    return chord / chord.std() * measure_level(speech)


def generate_clicks(speech, rng):
    samples = np.zeros(2 * RATE)
    samples[rng.integers(len(samples), size=8)] = 0.9
    return np.convolve(samples, rng.standard_normal(80) * np.logspace(0, -2, 80), "same") * measure_level(speech) * 5


def build_noise_condition(snr_db):
    return lambda speech, rng: encode_audio(speech + generate_room_noise(len(speech), speech, snr_db, rng))


def add_room_noise(speech, rng):
    """Pad `speech` with 5 s at each end, and add room noise throughout."""
    padded = np.pad(speech, 5 * RATE)
    return encode_audio(padded + generate_room_noise(len(padded), speech, 30, rng))


def simulate_forwarded_call(speech, rng):
    """Band-limit `speech` to 300-3400 Hz, encode it as mu-law, then re-encode it as Opus."""
    band = sosfilt(butter(6, (300, 3400), "bandpass", fs=RATE, output="sos"), speech)
    return encode_audio(load_audio(encode_audio(band, codec="pcm_mulaw", rate=8000)), "ogg", "libopus", 48_000)


def build_music_condition(music):
    def add_music(speech, rng):
        track = music[rng.integers(len(music))]
        start = rng.integers(len(track) - 6 * RATE)
        excerpt = track[start : start + 6 * RATE]
        excerpt = excerpt / excerpt.std() * measure_level(speech)
        return encode_audio(np.concatenate([excerpt[: 4 * RATE], speech, excerpt[4 * RATE :]]))

    return add_music


# name: function of (speech, rng) that returns a file's bytes
CONDITIONS = {
    "as it is": lambda speech, rng: encode_audio(speech),
    "48 kHz": lambda speech, rng: encode_audio(speech, rate=48_000),
    "M4A": lambda speech, rng: encode_audio(speech, "ipod", "aac", 44_100),
    "20 dB quieter": lambda speech, rng: encode_audio(speech / 10),
    "opposed channels": lambda speech, rng: encode_audio(np.stack([speech, -0.95 * speech])),
    "after chords": lambda speech, rng: encode_audio(np.r_[generate_tones((220, 277, 330, 440), 4, speech), speech]),
    "beep and clicks": lambda speech, rng: encode_audio(
        np.r_[generate_tones([1000], 0.5, speech), speech, generate_clicks(speech, rng)]
    ),
    "in a room": add_room_noise,
    "noise at 20 dB": build_noise_condition(20),
    "noise at 10 dB": build_noise_condition(10),
    "11 kHz": lambda speech, rng: encode_audio(speech, rate=11_025),
    "telephone, re-encoded": simulate_forwarded_call,
}
