"""Extract the features of utterances in batches that span recordings, in worker processes where that is faster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Generic, Self, TypeVar

import numpy as np

from emovote.audio.clip import Clip
from emovote.audio.dsp.augmentation import apply_augmentation
from emovote.audio.segmentation.conversation import ConversationReader
from emovote.audio.segmentation.reader import SegmentReader
from emovote.audio.segmentation.segmenter import Segmentation
from emovote.audio.segmentation.segments import RecordingInfo, SpeechSegment
from emovote.core.runtime.process import limit_blas_threads
from emovote.corpus.records import Utterance
from emovote.pipeline.extractor import FeatureExtractor, SegmentFeatures
from emovote.pipeline.resources import Resources, split_into_chunks
from emovote.pipeline.variants import VariantSelector
from emovote.recipes.recipe import Step

Item = TypeVar("Item")
NewItem = TypeVar("NewItem")
# None stands for a recording whose result is too large to send back.
_WorkerResult = tuple[list[SegmentFeatures], RecordingInfo] | None

_MIN_UTTERANCES_FOR_WORKERS, _MIN_SECONDS_FOR_WORKERS = 64, 100
_UTTERANCES_PER_TASK, _SEGMENTS_PER_TASK, _TASKS_PER_WORKER = 12, 6, 12
_MAX_WORKER_RESULT_SECONDS = 60
# Batches start small, so that the first prediction has low latency.
_FIRST_BATCH_SECONDS, _BATCH_SECONDS = 10, 150
_MAX_BATCH_ITEMS = 1000


class RecordingResults(Generic[Item]):
    """The results of one stage for one utterance, which are computed lazily. Iterate over it once.

    Consume it before advancing to the next utterance's results, as with `itertools.groupby`.
    """

    def __init__(self, utterance: Utterance, items: Iterable[Item], get_info: Callable[[], RecordingInfo]) -> None:
        self.utterance, self._items, self._get_info = utterance, iter(items), get_info

    def __iter__(self) -> Iterator[Item]:
        return self._items

    @cached_property
    def info(self) -> RecordingInfo:
        """The recording's metadata, such as its duration. Accessing it discards the items that remain."""
        self.discard_items()
        info = self._get_info()
        del self._get_info  # releases the reader's buffers
        return info

    def discard_items(self) -> None:
        deque(self._items, maxlen=0)

    def with_items(self, items: Iterable[NewItem]) -> "RecordingResults[NewItem]":
        """Return the results of the next stage for the same recording."""
        return RecordingResults(self.utterance, items, lambda: self.info)


@dataclass
class _BatchSlice:
    """The consecutive segments of one recording in one batch."""

    recording: RecordingResults[SegmentFeatures]
    segments: list[SegmentFeatures] = field(default_factory=list)
    is_last: bool = False


