"""The 85 prosodic statistics: their groups, units and descriptors, and their measurement on a run's audio."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from emovote.audio.decoding import load_audio
from emovote.audio.dsp.silence import compute_step_power, detect_active_steps
from emovote.audio.segmentation.segmenter import JoinedSegmentation
from emovote.core.errors import AudioError, EmovoteError
from emovote.corpus.records import Utterance
from emovote.features.acoustic.prosody import FEATURE_NAMES
from emovote.pipeline.dataset import Dataset
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.resources import Resources
from emovote.pipeline.variants import TrainingVariants
from emovote.recipes.schema import parse_step

# The name prefixes of each group's statistics.
FEATURE_GROUPS = {
    "pitch": ("pitch",),
    "intensity": ("intensity",),
    "formants": ("f1", "f2", "f3", "f4"),
    "duration": ("duration",),
    "voice quality": ("hnr", "jitter", "shimmer"),
}
_GROUP_BY_PREFIX = {prefix: group for group, prefixes in FEATURE_GROUPS.items() for prefix in prefixes}
_RATIO = "ratio"
# The first matching prefix gives a statistic's unit.
_UNITS = {
    "pitch_quartile_range": "semitones",
    **dict.fromkeys(("pitch_trend", "pitch_movement"), "semitones/s"),
    "pitch_slope": "Hz/s",
    **dict.fromkeys(("intensity_slope", "intensity_trend"), "dB/s"),
    **dict.fromkeys(("intensity", "hnr"), "dB"),
    **dict.fromkeys(("pitch", *FEATURE_GROUPS["formants"]), "Hz"),
    "duration_total": "s",
    **dict.fromkeys(("duration_voiced_share", "jitter", "shimmer"), _RATIO),
}
# Level normalisation and noise masking help recognition, but would bias the measurements.
_UNNORMALIZED_OPTIONS = {"analysis": "reduced", "trim_silence": True, "normalize_level": False, "mask_noise": False}
_PITCH_RANGE_KEYS = ("pitch_floor", "pitch_ceiling")
_LEVEL_SAMPLE_SIZE, _MAX_LEVEL_SPREAD_DB = 100, 2.0


def get_feature_group(statistic: str) -> str:
    return _GROUP_BY_PREFIX[statistic.partition("_")[0]]


def get_unit(statistic: str) -> str:
    if statistic.endswith("_ratio"):
        return _RATIO
    return next(unit for prefix, unit in _UNITS.items() if statistic.startswith(prefix))


def list_group_columns(groups: list[str]) -> list[int]:
    return [column for column, statistic in enumerate(FEATURE_NAMES) if get_feature_group(statistic) in groups]


@dataclass(frozen=True)
class Descriptor:
    """A statistic that the text summary can describe, with a word for an `increase` and for a `decrease`.

    A difference is described from `min_difference` on, in the statistic's unit, or from `min_fraction` of its mean.
    If the statistic is `pitch_dependent`, the difference must also be significant at equal pitch.
    """

    title: str
    increase: str
    decrease: str
    min_difference: float = 0.0
    min_fraction: float = 0.0
    pitch_dependent: bool = False

    def describe_difference(self, difference: float, mean: float) -> str:
        if abs(difference) < max(self.min_difference, self.min_fraction * abs(mean)):
            return ""
        return self.increase if difference > 0 else self.decrease


# Maximum intensity measures loudness, since pauses lower the mean. A pitch rise of one octave alone can add 3 dB.
PITCH, LOUDNESS = "pitch_median", "intensity_maximum"
DESCRIPTORS = {
    PITCH: Descriptor("pitch", "higher", "lower", min_fraction=0.03),
    LOUDNESS: Descriptor("loudness", "louder", "quieter", min_difference=3.0),
    "duration_total": Descriptor("length", "longer", "shorter", min_fraction=0.05),
    "pitch_quartile_range": Descriptor(
        "pitch range", "wider in pitch range", "narrower in pitch range", min_difference=0.5
    ),
    "pitch_movement": Descriptor(
        "pitch movement", "faster in pitch movement", "slower in pitch movement", min_fraction=0.2
    ),
    "f1_median": Descriptor("first formant", "higher in F1", "lower in F1", min_fraction=0.05, pitch_dependent=True),
    "hnr_mean": Descriptor(
        "harmonics to noise", "more harmonic", "less harmonic", min_difference=1.5, pitch_dependent=True
    ),
    "jitter_local": Descriptor("jitter", "more jittery", "less jittery", min_difference=0.005, pitch_dependent=True),
}


def locate_audio(utterances: Sequence[Utterance], directory: Path | None) -> list[Utterance]:
    """Check that the run's files exist. `directory` replaces their deepest common parent directory."""
    files = {utterance.file for utterance in utterances if utterance.audio is None}
    old_directory = Path(*os.path.commonprefix([Path(file).parent.parts for file in files]))  # noqa: RUF071 - of parts
    paths = {
        file: str(directory.absolute() / Path(file).relative_to(old_directory)) if directory else file for file in files
    }
    missing = sorted(path for path in paths.values() if not os.path.isfile(path))  # noqa: PTH113 - never raises
    if missing:
        raise EmovoteError(
            f"explain needs the run's audio, but {len(missing)} of its {len(files)} files are missing, such as "
            f"{missing[0]}. If they have moved, set `audio` to the directory that replaces '{old_directory}'. If the "
            "audio was embedded in a table, pass the run that emovote.evaluate returns to emovote.explain."
        )
    return [replace(utterance, file=paths.get(utterance.file, utterance.file)) for utterance in utterances]


