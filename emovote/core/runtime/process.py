"""Process-wide settings. A library call restores them; only the command line and workers change them permanently."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt parameter numbers
_PARENT_CHECK_SECONDS = 0.5
_thread_state = threading.local()


class SharedSetting:
    """A reference-counted context: the first thread to enter applies the setting, and the last to exit restores it.

    With a save and restore per thread, overlapping calls would restore each other's value permanently.
    """

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._setting = setting
        self._lock = threading.Lock()
        self._reference_count = 0
        self._exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._exit_stack.enter_context(self._setting())
            self._reference_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._exit_stack.close()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to 1 thread. Its summation order depends on the thread count, and results must not."""
    import scipy.linalg  # noqa: F401 - its own BLAS must be loaded to be limited

    if getattr(_thread_state, "is_limited", False):
        yield
        return
    # Some builds have one limit for the whole process, and others one for each thread that calls them.
    with _PROCESS_WIDE_LIMIT, _limit_blas():
        _thread_state.is_limited = True
        try:
            yield
        finally:
            _thread_state.is_limited = False


def _limit_blas() -> AbstractContextManager[Any]:
    return _get_threadpool_controller(len(sys.modules)).limit(limits=1, user_api="blas")


@lru_cache(maxsize=1)
def _get_threadpool_controller(module_count: int) -> Any:
    """Return the controller, cached by the module count: a scan takes milliseconds, and only imports add libraries."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def _limit_blas_from_one_thread() -> Iterator[None]:
    """Set and restore the limit in a dedicated thread: only the thread that set OpenBLAS's limit can restore it."""
    limit = ExitStack()
    with ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(lambda: limit.enter_context(_limit_blas())).result()
            yield
        finally:
            executor.submit(limit.close).result()


_PROCESS_WIDE_LIMIT = SharedSetting(_limit_blas_from_one_thread)


def configure_allocator() -> None:
    """Make glibc retain 256 MB of freed memory. Page faults otherwise take up to half the time of array code."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        library.mallopt(_TRIM_THRESHOLD, 256 * 2**20)


def configure_process() -> None:
    """Configure the command line's process or a worker. Call it before any heavy import."""
    gc.set_threshold(100_000)  # at the default, collecting takes a sixth of the time that imports take
    atexit.register(gc.freeze)  # the last collections would walk all that was imported, for nothing
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # further threads get no work, but spin for a while when they start
    configure_allocator()


def initialize_worker(parent_pid: int) -> None:
    """Configure a worker process, and make it exit when the process `parent_pid` exits or is killed."""
    configure_process()
    threading.Thread(target=_monitor_parent, args=(parent_pid,), daemon=True).start()


def _monitor_parent(parent_pid: int) -> None:
    """Poll the parent itself: on Windows, `os.getppid()` does not change when the parent exits."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)
