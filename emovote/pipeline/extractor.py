"""Apply a recipe's extractor to speech segments, and store the features in the cache."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from emovote.audio.clip import SAMPLING_RATE
from emovote.audio.dsp import augmentation
from emovote.audio.segmentation.segments import SegmentInfo, SpeechSegment
from emovote.core.contracts import Traits
from emovote.core.errors import EmovoteError
from emovote.core.runtime.versions import get_library_versions
from emovote.core.storage.state import State
from emovote.corpus.records import Utterance
from emovote.pipeline.cache import Cache, compute_cache_key
from emovote.recipes.recipe import Step

# What an extractor with `extract_segment` may list in `cache_inputs`. By default its cache key has all of them.
CACHE_INPUTS = ("samples", "times", "utterance")


@dataclass
class SegmentFeatures:
    """One variant of a segment and its `features`, by extractor key. `samples` are released after extraction.

    `variant` is None if the model rejects the segment. `utterance` is set only if an extractor has `extract_segment`.
    """

    info: SegmentInfo
    variant: str | None
    utterance: Utterance | None = None
    samples: np.ndarray | None = None
    features: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class FeatureExtractor:
    """An extractor that is cheap to send to a worker. With a `cache`, features go there and not into the segments."""

    key: str
    name: str
    traits: Traits
    function: Callable[[Sequence[SpeechSegment]], list[np.ndarray]]
    receives_segments: bool
    cache_inputs: tuple[str, ...]
    cache: Cache | None
    settings_key: str

    @classmethod
    def from_step(cls, step: Step, device: str, cache: Cache | None) -> Self:
        component = step.build_component(device=device)
        receives_segments = hasattr(component, "extract_segment")
        cache_inputs = tuple(getattr(component, "cache_inputs", CACHE_INPUTS)) if receives_segments else ("samples",)
        if not cache_inputs or not set(cache_inputs) <= set(CACHE_INPUTS):
            raise EmovoteError(f"{step.name}: cache_inputs must list some of {CACHE_INPUTS}; got {cache_inputs}.")
        if receives_segments:
            function = partial(_apply_to_each, component.extract_segment)
        elif hasattr(component, "as_function"):
            function = partial(_apply_to_samples, partial(_apply_to_each, component.as_function()))
        else:
            function = partial(_apply_to_samples, component.extract_batch)
        settings_key = compute_cache_key(step.get_cache_identity(device), cache_inputs) if cache else ""
        return cls(step.key, step.name, step.traits, function, receives_segments, cache_inputs, cache, settings_key)

    def fill_features(self, batch: Sequence[SegmentFeatures]) -> None:
        """Extract the features of the segments that lack them."""
        pending = [segment for segment in batch if self.needs_extraction(segment)]
        for segment, entry in zip(pending, self.compute(pending), strict=True):
            if not self.cache:
                segment.features[self.key] = entry["values"]

    def compute(self, batch: Sequence[SegmentFeatures]) -> list[State]:
        """Return one cache entry per segment, with its `values` and a `cost` in CPU seconds per second of audio."""
        inputs = [SpeechSegment(row.info, row.samples, row.utterance) for row in batch if row.samples is not None]
        if not inputs:
            return []
        start_time = time.process_time()
        outputs = self.function(inputs)
        cost = (time.process_time() - start_time) * SAMPLING_RATE / sum(len(segment.samples) for segment in inputs)
        entries = [{"values": np.ascontiguousarray(values), "cost": cost} for values in outputs]
        if self.cache:
            for segment, entry in zip(batch, entries, strict=True):
                self.cache.put(self.name, self._compute_entry_key(segment), entry)
        return entries

    def needs_extraction(self, segment: SegmentFeatures) -> bool:
        if segment.variant is None:
            return False
        if self.cache:
            return not self.cache.has_entry(self.name, self._compute_entry_key(segment))
        return self.key not in segment.features

    def read_entry(self, segment: SegmentFeatures) -> State | None:
        return self.cache.get(self.name, self._compute_entry_key(segment)) if self.cache else None

    def stack_features(self, rows: Sequence[np.ndarray]) -> Any:
        """Return the input of a recipe's next step: a list of frame matrices, or one float32 matrix."""
        return list(rows) if self.traits.gives == "frames" else np.array(rows, np.float32)

    def _compute_entry_key(self, segment: SegmentFeatures) -> str:
        return compute_cache_key(self.settings_key, _identify_inputs(segment, self.cache_inputs))


def identify_segment(segment: SegmentFeatures) -> list[Any]:
    """Return everything that any extractor's features of `segment` depend on, for the cache keys of later steps."""
    return _identify_inputs(segment, CACHE_INPUTS if segment.utterance else ("samples",))


def identify_utterance(utterance: Utterance) -> list[Any]:
    """Return the utterance's part of a cache key."""
    location = [utterance.file, utterance.start, utterance.end, utterance.channel, utterance.track]
    return [utterance.id, utterance.corpus, utterance.speaker, *location, dict(utterance.columns)]


def _identify_inputs(segment: SegmentFeatures, cache_inputs: Sequence[str]) -> list[Any]:
    info = segment.info
    identity: list[Any] = []
    if "samples" in cache_inputs:
        identity += [
            info.digest,
            *([segment.variant, augmentation.VERSION, get_library_versions("av")] if segment.variant else []),
        ]
    if "times" in cache_inputs:
        identity += [info.start, info.end, info.channel, info.speaker]
    if "utterance" in cache_inputs and segment.utterance:
        identity += identify_utterance(segment.utterance)
    return identity


def _apply_to_each(function: Callable[[Any], np.ndarray], inputs: Sequence[Any]) -> list[np.ndarray]:
    return [function(item) for item in inputs]


def _apply_to_samples(
    function: Callable[[Sequence[np.ndarray]], list[np.ndarray]], segments: Sequence[SpeechSegment]
) -> list[np.ndarray]:
    return function([segment.samples for segment in segments])
