"""Detection of confounds: factors other than emotion that predict the label, such as bandwidth, codec or speaker.

A lookup table predicts the label from one factor. It is cross-validated, or many small groups would look predictive.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emovote.audio.bandwidth import FULL_BAND
from emovote.audio.segmentation.segments import TELEPHONE_BANDWIDTH_HZ, RecordingInfo
from emovote.core.errors import EmovoteError
from emovote.core.folds import group_indices_by_value
from emovote.corpus.records import Corpus
from emovote.evaluation.dataset_builder import make_unique_names
from emovote.pipeline.dataset import Dataset

# Decoding removes these differences, so they only suggest that the classes were recorded separately.
_INAUDIBLE_FACTORS = ("sample rate", "file format", "channel count")
# These reach the features, and carry no information about emotion.
_AUDIBLE_FACTORS = ("bandwidth", "codec")

_FULL_BAND_HZ = 7000
# A low-pass filter attenuates the top of its passband, which a model can detect: 8 kHz audio is intact to 3400 Hz.
_INTACT_FRACTION, _INTACT_TELEPHONE_HZ = 0.85, 3400
# If `group` names such a column, one table holds several corpora.
_CORPUS_COLUMNS = ("corpus", "database", "dataset", "source")
_LOSSLESS_CODECS = (
    "pcm_s16",
    "pcm_s24",
    "pcm_s32",
    "pcm_f",
    "flac",
    "alac",
    "wavpack",
    "tta",
    "ape",
    "shorten",
    "array",
)
_FOLD_COUNT = 10
_MIN_SEPARATION = 0.4
# If at most 1 of 199 permutations scores as high, p <= 0.01.
_PERMUTATION_COUNT, _MAX_EXCEEDANCES = 199, 1
# A separation between this many rows on each side is significant without a permutation test.
_SIGNIFICANT_ROW_COUNT = 200


@dataclass(frozen=True)
class Confound:
    """A `factor` that alone reaches `uar` on held-out utterances. `label` is the class that it separates best."""

    factor: str
    label: str
    uar: float
    chance: float
    reason: str
    corpus: str = ""

    def __str__(self) -> str:
        prefix = f"In {self.corpus}, the" if self.corpus else "The"
        scores = f"UAR {100 * self.uar:.1f}, where chance is {100 * self.chance:.1f}"
        return f"{prefix} {self.factor} alone reaches {scores}: {self.reason}"

    def as_record(self) -> dict[str, Any]:
        """Return the form that a run and a model card store."""
        return {
            "trait": self.factor,
            "label": self.label,
            "uar": self.uar,
            "chance": self.chance,
            "reason": self.reason,
            "corpus": self.corpus,
            "summary": str(self),
        }


def find_confounds(dataset: Dataset, corpora: Sequence[Corpus], labels: np.ndarray) -> list[Confound]:
    """Test each corpus separately, since corpora may differ in both format and class distribution.

    `labels` has each utterance's class, or the bin of its ratings.
    """
    rows_by_corpus = _group_rows_by_corpus(dataset, corpora, labels)
    confounds = []
    for name, rows in rows_by_corpus.items():
        for factor, values in _collect_factors(dataset, rows).items():
            confound = _test_factor(factor, values, labels[rows].tolist())
            if confound:
                confounds.append(replace(confound, corpus=name if len(rows_by_corpus) > 1 else ""))
    return confounds + _find_corpus_confound(rows_by_corpus, labels)


def validate_confounds(
    dataset: Dataset, corpora: Sequence[Corpus], labels: np.ndarray, trainable: np.ndarray
) -> list[Confound]:
    """Return the confounds to report with a score. Raise if bandwidth or codec predicts the label in training data."""
    confounds = [
        confound for confound in find_confounds(dataset, corpora, labels) if confound.factor not in _INAUDIBLE_FACTORS
    ]
    for confound in confounds:
        if confound.factor not in _AUDIBLE_FACTORS:
            continue
        rows_by_corpus = _group_rows_by_corpus(dataset, corpora, labels)
        name = confound.corpus or next(iter(rows_by_corpus))
        if np.isin(rows_by_corpus[name], trainable).any():
            remedy = _suggest_remedy(confound.factor, dataset, rows_by_corpus[name])
            raise EmovoteError(
                f"{name}: a model would learn the recording conditions instead of the emotion. "
                f"{replace(confound, corpus='')}. {remedy}"
            )
    return confounds


def _group_rows_by_corpus(dataset: Dataset, corpora: Sequence[Corpus], labels: np.ndarray) -> dict[str, list[int]]:
    """Group the indices of the labelled, accepted utterances by corpus name."""
    names = {}
    for corpus, name in zip(corpora, make_unique_names(corpora), strict=True):
        has_several_corpora = corpus.grouping.lower() in _CORPUS_COLUMNS
        for utterance in corpus.utterances:
            names[utterance.id] = f"{utterance.group} of {name}" if has_several_corpora else name
    rows = defaultdict(list)
    for row, utterance in enumerate(dataset.utterances):
        if labels[row] and not dataset.recording_infos[row].refusal:
            rows[names[utterance.id]].append(row)
    return rows


def _find_corpus_confound(rows_by_corpus: dict[str, list[int]], labels: np.ndarray) -> list[Confound]:
    """Test the corpus as a factor if no class occurs in two corpora: any difference between them then leaks."""
    corpus_counts: Counter[str] = Counter()
    row_corpora, row_labels = [], []
    for name, rows in rows_by_corpus.items():
        corpus_counts.update(set(labels[rows]))
        row_corpora += [f"from {name}"] * len(rows)
        row_labels += labels[rows].tolist()
    if any(count > 1 for count in corpus_counts.values()):
        return []
    confound = _test_factor("corpus", row_corpora, row_labels)
    return [confound] if confound else []


def _collect_factors(dataset: Dataset, rows: Sequence[int]) -> dict[str, list[str]]:
    """Return each factor's value for each utterance, as text."""
    utterances = [dataset.utterances[row] for row in rows]
    recordings = [dataset.recording_infos[row] for row in rows]
    formats = [recording.format for recording in recordings]
    band_limit_hz = dataset.extraction.segmentation.band
    return {
        "bandwidth": [_describe_band(recording, band_limit_hz) for recording in recordings],
        "codec": [
            "lossless" if audio_format.codec.startswith(_LOSSLESS_CODECS) else audio_format.codec
            for audio_format in formats
        ],
        "sample rate": [f"{audio_format.sampling_rate} Hz" for audio_format in formats],
        "file format": [audio_format.codec for audio_format in formats],
        "channel count": [
            {1: "mono", 2: "stereo"}.get(audio_format.channels, f"{audio_format.channels} channels")
            for audio_format in formats
        ],
        "speaker": [utterance.speaker for utterance in utterances],
        "sentence": [utterance.columns.get("sentence", "") for utterance in utterances],
    }


