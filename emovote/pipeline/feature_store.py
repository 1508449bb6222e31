"""Fill the cache with a corpus's features, decoding each utterance once, and read them back on demand."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from emovote.audio.clip import Clip
from emovote.audio.dsp.augmentation import apply_augmentation
from emovote.audio.segmentation.reader import READER_VERSION, SegmentReader
from emovote.audio.segmentation.segments import RecordingInfo, deserialize_recording_info, serialize_recording_info
from emovote.core.errors import EmovoteError
from emovote.core.runtime.process import limit_blas_threads
from emovote.core.runtime.progress import track_progress
from emovote.core.runtime.versions import get_library_versions
from emovote.core.storage.files import compute_file_digest
from emovote.core.storage.state import State
from emovote.corpus.records import Utterance
from emovote.pipeline.cache import compute_cache_key
from emovote.pipeline.extraction import Extraction
from emovote.pipeline.extractor import FeatureExtractor, SegmentFeatures, identify_utterance
from emovote.pipeline.resources import Resources

_RECORDING_NAMESPACE = "audio"
_TRANSIENT_REJECTIONS = ("missing", "unreadable")


def count_uncached_recordings(resources: Resources, utterance_count: int) -> int:
    """Return a lower bound of the number of utterances that are not cached. It needs no recipe and reads no audio."""
    return utterance_count - resources.cache.count_entries(_RECORDING_NAMESPACE, utterance_count)


def fill_cache(extraction: Extraction, utterances: Sequence[Utterance]) -> list[RecordingInfo]:
    """Return each utterance's metadata. Only utterances whose metadata or features are not cached are decoded."""
    store, get_file_version = extraction.resources.cache, cache(_FileVersion.from_path)
    # Utterances with the same audio are decoded once, unless an extractor distinguishes them.
    keys = [
        (
            _compute_recording_key(utterance.clip, extraction, get_file_version),
            compute_cache_key(identify_utterance(utterance)) if extraction.needs_utterances else "",
        )
        for utterance in utterances
    ]
    infos, pending = {}, {}
    for key, utterance in zip(keys, utterances, strict=True):
        if entry := store.get(_RECORDING_NAMESPACE, key[0]):
            infos[key] = deserialize_recording_info(entry)
        if not entry or _needs_extraction(extraction, utterance, infos[key]):
            pending[key] = utterance
    new_infos = (recording.info for recording in extraction.extract_recordings(list(pending.values())))
    for key, info in zip(pending, track_progress("Extracting features", new_infos, len(pending)), strict=True):
        infos[key] = info
        if not (info.refusal and info.refusal.kind in _TRANSIENT_REJECTIONS):
            _validate_unchanged(pending[key].clip, get_file_version)
            store.put(_RECORDING_NAMESPACE, key[0], serialize_recording_info(info))
    return [infos[key] for key in keys]


