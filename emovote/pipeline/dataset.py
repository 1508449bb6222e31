"""The readable utterances of a corpus and the features of their segments, for training and testing."""

import math
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from emovote.audio.copies import find_copies
from emovote.audio.segmentation.segments import RecordingInfo, stack_signatures
from emovote.core.folds import select_rows
from emovote.corpus.records import DataIssue, Utterance
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.extractor import SegmentFeatures
from emovote.pipeline.feature_store import CachedFeatures, fill_cache
from emovote.pipeline.variants import DEGRADED, DEGRADED_SEGMENT_COUNT, VariantSelector, compute_degradation_rank

_MAX_SECONDS_IN_MEMORY = 2 * 3600
_MAX_VALUES_IN_MEMORY = 2**25  # a larger matrix would be copied to every worker, which needs only its fold's rows
_COST_SAMPLE_SIZE = 16


@dataclass(frozen=True)
class Dataset:
    """One row per variant of a segment. The rows that are predicted precede the augmented rows.

    Attributes
    ----------
    utterances, recording_infos : sequences of length utterance_count
        The readable utterances and their metadata. An utterance without speech is included, and has no rows.
    unreadable : sequence of (Utterance, DataIssue)
    segments : sequence of length row_count
    utterance_indices : ndarray of shape (row_count,)
    is_augmented : ndarray of shape (row_count,)
        Marks the rows that are used only for training.
    """

    extraction: Extraction
    utterances: Sequence[Utterance]
    recording_infos: Sequence[RecordingInfo]
    unreadable: Sequence[tuple[Utterance, DataIssue]]
    segments: Sequence[SegmentFeatures]
    utterance_indices: np.ndarray
    is_augmented: np.ndarray

    @classmethod
    def extract(cls, utterances: Sequence[Utterance], extraction: Extraction) -> Self:
        readable, infos, failures = [], [], []
        for utterance, info in zip(utterances, fill_cache(extraction, utterances), strict=True):
            if info.refusal and not info.refusal.is_model_error:
                failures.append((utterance, DataIssue(utterance.file, info.refusal.kind, info.refusal.reason)))
            else:
                readable.append(utterance)
                infos.append(info)
        rows = [
            (utterance_index, segment)
            for utterance_index, (utterance, info) in enumerate(zip(readable, infos, strict=True))
            for segment in extraction.list_variants(utterance, info)
            if segment.variant != DEGRADED
        ]
        variant_indices = np.array(
            [extraction.variant_selector.select_variants(row.info).index(row.variant) for _, row in rows], int
        )
        order = np.argsort(variant_indices, kind="stable")
        segments, indices = [rows[index][1] for index in order], np.array([rows[index][0] for index in order], int)
        return cls(extraction, readable, infos, failures, segments, indices, variant_indices[order] > 0)

    def preload(self) -> Self:
        """Load the features and find the duplicates now, so that all folds share them."""
        self.features, self.duplicate_groups  # noqa: B018 - cached properties
        return self

    def extract_subset(self, variant_selector: VariantSelector, utterance_indices: np.ndarray) -> Self:
        """Return a dataset of some utterances, with the variants that another selector chooses."""
        extraction = replace(
            self.extraction, variant_selector=variant_selector, resources=self.extraction.resources.single_process
        )
        return self.extract([self.utterances[index] for index in utterance_indices], extraction)

    def with_features(self, keys: Collection[str]) -> Self:
        """Return the same rows with only the features of the extractors in `keys`, to send less to a worker."""
        subset = copy(self)
        vars(subset)["features"] = {key: values for key, values in self.features.items() if key in keys}
        return subset

    def find_rows(self, utterance_indices: np.ndarray, *, include_augmented: bool) -> np.ndarray:
        return np.flatnonzero(
            np.isin(self.utterance_indices, utterance_indices) & (include_augmented | ~self.is_augmented)
        )

    def select_features(self, rows: np.ndarray) -> dict[str, Any]:
        return {key: select_rows(values, rows) for key, values in self.features.items()}

    def sample_degraded_features(self, key: str, rows: np.ndarray) -> tuple[np.ndarray, CachedFeatures]:
        """Sample from `rows` by their audio alone. Return the indices into `rows`, and the degraded features."""
        ranks = np.array([compute_degradation_rank(self.segments[row].info) for row in rows])
        indices = np.flatnonzero(~self.is_augmented[rows])
        indices = indices[np.argsort(ranks[indices], kind="stable")[:DEGRADED_SEGMENT_COUNT]]
        degraded_rows = [
            (self.utterances[self.utterance_indices[row]], replace(self.segments[row], variant=DEGRADED))
            for row in rows[indices]
        ]
        (extractor,) = (extractor for extractor in self.extraction.extractors if extractor.key == key)
        return indices, CachedFeatures(self.extraction, extractor, degraded_rows)

    def collect_field(self, name: str) -> np.ndarray:
        """Return the field `name` of each utterance."""
        return np.array([getattr(utterance, name) for utterance in self.utterances], object)

    @cached_property
    def seconds(self) -> np.ndarray:
        """The duration of each row."""
        return np.array([segment.info.seconds for segment in self.segments])

    @cached_property
    def duplicate_groups(self) -> np.ndarray:
        """For each utterance, the index of its first duplicate, regardless of level, sampling rate and codec."""
        return find_copies(stack_signatures(self.recording_infos))

    @cached_property
    def features(self) -> dict[str, Any]:
        """A matrix or a sequence of frame matrices per extractor key. Large ones stay on disk."""
        features: dict[str, Any] = {}
        for extractor in self.extraction.extractors:
            stored = self._cached_features[extractor.key]
            if extractor.traits.gives == "frames":
                fits_in_memory = self.seconds.sum() < _MAX_SECONDS_IN_MEMORY
            else:
                fits_in_memory = len(stored) * len(stored.load_entry(0)["values"]) <= _MAX_VALUES_IN_MEMORY
            features[extractor.key] = stored.load() if fits_in_memory else stored.restore_entries()
        return features

    @property
    def costs(self) -> dict[str, float]:
        """Per extractor key, the median CPU seconds that extraction took per second of audio."""
        if not self.segments:
            return {}
        rows = range(0, len(self.segments), math.ceil(len(self.segments) / _COST_SAMPLE_SIZE))
        return {
            key: float(np.median([stored.load_entry(row)["cost"] for row in rows]))
            for key, stored in self._cached_features.items()
        }

    @property
    def _cached_features(self) -> dict[str, CachedFeatures]:
        rows = [
            (self.utterances[index], segment)
            for index, segment in zip(self.utterance_indices, self.segments, strict=True)
        ]
        extraction = self.extraction
        return {extractor.key: CachedFeatures(extraction, extractor, rows) for extractor in extraction.extractors}