def _estimate_intact_band_hz(recording: RecordingInfo, band_limit_hz: float) -> float:
    """Return the frequency up to which the speech equals that of a full-band recording."""
    # Bandwidth is measured only up to the recipe's limit. Above it, the sampling rate is the only evidence.
    upper_edge_hz = recording.bandwidth if recording.bandwidth < band_limit_hz else recording.format.sampling_rate / 2
    if upper_edge_hz >= _FULL_BAND_HZ:
        return FULL_BAND
    return (
        min(upper_edge_hz, _INTACT_TELEPHONE_HZ)
        if upper_edge_hz <= TELEPHONE_BANDWIDTH_HZ
        else _INTACT_FRACTION * upper_edge_hz
    )


def _describe_band(recording: RecordingInfo, band_limit_hz: float) -> str:
    """Bin the bandwidth coarsely, because finer bins would correlate with the emotion itself."""
    intact_hz = _estimate_intact_band_hz(recording, band_limit_hz)
    if intact_hz >= band_limit_hz:
        return "of the full band"
    return "in the telephone band" if intact_hz <= _INTACT_TELEPHONE_HZ else "cut off below 7 kHz"


def _test_factor(factor: str, values: Sequence[str], labels: Sequence[str]) -> Confound | None:
    """Return a confound if `values` separate a class from the others, both substantially and significantly."""
    if len(set(values)) < 2 or len(set(labels)) < 2:
        return None
    value_codes, label_codes = _encode_values(values), _encode_values(labels)
    class_index = _find_separated_class(value_codes, label_codes)
    if class_index is None:
        return None
    classes = sorted(set(labels))
    uar = _cross_validate_lookup(value_codes, label_codes).uar
    return Confound(
        factor,
        classes[class_index],
        uar,
        1 / len(classes),
        _describe_confound(factor, classes[class_index], values, labels),
    )


def _encode_values(values: Sequence[str]) -> np.ndarray:
    """Encode `values` in sorted order. np.unique would pad every string to the length of the longest transcript."""
    codes = {value: code for code, value in enumerate(sorted(set(values)))}
    return np.array([codes[value] for value in values])


def _describe_confound(factor: str, label: str, values: Sequence[str], labels: Sequence[str]) -> str:
    """Describe the values that are more frequent in the class `label` than in the other classes."""
    class_counts = Counter(value for value, row_label in zip(values, labels, strict=True) if row_label == label)
    other_counts = Counter(values) - class_counts
    class_total, other_total = class_counts.total(), other_counts.total()
    typical_values = [
        value for value, count in class_counts.most_common() if count / class_total > other_counts[value] / other_total
    ]
    class_fraction = sum(class_counts[value] for value in typical_values) / class_total
    other_fraction = sum(other_counts[value] for value in typical_values) / other_total
    if factor in ("speaker", "sentence"):
        description = f"comes from {len(typical_values)} of the {len(set(values))} {factor}s"
    else:
        description = f"is {' or '.join(typical_values)}"
    return f"{class_fraction:.0%} of '{label}' {description}, against {other_fraction:.0%} of the other classes"


