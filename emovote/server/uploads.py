"""Audio uploads, buffered in anonymous temporary files that are deleted when their request ends."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from threading import Event
from typing import BinaryIO, TypeVar, cast

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect

from emovote.audio.clip import AudioBlock, AudioReader, Clip, Format
from emovote.audio.decoding import iter_file_blocks
from emovote.audio.io.file_reader import format_duration_limit
from emovote.core.errors import AudioError, EmovoteError
from emovote.server.service import ServerBusyError, Service

Result = TypeVar("Result")

_MAX_MEMORY_BYTES = 2**20
_DEFAULT_NAME = "upload"


class _DecodingQuota:
    """Stops decoding when a request exceeds its duration limit, its client disconnects or the server stops."""

    def __init__(self, service: Service) -> None:
        self.limit_seconds, self._decoded_seconds = service.limits.upload_seconds, 0.0
        self.disconnected, self._stopping = Event(), service.stopping

    def consume_seconds(self, seconds: float) -> None:
        if self.disconnected.is_set():
            raise ClientDisconnect
        if self._stopping.is_set():
            raise ServerBusyError("The server is stopping.")
        self._decoded_seconds += seconds
        if self._decoded_seconds > self.limit_seconds:  # a small file can decode to hours, regardless of its header
            raise AudioError(
                "over a limit", f"one request may contain {format_duration_limit(self.limit_seconds)} of audio"
            )


@dataclass(eq=False)
class Upload(AudioReader):
    """An uploaded file. `name` comes from the client: it is returned in the rows and never used as a path."""

    name: str
    file: BinaryIO
    quota: _DecodingQuota
    charged_seconds: float = 0.0

    def iter_blocks(self, clip: Clip, audio_format: Format) -> Iterator[AudioBlock]:
        for block in iter_file_blocks(self.file, clip, audio_format, self.quota.limit_seconds):
            # Channel detection decodes a file more than once, and only new audio counts against the limit.
            end_seconds = max((block.position + len(block.samples)) / block.sampling_rate, self.charged_seconds)
            self.quota.consume_seconds(end_seconds - self.charged_seconds)
            self.charged_seconds = end_seconds
            yield block


async def process_uploads(
    service: Service, request: Request, name: str | None, function: Callable[[list[Upload]], Result]
) -> Result:
    """Receive the files of `request` and call `function` on them in a thread. Decoding stops on a disconnect."""
    quota = _DecodingQuota(service)
    service.request_pool.check_capacity()
    # The queue slot is taken only when the body is complete, so that slow uploads cannot fill the queue.
    async with _receive_files(request, service.limits.upload_files) as files:
        with service.request_pool.acquire_slot():
            uploads = [Upload(file.filename or name or _DEFAULT_NAME, file.file, quota) for file in files]
            disconnect_task = asyncio.create_task(_wait_for_disconnect(request))
            disconnect_task.add_done_callback(lambda task: quota.disconnected.set())
            try:
                return await service.request_pool.run_in_thread(function, uploads)
            finally:
                disconnect_task.cancel()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


@asynccontextmanager
async def _receive_files(request: Request, max_files: int) -> AsyncIterator[list[UploadFile]]:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form(max_files=max_files, max_fields=max_files) as form:
            yield [_require_file(name, value) for name, value in form.multi_items()]
    else:
        with SpooledTemporaryFile(_MAX_MEMORY_BYTES) as file:
            upload = UploadFile(cast(BinaryIO, file))
            async for chunk in request.stream():
                await upload.write(chunk)
            yield [upload]


def _require_file(name: str, value: UploadFile | str) -> UploadFile:
    if isinstance(value, str):
        raise EmovoteError(f"The form's field '{name}' is text. Send audio as files, and options in the query string.")
    return value
