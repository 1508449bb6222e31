"""The state that all routes share: the model, the limits and the thread pools."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event
from typing import Any, TypeVar

from joblib import cpu_count

from emovote.inference.model import Model

Result = TypeVar("Result")


@dataclass(frozen=True)
class Limits:
    """Resource limits. `upload_*` apply per request; `requests` and `streams` are concurrency limits."""

    upload_bytes: int = 256 * 2**20
    upload_seconds: float = 3600
    upload_files: int = 100
    requests: int = 16
    streams: int = 32
    message_bytes: int = 2**20
    idle_seconds: float = 60
    min_bytes_per_second: int = 500
    grace_seconds: float = 5


class ServerBusyError(Exception):
    """The server is at capacity or shutting down, and the client should retry later."""


class WorkerPool:
    """One thread per core, shared by at most `capacity` clients. Use it only from the event loop."""

    def __init__(self, capacity: int, client_kind: str) -> None:
        self._capacity, self._client_kind = capacity, client_kind
        self._executor = ThreadPoolExecutor(cpu_count(), f"emovote-{client_kind}")
        self.active_count = 0

    def check_capacity(self) -> None:
        if self.active_count >= self._capacity:
            raise ServerBusyError(
                f"The server is busy with {self._capacity} {self._client_kind}. Try again in a moment."
            )

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        self.check_capacity()
        self.active_count += 1
        try:
            yield
        finally:
            self.active_count -= 1

    async def run_in_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` in a thread. The caller must hold a slot."""
        return await asyncio.wrap_future(self._executor.submit(function, *arguments))

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Acquire a slot, or raise `ServerBusyError`, and call `function` in a thread."""
        with self.acquire_slot():
            return await self.run_in_thread(function, *arguments)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class Service:
    """The model and its thread pools. The threads use all cores, so load `model` with `jobs=1`.

    Streams have their own pool, so that a long upload does not delay them. `stopping` is set when the shutdown's
    grace period has elapsed.
    """

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.request_pool = WorkerPool(limits.requests, "requests")
        self.stream_pool = WorkerPool(limits.streams, "streams")
        self.stopping = Event()

    def close(self) -> None:
        self.request_pool.close()
        self.stream_pool.close()