def _suggest_remedy(factor: str, dataset: Dataset, rows: Sequence[int]) -> str:
    if factor == "codec":
        return "Export all classes in one format from their originals, or else encode all with the same codec."
    intact_hz = [
        _estimate_intact_band_hz(dataset.recording_infos[row], dataset.extraction.segmentation.band) for row in rows
    ]
    band_hz = 100 * int(np.percentile(intact_hz, 1, method="lower") // 100)
    return (
        "Use recordings of one sample rate and bandwidth, or band-limit all speech with "
        f'`overrides={{"segmenter.band": {band_hz}}}`.'
    )


@dataclass(frozen=True)
class LookupScores:
    """Held-out scores of a lookup table. `uar` is that of predicting each value's most likely class.

    A row is flagged for each class in which its value is more frequent than in the rest. `separations` has each
    class's true positive rate minus its false positive rate (Youden's J). `z_scores` has the same in standard errors,
    or 0 below `_MIN_SEPARATION`.
    """

    uar: float
    separations: np.ndarray
    z_scores: np.ndarray


def _find_separated_class(values: np.ndarray, labels: np.ndarray) -> int | None:
    """Return the class that `values` separate best, or None if no separation is significant."""
    z_scores = _cross_validate_lookup(values, labels).z_scores
    if not z_scores.any():
        return None
    label = int(z_scores.argmax())
    size = np.sum(labels == label)
    if min(size, len(labels) - size) >= _SIGNIFICANT_ROW_COUNT:
        return label
    sample = _sample_by_class(labels)
    return label if _is_significant(np.unique(values[sample], return_inverse=True)[1], labels[sample]) else None


def _sample_by_class(labels: np.ndarray) -> np.ndarray:
    """Subsample each class, which bounds the cost of the permutation test on a large corpus."""
    rng = np.random.default_rng(0)
    return np.concatenate(
        [rng.permutation(rows)[:_SIGNIFICANT_ROW_COUNT] for rows in group_indices_by_value(labels).values()]
    )


def _is_significant(values: np.ndarray, labels: np.ndarray) -> bool:
    """Run a permutation test. Held-out flags are not independent, so a parametric p-value would be too low."""
    observed = _cross_validate_lookup(values, labels).z_scores.max()
    rng, exceedance_count = np.random.default_rng(0), 0
    for _ in range(_PERMUTATION_COUNT):
        exceedance_count += _cross_validate_lookup(rng.permutation(values), labels).z_scores.max() >= observed
        if exceedance_count > _MAX_EXCEEDANCES:
            return False
    return True


def _cross_validate_lookup(values: np.ndarray, labels: np.ndarray) -> LookupScores:
    """Cross-validate the lookup on integer codes of at least two classes. Classes weigh equally; ties share credit."""
    class_count, folds = labels.max() + 1, _assign_stratified_folds(labels)
    credit, flags = np.empty(len(labels)), np.empty((len(labels), class_count), bool)
    for fold in np.unique(folds):
        is_test = folds == fold
        counts = np.zeros((values.max() + 1, class_count), np.int32)
        np.add.at(counts, (values[~is_test], labels[~is_test]), 1)
        sizes, matches = counts.sum(0), counts[values[is_test]]
        frequencies = matches / np.maximum(sizes, 1)
        other_frequencies = (matches.sum(1, keepdims=True) - matches) / np.maximum(sizes.sum() - sizes, 1)
        flags[is_test] = frequencies > other_frequencies
        is_most_likely = frequencies == frequencies.max(1, keepdims=True)
        credit[is_test] = is_most_likely[np.arange(len(frequencies)), labels[is_test]] / is_most_likely.sum(1)
    recalls = np.bincount(labels, credit) / np.bincount(labels)
    return LookupScores(float(recalls.mean()), *_compute_separations(flags, labels))


def _compute_separations(flags: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's separation and z-score, from `flags` of shape (rows, classes)."""
    sizes, flag_counts = np.bincount(labels), flags.sum(0)
    other_sizes = len(labels) - sizes
    true_positives = np.bincount(labels, flags[np.arange(len(labels)), labels])
    separations = true_positives / sizes - (flag_counts - true_positives) / other_sizes
    flagged_fractions = flag_counts / len(labels)
    standard_errors = np.sqrt(flagged_fractions * (1 - flagged_fractions) * (1 / sizes + 1 / other_sizes))
    z_scores = np.divide(separations, standard_errors, out=np.zeros(len(sizes)), where=separations >= _MIN_SEPARATION)
    return separations, z_scores


def _assign_stratified_folds(labels: np.ndarray) -> np.ndarray:
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
    folds = np.empty(len(labels), int)
    folds[order] = np.arange(len(labels)) % _FOLD_COUNT
    return folds
