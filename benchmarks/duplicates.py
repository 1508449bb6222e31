"""Measure duplicate detection: the pairs in real corpora, the recall on degraded copies, and the search time."""

import time

import numpy as np
from common import build_parser, print_header, print_row, time_call
from degradations import ENCODINGS, add_white_noise, read_recordings, resample_round_trip, sample_evenly, trim_edges
from scipy.signal import correlate

from emovote.audio.copies import SIGNATURE_SIZE, find_copies, find_known, signature
from emovote.audio.decoding import SAMPLING_RATE
from emovote.audio.dsp.silence import remove_silence

DEGRADATIONS = ENCODINGS | {
    "8 kHz": lambda samples: resample_round_trip(samples, 8000),
    "44.1 kHz": lambda samples: resample_round_trip(samples, 44100),
    "padded with silence": lambda samples: np.pad(samples, (12345, 23456)),
    "ends trimmed at -30 dB": lambda samples: trim_edges(samples, 30),
    "ends trimmed at -20 dB": lambda samples: trim_edges(samples, 20),
    "trimmed, 8 kHz and Opus, 24 kbit/s": lambda samples: ENCODINGS["Opus, 24 kbit/s"](
        resample_round_trip(trim_edges(samples, 30), 8000)
    ),
    "white noise at 20 dB": lambda samples: add_white_noise(samples, 20),
    "inner pauses cut out": remove_silence,
}


def time_cpu(function, argument):
    return time_call(function, argument, clock=time.process_time)


def compute_waveform_correlation(first, second):
    """Return the peak of the normalized cross-correlation, which is 1 for an exact duplicate."""
    return np.abs(correlate(first, second)).max() / np.linalg.norm(first) / np.linalg.norm(second)


def search_corpus(name, recordings):
    """Print the corpus's row, and return its fingerprints and duplicate pairs."""
    paths, clips = list(recordings), list(recordings.values())
    fingerprints, fingerprint_seconds = time_cpu(lambda clips: [signature(clip) for clip in clips], clips)
    original_indices, search_seconds = time_cpu(find_copies, fingerprints)
    pairs = []
    for duplicate in np.flatnonzero(original_indices != np.arange(len(clips))):
        first = original_indices[duplicate]
        pairs.append(
            (
                name,
                paths[first].stem,
                paths[duplicate].stem,
                compute_waveform_correlation(clips[first], clips[duplicate]),
            )
        )
    seconds = sum(map(len, clips)) / SAMPLING_RATE
    lowest = f"{min(pair[-1] for pair in pairs):.2f}" if pairs else "-"
    print_row(
        name,
        len(clips),
        len(pairs),
        lowest,
        f"{1000 * fingerprint_seconds / seconds:.2f}",
        f"{1000 * search_seconds:.0f}",
    )
    return fingerprints, pairs


def measure_recall(originals, distractors):
    print_header(f"Degradation of {len(originals)} recordings", "found", "false matches")
    known = [*map(signature, originals), *distractors]
    expected = find_copies(known)[: len(originals)]
    for name, degrade in DEGRADATIONS.items():
        matches = find_known([signature(degrade(samples)) for samples in originals], known)
        print_row(name, np.sum(matches == expected), np.sum((matches != expected) & (matches >= 0)))


def measure_scaling():
    print_header("Random fingerprints", "search, CPU s")
    for count in (1000, 10_000, 100_000):
        table = np.random.default_rng(0).integers(0, 16, (count, SIGNATURE_SIZE), np.uint8)
        print_row(count, f"{time_cpu(find_copies, table)[1]:.2f}")


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--per-corpus", type=int, default=20, help="number of recordings to degrade")
    options = parser.parse_args()
    originals, fingerprints, pairs = [], [], []
    print_header(
        "Corpus", "recordings", "duplicates", "lowest correlation", "fingerprinting, CPU ms per s", "search, CPU ms"
    )
    for name, recordings in read_recordings(options.data):
        corpus_fingerprints, corpus_pairs = search_corpus(name, recordings)
        fingerprints += corpus_fingerprints
        pairs += corpus_pairs
        originals += sample_evenly(recordings, options.per_corpus)
    duplicate_count = np.count_nonzero(find_copies(fingerprints) != np.arange(len(fingerprints)))
    print_row("all together", len(fingerprints), duplicate_count, "", "", "")
    print_header("Corpus", "recording", "duplicate", "waveform correlation")
    for *names, correlation in pairs:
        print_row(*names, f"{correlation:.2f}")
    measure_recall(originals, fingerprints)
    measure_scaling()


if __name__ == "__main__":
    main()
