"""Count how often the channels of simulated two-channel recordings, made from real speech, are separated."""

import numpy as np
from common import build_parser, print_header, print_row
from scipy.signal import fftconvolve

from emovote.audio import load_audio
from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.segmentation.channel_separation import SeparationDetector

CORPORA = ("emodb", "ravdess", "urdu", "cremad", "harper/audio")


def delay_signal(samples, seconds):
    return np.pad(samples, (round(seconds * SAMPLING_RATE), 0))[: len(samples)]


def add_reverberation(samples, rng, decay_seconds, direct_gain=1.0):
    length = round(decay_seconds * SAMPLING_RATE)
    response = rng.standard_normal(length) * np.logspace(0, -3, length)
    response /= np.linalg.norm(response)
    response[0] = direct_gain
    return fftconvolve(samples, response / np.linalg.norm(response))[: len(samples)]


def build_layouts(first, second, rng):
    """Return two dictionaries of channel pairs by name: layouts of one signal, and layouts of two parties."""
    left, right = np.pad(first, (0, len(second) + 1600)), np.pad(second, (len(first) + 1600, 0))
    mixture, length = left + right, min(len(first), len(second))
    noise = 0.003 * rng.standard_normal(len(mixture))
    single_signal = {
        "dual mono": (mixture, mixture),
        "opposite phase": (mixture, -mixture),
        "delay of 20 ms": (mixture, 0.7 * delay_signal(mixture, 0.02)),
        "delay of 200 ms": (mixture, 0.8 * delay_signal(mixture, 0.2)),
        "one channel of noise": (mixture, noise),
        "two microphones, reverberation of 0.4 s": (
            add_reverberation(mixture, rng, 0.4),
            add_reverberation(mixture, rng, 0.4),
        ),
        "two microphones, diffuse, 1 s": (add_reverberation(mixture, rng, 1, 0), add_reverberation(mixture, rng, 1, 0)),
        "close and distant microphone": (
            mixture,
            0.3 * add_reverberation(delay_signal(mixture, 0.01), rng, 0.8, 0.3) + noise / 3,
        ),
        "two speakers, each 4 dB to one side": (left + 0.63 * right, right + 0.63 * left),
    }
    two_parties = {
        "clean call": (left, right),
        "one party 25 dB quieter, with noise": (left + noise / 10, 0.056 * right + noise[::-1] / 10),
        "crosstalk at -10 dB": (left + 0.316 * right, right + 0.316 * left),
        "echo at -12 dB after 200 ms": (left + 0.25 * delay_signal(right, 0.2), right + 0.25 * delay_signal(left, 0.2)),
        "reverberant crosstalk at -15 dB": (
            left + 0.18 * add_reverberation(right, rng, 0.5, 0.3),
            right + 0.18 * add_reverberation(left, rng, 0.5, 0.3),
        ),
        "both speak at once throughout": (first[:length], second[:length]),
    }
    return single_signal, two_parties


def is_separated(channels):
    detector = SeparationDetector(len(channels))
    detector.feed(np.array(channels, np.float32))
    detector.close()
    return detector.is_separate


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--per-corpus", type=int, default=10, help="number of pairs of recordings")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng, results = np.random.default_rng(options.seed), {}
    for corpus in CORPORA:
        paths = sorted(path for path in (options.data / corpus).rglob("*") if path.suffix in (".wav", ".opus", ".flac"))
        for _ in range(options.per_corpus):
            first, second = (load_audio(paths[index]) for index in rng.choice(len(paths), 2, replace=False))
            layouts = build_layouts(0.05 * first / first.std(), 0.05 * second / second.std(), rng)
            for expected, group in zip(("mixed", "separated"), layouts, strict=True):
                for name, channels in group.items():
                    results.setdefault((name, expected), []).append(is_separated(channels))
    print_header("Layout", "Expected", "Separated")
    for (name, expected), outcomes in results.items():
        print_row(name, expected, f"{sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main()