def extract_dataset(utterances: Sequence[Utterance], extraction: Extraction) -> Dataset:
    """Extract the features. The run decoded every utterance, so a failure means that the file has changed."""
    dataset = Dataset.extract(utterances, extraction)
    for _, issue in dataset.unreadable:
        if issue.kind != "over a limit":
            raise EmovoteError(f"{issue.file}: it has changed since the run, and is now {issue.kind}: {issue.reason}.")
    return dataset


def measure_statistics(utterances: Sequence[Utterance], recipe: Mapping[str, Any], resources: Resources) -> np.ndarray:
    """Return the statistics, of shape (utterances, len(NAMES)). An utterance over the length limit has NaN."""
    step = parse_step("prosody", "prosody", _get_pitch_range(recipe) | _UNNORMALIZED_OPTIONS)
    dataset = extract_dataset(
        utterances, Extraction.from_steps(JoinedSegmentation(), TrainingVariants(), [step], resources, cached=True)
    )
    row_by_utterance = {utterance: row for row, utterance in enumerate(utterances)}
    statistics = np.full((len(utterances), len(FEATURE_NAMES)), np.nan)
    if dataset.segments:
        statistics[[row_by_utterance[dataset.utterances[index]] for index in dataset.utterance_indices]] = (
            dataset.features[step.key][:]
        )
    return statistics


def _get_pitch_range(recipe: Mapping[str, Any]) -> dict[str, float]:
    """Return the recipe's pitch floor and ceiling, if it sets them."""
    options: Mapping[str, float] = next(
        (entry["prosody"] for entry in recipe["features"].values() if "prosody" in entry), {}
    )
    return {name: options[name] for name in _PITCH_RANGE_KEYS if name in options}


def is_level_normalized(utterances: Sequence[Utterance]) -> bool:
    """Return whether nearly all recordings have the same peak or power, as in a level-normalised corpus."""
    levels = []
    for row in np.random.default_rng(0).permutation(len(utterances))[:_LEVEL_SAMPLE_SIZE]:
        with suppress(AudioError):  # over the length limit
            levels.append(_measure_levels_db(load_audio(utterances[row].clip)))
    if not levels:
        return False
    low, high = np.percentile(levels, [5, 95], axis=0)
    return bool((high - low).min() < _MAX_LEVEL_SPREAD_DB)


def _measure_levels_db(samples: np.ndarray) -> np.ndarray:
    """Return the peak, the mean power and the mean power of non-silent frames, in dB."""
    power = compute_step_power(samples)
    return 10 * np.log10([np.square(samples).max(), samples.var(), power[detect_active_steps(power)].mean()])