@dataclass(frozen=True)
class Extraction:
    """The segmentation, variants and extractors of a recipe. With `cached`, features go into the cache."""

    segmentation: Segmentation
    variant_selector: VariantSelector
    extractors: tuple[FeatureExtractor, ...]
    resources: Resources
    cached: bool
    needs_utterances: bool

    @classmethod
    def from_steps(
        cls,
        segmentation: Segmentation,
        variant_selector: VariantSelector,
        steps: Iterable[Step],
        resources: Resources,
        *,
        cached: bool,
    ) -> Self:
        cache = resources.cache if cached else None
        extractors = tuple(FeatureExtractor.from_step(step, resources.device, cache) for step in steps)
        needs_utterances = any(extractor.receives_segments for extractor in extractors)
        return cls(segmentation, variant_selector, extractors, resources, cached, needs_utterances)

    def extract_recordings(self, utterances: Sequence[Utterance]) -> Iterator[RecordingResults[SegmentFeatures]]:
        """Yield the features of each utterance in order. Memory holds a few batches, whatever the input's size."""
        is_large = self.resources.jobs > 1 and len(utterances) >= _MIN_UTTERANCES_FOR_WORKERS
        if is_large or self.resources.scheduler:
            return self._extract_in_batches(self._read_in_workers(utterances))
        return self._extract_in_batches(map(self.read_recording, utterances))

    def read_recording(self, utterance: Utterance, clip: Clip | None = None) -> RecordingResults[SegmentFeatures]:
        """Return the variants of the utterance's segments, with samples and without features."""
        clip = clip or utterance.clip
        if utterance.is_conversation:
            reader: SegmentReader = ConversationReader(
                clip, self.segmentation, by_channel=utterance.by_channel, turns=utterance.turns
            )
        else:
            reader = SegmentReader(clip, self.segmentation)
        variants = (variant for segment in reader for variant in self.create_variants(segment, utterance))
        return RecordingResults(utterance, variants, lambda: reader.info)

    def create_variants(self, segment: SpeechSegment, utterance: Utterance) -> list[SegmentFeatures]:
        """Return each variant of `segment`, or one item whose `variant` is None if the segment is rejected."""
        context = self._get_context(utterance)
        variants = self.variant_selector.select_variants(segment.info)
        if not variants:
            return [SegmentFeatures(segment.info, None)]
        return [
            SegmentFeatures(segment.info, variant, context, apply_augmentation(variant, segment.samples))
            for variant in variants
        ]

    def list_variants(self, utterance: Utterance, recording: RecordingInfo) -> list[SegmentFeatures]:
        """Return the variants of a recording's segments without samples, which suffices for cache lookups."""
        context = self._get_context(utterance)
        return [
            SegmentFeatures(info, variant, context)
            for info in recording.segments
            for variant in self.variant_selector.select_variants(info)
        ]

    def extract_batch(self, batch: Sequence[SegmentFeatures]) -> None:
        """Fill in the features of `batch`, and release its samples."""
        pending = [segment for segment in batch if segment.samples is not None]
        if not pending:
            return
        self._extract_in_workers(pending)
        _fill_features(self.extractors, pending)
        for segment in pending:
            segment.samples = None

    def _get_context(self, utterance: Utterance) -> Utterance | None:
        """Return what extractors receive as the utterance. It omits in-memory audio, since it is sent to workers."""
        return replace(utterance, audio=None) if self.needs_utterances else None

    @property
    def _parallel_extractors(self) -> tuple[FeatureExtractor, ...]:
        """An exclusive extractor uses all cores of a machine, so it is distributed only over a cluster."""
        if self.resources.scheduler:
            return self.extractors
        return tuple(extractor for extractor in self.extractors if not extractor.traits.exclusive)

    def _extract_in_batches(
        self, recordings: Iterable[RecordingResults[SegmentFeatures]]
    ) -> Iterator[RecordingResults[SegmentFeatures]]:
        def iter_slices() -> Iterator[_BatchSlice]:
            for batch in _iter_batches(recordings):
                self.extract_batch([segment for batch_slice in batch for segment in batch_slice.segments])
                yield from batch

        slices = iter_slices()
        for first_slice in slices:
            recording = first_slice.recording.with_items(_join_slices(first_slice, slices))
            yield recording
            recording.discard_items()

    def _extract_in_workers(self, batch: Sequence[SegmentFeatures]) -> None:
        """Distribute the segments of a long recording, which only this process decodes."""
        extractors = self._parallel_extractors
        pending = [segment for segment in batch if any(extractor.needs_extraction(segment) for extractor in extractors)]
        if self.resources.jobs > 1 and sum(segment.info.seconds for segment in pending) >= _MIN_SECONDS_FOR_WORKERS:
            tasks = [(extractors, chunk) for chunk in split_into_chunks(pending, _SEGMENTS_PER_TASK)]
            results = chain.from_iterable(self.resources.map(_fill_features, tasks, "processes"))
            for segment, features in zip(pending, results, strict=True):
                segment.features = features

    def _read_in_workers(self, utterances: Sequence[Utterance]) -> Iterator[RecordingResults[SegmentFeatures]]:
        if not self.cached:  # the first predictions do not wait for the workers to start
            yield from map(self.read_recording, utterances[:_UTTERANCES_PER_TASK])
            utterances = utterances[_UTTERANCES_PER_TASK:]
        for utterance, result in zip(utterances, self._iter_worker_results(utterances), strict=True):
            yield wrap_results(utterance, *result) if result else self.read_recording(utterance)

    def _iter_worker_results(self, utterances: Sequence[Utterance]) -> Iterator[_WorkerResult]:
        keep_samples = len(self._parallel_extractors) < len(self.extractors)
        worker = replace(self, extractors=self._parallel_extractors, resources=self.resources.single_process)
        inputs = [(utterance, _resolve_clip_path(utterance.clip)) for utterance in utterances]
        tasks = [(chunk, keep_samples) for chunk in split_into_chunks(inputs, _UTTERANCES_PER_TASK)]
        if self.cached and not keep_samples:
            yield from chain.from_iterable(self.resources.stream(worker._run_task, tasks, "processes"))
            return
        # Results with features or samples are large, so only a window of tasks runs ahead of the consumer.
        for window in split_into_chunks(tasks, _TASKS_PER_WORKER * self.resources.jobs):
            yield from chain.from_iterable(self.resources.map(worker._run_task, window, "processes"))

    def _run_task(self, inputs: Sequence[tuple[Utterance, Clip]], keep_samples: bool) -> list[_WorkerResult]:
        return [self._extract_recording(self.read_recording(*item), keep_samples) for item in inputs]

    def _extract_recording(self, recording: RecordingResults[SegmentFeatures], keep_samples: bool) -> _WorkerResult:
        """Extract one recording in a worker. With `keep_samples`, the parent process applies further extractors."""
        if keep_samples or not self.cached:
            segments = []
            for segment in recording:
                if segment.info.end > _MAX_WORKER_RESULT_SECONDS:
                    return None
                segments.append(segment)
            if keep_samples:
                _fill_features(self.extractors, segments)
                return segments, recording.info
            recording = recording.with_items(segments)
        return list(next(self._extract_in_batches([recording]))), recording.info