class CachedFeatures(Sequence[np.ndarray]):
    """One extractor's features on disk. Each of the `rows` is an utterance and one variant of one of its segments.

    Indexing only reads the cache. `load_entry`, `load` and `restore_entries` decode audio if an entry is missing.
    """

    def __init__(
        self, extraction: Extraction, extractor: FeatureExtractor, rows: Sequence[tuple[Utterance, SegmentFeatures]]
    ) -> None:
        self._extraction, self._extractor, self.rows = extraction, extractor, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        """Return one row for an integer. Several indices give a matrix, or for frames another view of the cache."""
        if isinstance(index, int | np.integer):
            return self._read_entry(int(index))["values"]
        subset = CachedFeatures(self._extraction, self._extractor, [self.rows[i] for i in np.arange(len(self))[index]])
        if self._extractor.traits.gives == "frames":
            return subset
        return _stack_vectors(subset._read_entry, len(subset), len(self[0]))

    def load(self) -> Any:
        """Return all rows in memory: a matrix, or a list of frame matrices."""
        if self._extractor.traits.gives == "frames":
            return [self.load_entry(index)["values"] for index in range(len(self))]
        return _stack_vectors(self.load_entry, len(self), len(self.load_entry(0)["values"]))

    def restore_entries(self) -> Self:
        """Ensure that every row is in the cache and intact, so that indexing succeeds."""
        for index in range(len(self)):
            self.load_entry(index)
        return self

    def load_entry(self, index: int) -> State:
        """Return a cache entry, and recompute it if it was never written, is damaged, or was pruned."""
        utterance, row = self.rows[index]
        if entry := self._extractor.read_entry(row):
            return entry
        for segment in SegmentReader(utterance.clip, self._extraction.segmentation):
            if segment.info.digest == row.info.digest:
                samples = apply_augmentation(row.variant or "", segment.samples)
                with limit_blas_threads():
                    return self._extractor.compute([SegmentFeatures(row.info, row.variant, row.utterance, samples)])[0]
        raise _make_changed_file_error(utterance.clip)

    def _read_entry(self, index: int) -> State:
        utterance, row = self.rows[index]
        if entry := self._extractor.read_entry(row):
            return entry
        raise EmovoteError(
            f"{utterance.file}: its features were deleted from the cache while in use. Run the command again; "
            "if other commands share the cache, raise EMOVOTE_CACHE_GB."
        )


@dataclass(frozen=True)
class _FileVersion:
    """`stamp` is the size and the modification time. An unreadable file has its path as `digest`."""

    digest: str
    stamp: tuple[int, int] | None

    @classmethod
    def from_path(cls, path: str) -> "_FileVersion":
        stamp = _read_file_stamp(path)
        if stamp:
            with suppress(OSError):  # decoding will report the cause
                return cls(compute_file_digest(path), stamp)
        return cls(path, stamp)


def _stack_vectors(get_entry: Callable[[int], State], row_count: int, column_count: int) -> np.ndarray:
    matrix = np.empty((row_count, column_count), np.float32)
    for index in range(row_count):
        matrix[index] = get_entry(index)["values"]
    return matrix


def _read_file_stamp(path: str) -> tuple[int, int] | None:
    if not os.path.isfile(path):  # noqa: PTH113 - it never raises. Opening a pipe or a device could block forever.
        return None
    status = Path(path).stat()
    return status.st_size, int(status.st_mtime)


def _compute_recording_key(clip: Clip, extraction: Extraction, get_file_version: Callable[[str], _FileVersion]) -> str:
    if isinstance(clip.source, bytes):
        content: Any = hashlib.sha256(clip.source).hexdigest()
    elif isinstance(clip.source, tuple):
        samples, sampling_rate = np.ascontiguousarray(clip.source[0]), clip.source[1]
        content = [hashlib.sha256(samples.data).hexdigest(), samples.dtype.str, samples.shape, int(sampling_rate)]
    else:
        # The suffix determines how a headerless file is decoded.
        content = [get_file_version(clip.name).digest, Path(clip.name).suffix.lower()]
    settings = [
        READER_VERSION,
        extraction.segmentation.cache_identity,
        get_library_versions("av", "numpy", "onnxruntime"),
    ]
    return compute_cache_key(content, clip.start, clip.end, clip.channel, clip.track, settings)


def _needs_extraction(extraction: Extraction, utterance: Utterance, info: RecordingInfo) -> bool:
    segments = extraction.list_variants(utterance, info)
    return any(extractor.needs_extraction(segment) for segment in segments for extractor in extraction.extractors)


def _validate_unchanged(clip: Clip, get_file_version: Callable[[str], _FileVersion]) -> None:
    """Raise if the file has changed, since its metadata would be cached under the old digest."""
    if isinstance(clip.source, str) and get_file_version(clip.source).stamp != _read_file_stamp(clip.source):
        raise _make_changed_file_error(clip)


def _make_changed_file_error(clip: Clip) -> EmovoteError:
    return EmovoteError(f"{clip.name}: the file changed while it was being used. Run the command again.")
