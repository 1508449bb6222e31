"""The input `-`, which stands for the audio on standard input."""

import io
import os
import select
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import BinaryIO, cast

from emovote.audio.io.pipes import Pipe
from emovote.core.errors import EmovoteError
from emovote.corpus.records import Utterance

_NAME = "stdin"
_MAX_PIPE_BYTES = 2**20
# A launcher may forward a signal that the terminal has already sent to the whole process group.
_DUPLICATE_SIGNAL_SECONDS = 0.5


@contextmanager
def open_standard_input(*, is_only_input: bool, streaming: bool) -> Iterator[Utterance]:
    """Yield stdin as an utterance. With `streaming`, a pipe that is the only input is read incrementally."""
    if not sys.stdin or sys.stdin.isatty():
        raise EmovoteError("'-' reads audio from a pipe, as in: ffmpeg -i SOURCE -f wav - | emovote predict -")
    stream = sys.stdin.buffer
    with ExitStack() as signal_handling:
        if not stream.seekable():
            signal_handling.enter_context(_end_input_on_signal(stream.fileno()))
        audio = Pipe(stream, _NAME) if streaming and is_only_input and not stream.seekable() else _read_to_end(stream)
        if not is_only_input:  # from here on, Ctrl-C interrupts a batch
            signal_handling.close()
        yield Utterance(_NAME, _NAME, audio=audio)


def _read_to_end(stream: BinaryIO) -> bytes:
    """`read()` loops in C, and would not run the handler of a signal that arrives between two system calls."""
    content = io.BytesIO()
    while chunk := cast(io.BufferedIOBase, stream).read1(_MAX_PIPE_BYTES):
        content.write(chunk)
    return content.getvalue()


@contextmanager
def _end_input_on_signal(descriptor: int) -> Iterator[None]:
    """Make the first SIGINT or SIGTERM the end of the input, so that no stage is interrupted. A later one aborts."""
    signal_times: list[float] = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        signal_times.append(time.monotonic())
        if len(signal_times) == 1:
            _detach_pipe(descriptor)
        elif signal_times[-1] - signal_times[0] > _DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    with ExitStack() as stack:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        yield


def _detach_pipe(descriptor: int) -> None:
    """Replace the pipe by a file of the bytes that it holds now. Python retries an interrupted read on that file."""
    with tempfile.TemporaryFile() as remainder:
        with suppress(OSError):  # Windows cannot poll a pipe
            if select.select([descriptor], [], [], 0)[0]:
                remainder.write(os.read(descriptor, _MAX_PIPE_BYTES))
        remainder.seek(0)
        os.dup2(remainder.fileno(), descriptor)
