"""Measure the bandwidth estimate on real corpora, and on band-limited recordings after re-encoding."""

import time

import numpy as np
from common import build_parser, print_header, print_row
from degradations import ENCODINGS, read_recordings, resample_round_trip, sample_evenly

from emovote.audio.bandwidth import bandwidth
from emovote.audio.decoding import SAMPLING_RATE

MAX_TELEPHONE_HZ = 4250
MIN_WIDEBAND_HZ = 7000


def count_by_band(clips):
    """Return the numbers of telephone-band, intermediate and wideband clips."""
    bandwidths_hz = np.array([bandwidth(samples) for samples in clips])
    telephone_count, wideband_count = (
        np.sum(bandwidths_hz <= MAX_TELEPHONE_HZ),
        np.sum(bandwidths_hz >= MIN_WIDEBAND_HZ),
    )
    return telephone_count, len(bandwidths_hz) - telephone_count - wideband_count, wideband_count


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--per-corpus", type=int, default=10, help="number of recordings to degrade")
    options = parser.parse_args()
    originals = []
    print_header("Corpus", "telephone", "intermediate", "wideband", "CPU ms per s")
    for name, recordings in read_recordings(options.data):
        start_time = time.process_time()
        cells = count_by_band(recordings.values())
        seconds = sum(map(len, recordings.values())) / SAMPLING_RATE
        print_row(name, *cells, f"{1000 * (time.process_time() - start_time) / seconds:.2f}")
        originals += sample_evenly(recordings, options.per_corpus)
    print_header(
        f"{len(originals)} recordings, encoding", "8 kHz: telephone", "11 kHz: intermediate", "16 kHz: wideband"
    )
    for name, reencode in ENCODINGS.items():
        cells = []
        for expected_band, rate in enumerate((8000, 11025, SAMPLING_RATE)):
            cells.append(
                count_by_band(reencode(resample_round_trip(samples, rate)) for samples in originals)[expected_band]
            )
        print_row(name, *cells)


if __name__ == "__main__":
    main()
