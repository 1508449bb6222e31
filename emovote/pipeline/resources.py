"""Run tasks in threads, in processes or on a Dask cluster, all through joblib."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, TypeVar

from joblib import Parallel, cpu_count, delayed, parallel_config

from emovote.core.errors import EmovoteError, require_extra
from emovote.core.runtime.device import validate_device_name
from emovote.core.runtime.process import SharedSetting, initialize_worker, limit_blas_threads
from emovote.core.runtime.progress import track_progress
from emovote.pipeline.cache import Cache

Item = TypeVar("Item")
Result = TypeVar("Result")
Tasks = Sequence[tuple[Any, ...]]
# "alone" runs tasks sequentially, for work that uses all cores by itself.
ExecutionMode = Literal["processes", "threads", "alone"]

_CLUSTER_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Resources:
    """The cache and the hardware of a command. They change no result, except for the device's rounding."""

    cache: Cache
    jobs: int = 1
    device: str = "auto"
    scheduler: str | None = None

    def map(self, function: Callable[..., Result], tasks: Tasks, mode: ExecutionMode, label: str = "") -> list[Result]:
        """Call `function(*task)` for each task, and return the results in order."""
        with _RESTART_WARNING_FILTER, limit_blas_threads():
            return list(track_progress(label, self.stream(function, tasks, mode), len(tasks)))

    def stream(self, function: Callable[..., Result], tasks: Tasks, mode: ExecutionMode) -> Iterator[Result]:
        """Like `map`, but yield each result as it is ready. The tasks do not wait for the consumer."""
        calls = (delayed(_run_task)(function, task) for task in tasks)
        try:
            with self._configure_backend("alone" if len(tasks) < 2 else mode):
                # Without max_nbytes, joblib would pass large arrays through pickles on disk.
                yield from Parallel(batch_size=1, return_as="generator", max_nbytes=None)(calls)
        except BrokenExecutor:
            raise EmovoteError(
                "A worker process died, perhaps for lack of memory. Finished work is cached: "
                "run the command again, with a lower `jobs` if necessary."
            ) from None

    @contextmanager
    def start_workers(self, module_names: Sequence[str]) -> Iterator[None]:
        """Let the worker processes start and import `module_names` while the body runs. Later calls reuse them."""
        with self._configure_backend("processes"):
            calls = (delayed(_import_modules)(module_names) for _ in range(self.jobs))
            pending = Parallel(batch_size=1, return_as="generator", max_nbytes=None)(calls)
        try:
            yield
        finally:
            with suppress(BrokenExecutor):  # the first real task reports a worker that cannot start
                list(pending)

    @property
    def single_process(self) -> "Resources":
        return Resources(self.cache, 1, self.device)

    def _configure_backend(self, mode: ExecutionMode) -> AbstractContextManager[Any]:
        if self.scheduler:
            return _connect_to_cluster(self.scheduler)
        if mode == "processes":
            return parallel_config("loky", n_jobs=self.jobs, initializer=initialize_worker, initargs=(os.getpid(),))
        return parallel_config("threading", n_jobs=self.jobs if mode == "threads" else 1)


@contextmanager
def open_resources(jobs: int | None = None, device: str = "auto", scheduler: str | None = None) -> Iterator[Resources]:
    """Validate a command's options, and prune the cache to its size limit afterwards."""
    validate_device_name(device)
    if jobs is not None and jobs < 1 and jobs != -1:
        raise EmovoteError(f"`jobs` must be 1 or more; got {jobs}. Omit it to use every core.")
    if scheduler:
        require_extra("dask", "`scheduler`")
    cache, start_time = Cache.from_environment(), time.time()
    try:
        yield Resources(cache, cpu_count() if jobs in (None, -1) else jobs, device, scheduler)
    finally:
        if cache.has_grown_since(start_time):
            cache.prune()


def split_into_chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[None]:
    from distributed import Client, KilledWorker  # an optional extra

    try:
        client = Client(address, timeout=_CLUSTER_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise EmovoteError(f"{address}: no Dask scheduler responds at this address ({error}).") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=6 * _CLUSTER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise EmovoteError(f"{address}: the scheduler has no workers. Start one with 'dask worker'.") from None
        # With n_jobs=1, joblib would run the tasks in this process.
        jobs = max(2, sum(client.nthreads().values()))
        try:
            with parallel_config("dask", n_jobs=jobs):
                yield
        except KilledWorker as error:
            raise EmovoteError(
                f"{address}: a task repeatedly killed its worker, perhaps for lack of memory ({error})."
            ) from None


def _import_modules(module_names: Sequence[str]) -> None:
    for name in module_names:
        import_module(name)


def _run_task(function: Callable[..., Result], task: tuple[Any, ...]) -> Result:
    with limit_blas_threads():
        return function(*task)


@contextmanager
def _suppress_restart_warnings() -> Iterator[None]:
    """Suppress joblib's harmless warning when it restarts a worker that has grown by 300 MB, as in training a fold."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        yield


_RESTART_WARNING_FILTER = SharedSetting(_suppress_restart_warnings)