def start_extraction_workers(resources: Resources, utterance_count: int) -> AbstractContextManager[None]:
    """Start the local workers that extracting `utterance_count` uncached utterances will use, if any."""
    if resources.scheduler or resources.jobs == 1 or utterance_count < _MIN_UTTERANCES_FOR_WORKERS:
        return nullcontext()
    return resources.start_workers([__name__])


def wrap_results(utterance: Utterance, items: Iterable[Item], info: RecordingInfo) -> RecordingResults[Item]:
    """Return the results of a recording that has been read to its end."""
    return RecordingResults(utterance, items, lambda: info)


def _fill_features(
    extractors: Sequence[FeatureExtractor], batch: Sequence[SegmentFeatures]
) -> list[dict[str, np.ndarray]]:
    with limit_blas_threads():
        for extractor in extractors:
            extractor.fill_features(batch)
    return [segment.features for segment in batch]


def _iter_batches(recordings: Iterable[RecordingResults[SegmentFeatures]]) -> Iterator[list[_BatchSlice]]:
    """End each batch before a segment, so that the end of a recording is known together with its last segment."""
    batch: list[_BatchSlice] = []
    item_count, seconds, max_seconds = 0, 0.0, _FIRST_BATCH_SECONDS
    for recording in recordings:
        batch.append(_BatchSlice(recording))
        for segment in recording:
            is_rejected = segment.variant is None
            if (seconds >= max_seconds and not is_rejected) or item_count >= _MAX_BATCH_ITEMS:
                yield batch
                batch, item_count = [_BatchSlice(recording)], 0
                seconds, max_seconds = 0.0, min(3 * max_seconds, _BATCH_SECONDS)
            batch[-1].segments.append(segment)
            item_count += 1
            seconds += 0.0 if is_rejected else segment.info.seconds
        recording.info  # noqa: B018 - caching it releases the reader
        batch[-1].is_last = True
        item_count += 1
        if item_count >= _MAX_BATCH_ITEMS:
            yield batch
            batch, item_count, seconds = [], 0, 0.0
    yield batch


def _join_slices(batch_slice: _BatchSlice, later_slices: Iterator[_BatchSlice]) -> Iterator[SegmentFeatures]:
    yield from batch_slice.segments
    while not batch_slice.is_last:
        batch_slice = next(later_slices)
        yield from batch_slice.segments


def _resolve_clip_path(clip: Clip) -> Clip:
    """Make the path absolute, since a worker keeps the working directory in which it started."""
    return replace(clip, source=Path(clip.source).absolute()) if isinstance(clip.source, str) else clip
