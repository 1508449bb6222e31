"""Encoders in ONNX Runtime. A graph is built once, cached on disk, and verified each time that it is opened."""

import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from joblib import cpu_count

from emovote.features.encoders.base import GraphFamily
from emovote.features.encoders.store import build_write_error, get_store_directory, lock_directory

_GRAPH_VERSION = 2  # increment it when the graph changes, to invalidate cached graphs
_GRAPH_FILE, _WEIGHTS_FILE, _CHECKSUM_FILE = "network.onnx", "network.weights", "crc32"


class OnnxNetwork:
    """Each clip runs separately on one thread, so neither its batch nor the core count can change its result."""

    def __init__(self, family: GraphFamily, layer_count: int, *, int8: bool) -> None:
        self._family, self._layer_count, self._int8 = family, layer_count, int8
        try:
            self._session = _open_session(self._ensure_cached_graph())
        except OSError:  # the store is read-only, as in many containers
            self._session = self._open_temporary_session()

    def pool_clips(self, clips: Sequence[np.ndarray], statistics: Sequence[str]) -> np.ndarray:
        with ThreadPoolExecutor(_get_thread_count()) as executor:
            return np.stack(list(executor.map(partial(self._pool_clip, statistics), clips)))

    def _pool_clip(self, statistics: Sequence[str], samples: np.ndarray) -> np.ndarray:
        return np.concatenate(self._session.run(statistics, self._family.build_inputs([samples])), axis=None)

    def _ensure_cached_graph(self) -> Path:
        """Return the directory of the cached graph, which is built first if it is missing or corrupt."""
        identity = json.dumps([self._family.checkpoint.checksum, *self._family.graph_settings, _GRAPH_VERSION])
        key, precision = hashlib.sha256(identity.encode()).hexdigest()[:24], "int8" if self._int8 else "float32"
        directory = get_store_directory() / "networks" / f"{key}-{self._layer_count}-{precision}"
        if not _is_intact(directory):
            with lock_directory(directory):
                if not _is_intact(directory):  # another process may have built it while this one waited for the lock
                    self._build_graph(directory)
        return directory

    def _open_temporary_session(self) -> onnxruntime.InferenceSession:
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                self._build_graph(Path(directory))
                return _open_session(Path(directory))
        except OSError as error:
            raise build_write_error(get_store_directory(), "the encoder's ONNX graph", error) from None

    def _build_graph(self, directory: Path) -> None:
        from emovote.features.encoders.onnx_graph import write_graph

        # Another process may have these files memory-mapped, so they are unlinked and not overwritten.
        for name in (_CHECKSUM_FILE, _GRAPH_FILE, _WEIGHTS_FILE):
            (directory / name).unlink(missing_ok=True)
        write_graph(
            directory / _GRAPH_FILE, directory / _WEIGHTS_FILE, self._family, self._layer_count, int8=self._int8
        )
        (directory / _CHECKSUM_FILE).write_bytes(_compute_crc32(directory))


def _is_intact(directory: Path) -> bool:
    with suppress(OSError):
        return (directory / _CHECKSUM_FILE).read_bytes() == _compute_crc32(directory)
    return False


def _compute_crc32(directory: Path) -> bytes:
    """This detects corruption on disk, at a fraction of the cost of SHA-256."""
    checksum = 0
    for name in (_GRAPH_FILE, _WEIGHTS_FILE):
        with (directory / name).open("rb") as stream:
            for block in iter(partial(stream.read, 2**20), b""):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}".encode()


def _open_session(directory: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # it would cache an allocation plan for every clip length
    # In the default order, every layer's activations stay in memory until the last layer has run.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    return onnxruntime.InferenceSession(str(directory / _GRAPH_FILE), options, ["CPUExecutionProvider"])


def _get_thread_count() -> int:
    """Return the core count, capped by OMP_NUM_THREADS, which torch also honors and joblib sets in its workers."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(limit), cpu_count()) if limit.isdecimal() and int(limit) else cpu_count()
