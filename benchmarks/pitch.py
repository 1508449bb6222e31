"""Count pitch tracking errors and time the acoustic extractors, for the figures of docs/benchmarks/audio.md."""

import time

import numpy as np
from common import build_parser, print_header, print_row
from threadpoolctl import threadpool_limits

from emovote.audio.decoding import SAMPLING_RATE, load_audio
from emovote.features import MFCC, Contours, Prosody
from emovote.features.acoustic.prosody import FEATURE_NAMES
from emovote.recipes.loading import load_recipe

MALE_SPEAKERS, CALM_EMOTIONS = ("03", "10", "11", "12", "15"), "NTL"
SPEED_FACTOR = 1.5  # scales the pitch and the formants to a child's range
CLASSIC = {step.name: step.build_component() for step in load_recipe("classic").extractors}
PITCH_TRACKERS = {
    "jumps kept": Prosody(analysis="reduced", remove_jumps=False),
    "default": Prosody(),
    "as in `classic`": CLASSIC["prosody"],
}
EXTRACTORS = {
    "prosody, full": Prosody(),
    "prosody, reduced": Prosody(analysis="reduced"),
    "prosody, as in `classic`": PITCH_TRACKERS["as in `classic`"],
    "contours": Contours(),
    "contours, as in `classic`": CLASSIC["contours"],
    "mfcc": MFCC(),
    "mfcc, as in `classic`": CLASSIC["mfcc"],
}


def load_voice_groups(data_directory):
    """Return each group's clips with a pitch limit in Hz that calm speech stays under and screams exceed."""
    calm = [path for path in sorted(data_directory.glob("emodb/wav/*.wav")) if path.stem[5] in CALM_EMOTIONS]
    men = [load_audio(path) for path in calm if path.stem[:2] in MALE_SPEAKERS]
    women = [load_audio(path) for path in calm if path.stem[:2] not in MALE_SPEAKERS]
    faster = [load_audio((samples, int(SPEED_FACTOR * SAMPLING_RATE))) for samples in women]
    strong_fear = [load_audio(path) for path in sorted(data_directory.glob("ravdess/*/03-01-06-02-*"))]
    return {
        "calm men": (men, 350),
        "calm women": (women, 450),
        "calm women, sped up by half": (faster, 675),
        "strong fear": (strong_fear, 450),
    }


def count_pitch_outliers(groups):
    print_header("clips", "maximum over", *PITCH_TRACKERS)
    for name, (clips, limit_hz) in groups.items():
        tables = [np.stack(prosody.extract_batch(clips)) for prosody in PITCH_TRACKERS.values()]
        counts = [np.count_nonzero(table[:, FEATURE_NAMES.index("pitch_maximum")] > limit_hz) for table in tables]
        print_row(f"{len(clips)} of {name}", f"{limit_hz} Hz", *counts)


def time_extractors(clips):
    seconds = sum(map(len, clips)) / SAMPLING_RATE
    print_header("extractor", "CPU ms per second of audio")
    for name, extractor in EXTRACTORS.items():
        extractor.extract(clips[0])
        start_time = time.process_time()
        extractor.extract_batch(clips)
        print_row(name, f"{1000 * (time.process_time() - start_time) / seconds:.1f}")


if __name__ == "__main__":
    data_directory = build_parser(__doc__).parse_args().data
    with threadpool_limits(1):
        count_pitch_outliers(load_voice_groups(data_directory))
        time_extractors([load_audio(path) for path in sorted(data_directory.glob("emodb/wav/*.wav"))[::5]])
