"""Resampling, and conversion of sample formats."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import cast

import av
import av.filter
import numpy as np

from emovote.audio.io.interrupts import iter_interruptibly

# Chunks that fit in the CPU cache are resampled twice as fast as whole blocks, with identical output.
_CHUNK_SAMPLES = 1 << 14


def resample_blocks(blocks: Iterable[np.ndarray], sampling_rate: int, target_rate: int) -> Iterator[np.ndarray]:
    """Change the rate of a stream of mono float32 blocks."""
    if sampling_rate == target_rate:
        return iter(blocks)
    return iter_interruptibly(_iter_resampled(blocks, sampling_rate, target_rate))


def _iter_resampled(blocks: Iterable[np.ndarray], sampling_rate: int, target_rate: int) -> Iterator[np.ndarray]:
    resampler = Resampler(sampling_rate, target_rate)
    for block in blocks:
        yield from resampler.feed(block)
    yield from resampler.close()


class Resampler:
    """A streaming resampler of mono float32 blocks. The output does not depend on the block sizes."""

    def __init__(self, sampling_rate: int, target_rate: int) -> None:
        self.sampling_rate = sampling_rate
        self._resources = ExitStack()  # it also frees the graph of a resampler that is dropped without `close`
        self._graph = self._resources.enter_context(_open_filter_graph("flt", "mono", sampling_rate, target_rate))

    def feed(self, block: np.ndarray) -> list[np.ndarray]:
        for start in range(0, len(block), _CHUNK_SAMPLES):
            self._graph.push(_as_frame(block[start : start + _CHUNK_SAMPLES], self.sampling_rate))
        return list(_pull_samples(self._graph))

    def close(self) -> list[np.ndarray]:
        with self._resources:
            self._graph.push(None)
            return list(_pull_samples(self._graph))


def to_float32(samples: np.ndarray) -> np.ndarray:
    """Return float32 samples whose full scale is 1."""
    floats = samples.astype(np.float32, copy=False)
    if samples.dtype.kind == "f":
        return floats
    floats /= np.float32(2.0 ** (8 * samples.itemsize - 1))
    if samples.dtype.kind == "u":
        floats -= 1
    return floats


def extract_frame_samples(frame: av.AudioFrame) -> np.ndarray:
    """Return a frame's samples as float32, of shape (sample_count, channel_count)."""
    channels = frame.layout.nb_channels
    if channels <= 2 and frame.format.bits < 64:
        samples = to_float32(frame.to_ndarray())
        return samples.T if frame.format.is_planar else samples.reshape(-1, channels)
    # PyAV has no array for 64-bit integers, and its older versions miscount eight or more planes.
    with _open_filter_graph(frame.format.name, frame.layout.name, frame.sample_rate, frame.sample_rate) as graph:
        graph.push(frame)
        graph.push(None)
        return next(_pull_samples(graph)).reshape(-1, channels)


@contextmanager
def _open_filter_graph(
    sample_format: str, layout: str, sampling_rate: int, target_rate: int
) -> Iterator[av.filter.Graph]:
    """Yield the filter graph of `av.AudioResampler`, but single-threaded where PyAV allows it, and freed on exit."""
    graph = av.filter.Graph()
    if hasattr(graph, "threads"):
        graph.threads = 1
    try:
        graph.link_nodes(
            graph.add("abuffer", sample_fmt=sample_format, channel_layout=layout, sample_rate=str(sampling_rate)),
            graph.add("aformat", sample_fmts="flt", sample_rates=str(target_rate)),
            graph.add("abuffersink"),
        ).configure()
        yield graph
    finally:
        _release_filters(graph)


def _release_filters(graph: av.filter.Graph) -> None:
    """In some versions before PyAV 19, a graph and its filters hold each other until the cycle collector runs.

    The graph has no `close`, and keeps its filters in private lists and dicts.
    """
    for member in gc.get_referents(graph):
        if isinstance(member, list | dict):
            member.clear()


def _pull_samples(graph: av.filter.Graph) -> Iterator[np.ndarray]:
    chunks = []
    with suppress(BlockingIOError, EOFError):
        while True:
            chunks.append(cast(av.AudioFrame, graph.pull()).to_ndarray()[0])
    if chunks:
        yield np.concatenate(chunks)


def _as_frame(samples: np.ndarray, sampling_rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], format="flt", layout="mono")
    frame.sample_rate = sampling_rate
    return frame
